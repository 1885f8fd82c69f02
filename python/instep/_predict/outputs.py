"""The outputs of predict()'s function: taken apart batch by batch, and joined again."""

import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from instep._torch import pytree


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return isinstance(value, Tensor) or (numpy is not None and isinstance(value, numpy.ndarray))


def _is_column(value: Any) -> bool:
    """A list has an item for each sample. So has a tuple of strings, which DataLoader collates."""
    if isinstance(value, tuple):
        return bool(value) and all(isinstance(item, (str, bytes)) for item in value)
    return isinstance(value, list)


def _columns(output: Any) -> tuple[dict[pytree.Path, Any], Callable[[Mapping[Any, Any]], Any]]:
    return pytree.flatten(output, _is_column, subclasses=False)


def _own_copy(array: Any) -> Any:
    """Frees the device, and does not depend on memory that the model or the loader reuses."""
    return array.detach().to("cpu", copy=True) if isinstance(array, Tensor) else array.copy()


def kept(output: Any, samples: int) -> Any:
    """A CPU copy of one batch's output, checked to have a row or an item for each sample."""
    columns, build = _columns(output)
    for path, column in columns.items():
        name = f"the output{pytree.subscripts(path)}"
        if not _is_column(column) and not _is_array(column):
            raise TypeError(
                "fn must return a tensor, a list with an item per sample, or a dict or tuple of "
                f"those, but {name} is {type(column).__name__}"
            )
        count = "no" if getattr(column, "ndim", 1) == 0 else len(column)
        if count != samples:
            raise ValueError(f"{name} of fn has {count} rows for a batch of {samples} samples")
        if _is_array(column):
            columns[path] = _own_copy(column)
        else:
            columns[path] = pytree.tree_map_only(_is_array, _own_copy, list(column))
    return build(columns)


def layout(output: Any) -> str:
    """Equal for outputs that can be joined."""

    def describe(path: pytree.Path, column: Any) -> str:
        place = f"{pytree.subscripts(path)}: " if path else ""
        if isinstance(column, list):
            return f"{place}list"
        return f"{place}{column.dtype}[{', '.join(['batch', *map(str, column.shape[1:])])}]"

    return ", ".join(sorted(itertools.starmap(describe, _columns(output)[0].items()))) or "nothing"


def joined(outputs: list[Any]) -> Any:
    first, build = _columns(outputs[0])
    batches = [_columns(output)[0] for output in outputs]
    return build({path: _concatenated([batch[path] for batch in batches]) for path in first})


def _concatenated(columns: list[Any]) -> Any:
    if isinstance(columns[0], list):
        return list(itertools.chain.from_iterable(columns))
    if isinstance(columns[0], Tensor):
        return torch.cat(columns)
    return sys.modules["numpy"].concatenate(columns)
