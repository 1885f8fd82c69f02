"""A cheap sample of all that a value holds, which is the same in every process."""

import functools
import inspect
import itertools
import math
import os
import sys
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from instep._support import files
from instep._torch import objects

_MOST_VALUES = 1000
_ITEMS = 16
_ELEMENTS = 64
_CHARACTERS = 1000
_GOLDEN = (math.sqrt(5) - 1) / 2


@functools.lru_cache(maxsize=1024)
def spread(length: int, count: int) -> list[int]:
    """Up to `count` indices below `length`. Equal strides could hit one corner of each image."""
    if length <= count:
        return list(range(length))
    return sorted({length - 1, *(int(at * _GOLDEN % 1 * length) for at in range(count - 1))})


def elements_of(tensor: Tensor) -> Tensor | None:
    """Some of its elements, on its device; None if they are not there for the taking."""
    if not objects.is_plain_and_dense(tensor):
        return None
    flat = tensor.detach().as_subclass(Tensor)
    places = torch.tensor(spread(flat.numel(), _ELEMENTS), dtype=torch.int64, device="cpu")
    if flat.is_contiguous():
        return flat.view(-1)[places]
    return flat[torch.unravel_index(places, flat.shape)]


def outline_of(value: Any) -> dict[str, Any]:
    """Plain values by their paths. Breadth first, so that nothing deep crowds out the rest."""
    outline: dict[str, Any] = {}
    waiting, seen = deque([("", value)]), {}
    while waiting and len(outline) < _MOST_VALUES:
        path, value = waiting.popleft()
        outline[path], members = _look_at(value)
        if members and id(value) not in seen:
            seen[id(value)] = value
            waiting += [(f"{path}[{key!r}]", member) for key, member in members]
    return outline


def checksum_of(value: Any) -> int:
    return files.checksum(ascii(outline_of(value)).encode())


def _look_at(value: Any) -> tuple[Any, Iterable[tuple[Any, Any]]]:
    """What it is, and its members."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, (numpy.ndarray, numpy.generic)):
        listed = value.flat[spread(value.size, _ELEMENTS)].tolist()
        if value.dtype.kind in "biufc":
            return (value.shape, listed), ()
        return value.shape, list(enumerate(listed))
    if isinstance(value, Tensor):
        elements = elements_of(value)
        return None if elements is None else (tuple(value.shape), elements.tolist()), ()
    if value is None or isinstance(value, (int, float, complex)):
        return ((), [value]) if isinstance(value, (float, complex)) else repr(value), ()
    if isinstance(value, (str, os.PathLike)):
        # Hosts may keep the same files in different folders.
        return str(value).rpartition("/")[2][:_CHARACTERS], ()
    if isinstance(value, bytes):
        return value[:_CHARACTERS], ()
    kind: Any = next((each for each in (list, tuple, range) if isinstance(value, each)), None)
    if kind:  # A subclass's own indexing may load a sample.
        length = kind.__len__(value)
        return length, [(at, kind.__getitem__(value, at)) for at in spread(length, _ITEMS)]
    if isinstance(value, dict):
        return len(value), _named(value)
    if hasattr(type(value), "iloc"):  # Of pandas.
        return len(value), [("rows", value.iloc[spread(len(value), _ITEMS)].to_numpy().tolist())]
    if inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(value):
        return None, ()
    return None, _named(getattr(value, "__dict__", {}))


def _named(members: Any) -> list[tuple[Any, Any]]:
    first = itertools.islice(members.items(), _ELEMENTS)
    return [(key, member) for key, member in first if isinstance(key, (str, int))]
