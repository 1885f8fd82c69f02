"""The outputs of predict()'s function: taken apart batch by batch, and joined again."""

import itertools
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return isinstance(value, Tensor) or (numpy is not None and isinstance(value, numpy.ndarray))


def _own_copy(value: Any) -> Any:
    """Frees the device, and does not depend on memory that the model or the loader reuses."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if type(value) in (list, tuple):
        return type(value)(map(_own_copy, value))
    if type(value) is dict:
        return {key: _own_copy(item) for key, item in value.items()}
    return value.copy() if _is_array(value) else value


def kept(output: Any, samples: int, path: str = "the output") -> Any:
    """A CPU copy of one batch's output, checked to have a row or an item for each sample."""
    if isinstance(output, Mapping):
        return {key: kept(item, samples, f"{path}[{key!r}]") for key, item in output.items()}
    if isinstance(output, tuple):
        if not (output and all(isinstance(item, (str, bytes)) for item in output)):
            items = [kept(item, samples, f"{path}[{at}]") for at, item in enumerate(output)]
            return _tuple_like(output, items)
        output = list(output)  # DataLoader's default collates strings into a tuple.
    if not isinstance(output, list) and not _is_array(output):
        raise TypeError(
            "fn must return a tensor, a list with an item per sample, or a dict or tuple of "
            f"those, but {path} is {type(output).__name__}"
        )
    count = "no" if getattr(output, "ndim", 1) == 0 else len(output)
    if count != samples:
        raise ValueError(f"{path} of fn has {count} rows for a batch of {samples} samples")
    return _own_copy(list(output) if isinstance(output, list) else output)


def _tuple_like(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    if hasattr(model, "_fields"):
        return type(model)(*items)
    return type(model)(items) if hasattr(model, "n_fields") else tuple(items)  # As torch.max's.


def layout(output: Any) -> str:
    """Equal for outputs that can be joined."""
    if isinstance(output, dict):
        items = sorted(f"{key!r}: {layout(item)}" for key, item in output.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(output, tuple):
        return f"({', '.join(map(layout, output))})"
    if isinstance(output, list):
        return "list"
    return f"{output.dtype}[{', '.join(['batch', *map(str, output.shape[1:])])}]"


def joined(outputs: list[Any]) -> Any:
    first = outputs[0]
    if isinstance(first, dict):
        return {key: joined([output[key] for output in outputs]) for key in first}
    if isinstance(first, tuple):
        return _tuple_like(first, [joined(list(parts)) for parts in zip(*outputs, strict=True)])
    if isinstance(first, list):
        return list(itertools.chain.from_iterable(outputs))
    if isinstance(first, Tensor):
        return torch.cat(outputs)
    return sys.modules["numpy"].concatenate(outputs)
