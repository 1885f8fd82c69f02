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


class Erased:
    """Stands, as the class itself, for a label that was taken back."""


def renumbered(label: Any, old: list[str], places: Mapping[str, int]) -> Any:
    """A class's index, or a tensor with a value for each class, after the list has changed."""
    is_index = type(label) is int and 0 <= label < len(old)
    if is_index:
        values = {old[label]: 1}
    elif old and isinstance(label, torch.Tensor) and label.shape == (len(old),):
        values = {name: value for name, value in zip(old, label.tolist(), strict=True) if value}
    else:
        return label
    if gone := [name for name in values if name not in places]:
        raise ValueError(f"samples have the class {gone[0]!r}, which classes lacks")
    return places[old[label]] if is_index else label.new_tensor([values.get(n, 0) for n in places])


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
        return {"tensor": _items(value, name), "dtype": dtype, "shape": list(value.shape)}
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
        case {"array": items, "dtype": dtype, "shape": shape}:
            import numpy

            if (dtype := numpy.dtype(dtype)).kind not in "biuf":  # Its items can have any size.
                size = dtype.itemsize * numpy.array(items, dtype=object).size
                limits.JOURNAL_LINE.check(size, "its array")
            return numpy.array(items, dtype=dtype).reshape(shape)[()]
        case dict():
            raise ValueError(f"{reprlib.repr(value)} is not a label")
    return value
