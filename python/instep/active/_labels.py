"""Labels as JSON values, so that a resumed loop gets back what the first one had."""

import itertools
import json
import operator
import reprlib
import sys
from collections.abc import Mapping
from typing import Any

import torch

from instep._support import limits

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FEWEST_IN_RUNS = 256


class Erased:
    """Stands, as the class itself, for a label that was taken back."""


def renumbered(label: Any, old: list[str], places: Mapping[str, int]) -> Any:
    """A class's index, a mask of those, or a value for each class, after the list has changed."""
    is_index, is_mask = type(label) is int and 0 <= label < len(old), _is_mask(label, len(old))
    if is_index or is_mask:
        values = {old[index]: 1 for index in ([label] if is_index else label.unique().tolist())}
    elif old and isinstance(label, torch.Tensor) and label.shape == (len(old),):
        values = {name: value for name, value in zip(old, label.tolist(), strict=True) if value}
    else:
        return label
    if gone := [name for name in values if name not in places]:
        raise ValueError(f"samples have the class {gone[0]!r}, which classes lacks")
    if is_mask:
        return label.new_tensor([places.get(name, 0) for name in old])[label.long()]
    return places[old[label]] if is_index else label.new_tensor([values.get(n, 0) for n in places])


def _is_mask(label: Any, classes: int) -> bool:
    if not isinstance(label, torch.Tensor) or label.ndim < 2 or label.dtype not in _INTEGERS:
        return False
    return bool(label.numel()) and 0 <= int(label.min()) <= int(label.max()) < classes


def encode(sample: int, label: Any) -> Any:
    name = f"the label of sample {sample}"
    try:
        with limits.JOURNAL_LINE.guard(name):
            encoded = _encode(label, 0, name)
            decode(encoded)  # So that a label which cannot be read back is never written.
        return encoded
    except (TypeError, RuntimeError, OverflowError) as error:
        raise TypeError(
            f"{name}, {reprlib.repr(label)}, cannot be journalled: {error}. "
            "Use numbers, strings, tensors, arrays, and lists, tuples or dicts of them"
        ) from None


def same(sample: int, label: Any, other: Any) -> bool:
    """Also for labels, such as tensors and NaN, whose == does not tell."""
    return label is other or json.dumps(encode(sample, label)) == json.dumps(encode(sample, other))


def _encode(value: Any, depth: int, name: str) -> Any:
    limits.check_part(value, depth, name)
    numpy = sys.modules.get("numpy")
    if isinstance(value, torch.Tensor):
        if value.is_complex():
            raise TypeError("it holds complex numbers")
        if value.ndim == 0 and not value.is_floating_point():
            return value.item()
        dtype = str(value.dtype).removeprefix("torch.")
        content = _runs(value, name) or {"tensor": _items(value, name)}
        return {**content, "dtype": dtype, "shape": list(value.shape)}
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        if value.dtype.kind not in "biufU" or value.dtype.char == "g":
            raise TypeError(f"it holds NumPy's {value.dtype}")
        if value.ndim == 0 and (value.dtype.kind != "f" or value.dtype.itemsize == 8):
            return value.item()
        limits.JOURNAL_LINE.check(value.nbytes if value.dtype.kind == "U" else 0, name)
        return {"array": _items(value, name), "dtype": value.dtype.str, "shape": list(value.shape)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list):
        return [_encode(item, depth + 1, name) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_encode(item, depth + 1, name) for item in value]}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(x, depth + 1, name) for x in pair] for pair in value.items()]}
    raise TypeError(f"it holds a {type(value).__name__}")


def _runs(tensor: torch.Tensor, name: str) -> dict[str, Any] | None:
    """A mask as values and how often each repeats, which takes a hundredth of the text."""
    if tensor.numel() < _FEWEST_IN_RUNS or tensor.dtype not in (*_INTEGERS, torch.bool):
        return None
    limits.JOURNAL_LINE.check(tensor.numel() * tensor.element_size(), name)
    values, counts = tensor.cpu().flatten().unique_consecutive(return_counts=True)
    return {"runs": [values.tolist(), counts.tolist()]} if 4 * len(values) < counts.sum() else None


def _items(array: Any, name: str) -> Any:
    """A view, or an array with an empty axis, can have any shape at no cost until it is listed."""
    count = max(itertools.accumulate(array.shape, operator.mul), default=1)
    limits.JOURNAL_LINE.check(count * len("0, "), name)
    return array.tolist()


def decode(value: Any) -> Any:
    match value:
        case list():
            return [decode(item) for item in value]
        case {"tuple": items}:
            return tuple(decode(items))
        case {"dict": pairs}:
            return dict(decode(pairs))
        case {"tensor": items, "dtype": dtype, "shape": shape}:
            return torch.tensor(items, dtype=getattr(torch, dtype), device="cpu").reshape(shape)
        case {"runs": [items, counts], "dtype": dtype, "shape": shape}:
            values = torch.tensor(items, dtype=getattr(torch, dtype), device="cpu")
            limits.JOURNAL_LINE.check(sum(map(abs, counts)) * values.element_size(), "its tensor")
            return values.repeat_interleave(torch.tensor(counts, device="cpu")).reshape(shape)
        case {"array": items, "dtype": dtype, "shape": shape}:
            import numpy

            if (dtype := numpy.dtype(dtype)).kind not in "biuf":  # Its items can have any size.
                size = dtype.itemsize * numpy.array(items, dtype=object).size
                limits.JOURNAL_LINE.check(size, "its array")
            return numpy.array(items, dtype=dtype).reshape(shape)[()]
        case dict():
            raise ValueError(f"{reprlib.repr(value)} is not a label")
    return value
