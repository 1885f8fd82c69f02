"""The outputs of predict()'s function: taken apart batch by batch, and joined again."""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from instep._torch import metadata, pytree
from instep._torch.pytree import Path

Columns = dict[Path, Any]


@dataclasses.dataclass
class _Described:
    """A MetaTensor's values in batches, and each row's metadata if that is known."""

    batches: list[Tensor]
    states: list[metadata.State] | None


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return isinstance(value, Tensor) or (numpy is not None and isinstance(value, numpy.ndarray))


def is_column(value: Any) -> bool:
    """A list may have an item for each sample, as has a tuple of strings that was collated."""
    if isinstance(value, tuple):
        return bool(value) and all(isinstance(item, (str, bytes)) for item in value)
    return isinstance(value, list)


def columns_of(
    output: Any, structure: Collection[Path] = (), path: Path = ()
) -> tuple[Columns, Callable[[Mapping[Path, Any]], Any]]:
    """Like `pytree.flatten`. It enters only the lists whose paths are in `structure`."""
    return pytree.flatten(
        output,
        lambda at, each: is_column(each) and at not in structure,
        subclasses=False,
        path=path,
    )


def own_copy(output: Any) -> Any:
    """Frees the device, and does not depend on memory that the model or the loader reuses."""
    columns, build = columns_of(output)
    for path, column in columns.items():
        whole = list(column) if is_column(column) else column
        columns[path] = pytree.tree_map_only(is_array, _copy_of_array, whole)
    return build(columns)


def _copy_of_array(array: Any) -> Any:
    return array.detach().to("cpu", copy=True) if isinstance(array, Tensor) else array.copy()


def joinable(output: Any, structure: Collection[Path]) -> Any:
    """With tensors from which no row can get another's metadata."""
    columns, build = columns_of(output, structure)
    for path, column in columns.items():
        if metadata.is_meta_tensor(column):
            states = metadata.states_of_rows(column)
            columns[path] = _Described([metadata.stripped(column)], states)
        elif isinstance(column, Tensor):
            columns[path] = metadata.stripped(column)
    return build(columns)


def layout(output: Any, structure: Collection[Path]) -> str:
    """Equal for outputs that can be joined."""

    def describe(path: Path, column: Any) -> str:
        place = f"{pytree.subscripts(path)}: " if path else ""
        if is_column(column):
            return f"{place}list"
        return f"{place}{column.dtype}[{', '.join(['batch', *map(str, column.shape[1:])])}]"

    columns = columns_of(output, structure)[0]
    return ", ".join(sorted(itertools.starmap(describe, columns.items()))) or "nothing"


def joined(outputs: list[Any], structure: Collection[Path], *, whole: bool = False) -> Any:
    """Of `joinable` outputs. It is joinable too, unless it is the `whole` result."""
    first, build = columns_of(outputs[0], structure)
    batches = [columns_of(output, structure)[0] for output in outputs]
    columns = {path: _concatenated([batch[path] for batch in batches]) for path in first}
    for path, column in columns.items():
        if whole and isinstance(column, _Described):
            columns[path] = _meta_tensor(path, column)
    return build(columns)


def _concatenated(columns: list[Any]) -> Any:
    if is_column(columns[0]):
        return list(itertools.chain.from_iterable(columns))
    if any(isinstance(each, _Described) for each in columns):
        parts = [x if isinstance(x, _Described) else _Described([x], None) for x in columns]
        states = [state for part in parts for state in part.states or ()]
        is_known = all(part.states is not None for part in parts)
        return _Described([x for part in parts for x in part.batches], states if is_known else None)
    if isinstance(columns[0], Tensor):
        return torch.cat(columns)
    return sys.modules["numpy"].concatenate(columns)


def _meta_tensor(path: Path, column: _Described) -> Tensor:
    why = "it has one sample's for a whole batch. Pass collate_fn=monai.data.list_data_collate"
    if column.states is not None:
        try:
            rows = [row for batch in column.batches for row in batch]
            return metadata.collated(rows, column.states)
        except (RuntimeError, TypeError, KeyError) as error:
            why = f"the samples' cannot be collated ({error}). Return a list of the samples"
    raise ValueError(
        f"predict() cannot keep the metadata of the output{pytree.subscripts(path)}: {why}, or "
        "return output.as_tensor()"
    )
