"""Finds the transforms that have a random generator of their own, as MONAI's do."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Dataset

from instep._support import rng

_DEEPEST = 12
_LONGEST = 100
# Albumentations' set_random_state takes generators, and its set_random_seed a seed.
_SEEDERS = ("set_random_state", "set_random_seed")
_LOADERS = ("__getitem__", "__iter__")


class Transforms:
    """Those that a dataset or a function holds or names, directly or through other such."""

    def __init__(self, owner: Any) -> None:
        self._seeders = list(_seeders_in(owner, set(), _DEEPEST))

    def __bool__(self) -> bool:
        return bool(self._seeders)

    def seed(self, seed: int) -> None:
        for number, seeder in enumerate(self._seeders):
            seeder(seed=rng.derive_seed(seed, number))


def _seeders_in(value: Any, seen: set[int], depth: int) -> Iterator[Callable[..., object]]:
    if id(value) in seen or not depth or not _may_hold_one(value):
        return
    seen.add(id(value))
    if seeder := _seeder_of(value):
        yield seeder
        if not isinstance(value, Dataset):
            return  # A transform seeds those inside it.
    for member in _members(value):
        yield from _seeders_in(member, seen, depth - 1)


def _may_hold_one(value: Any) -> bool:
    kind = type(value)
    if isinstance(value, Dataset):
        return True
    if isinstance(value, (list, tuple, dict)):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        return len(value) <= _LONGEST or isinstance(first, Dataset)  # Or it lists the samples.
    if issubclass(kind, (type, str, bytes)) or hasattr(kind, "__array__"):
        return False
    return callable(value) or any(hasattr(kind, name) for name in (*_SEEDERS, *_LOADERS))


def _seeder_of(value: Any) -> Callable[..., object] | None:
    for name in _SEEDERS:
        if callable(getattr(type(value), name, None)):
            method: Callable[..., object] = getattr(value, name)
            if "seed" in inspect.signature(method).parameters:
                return method
    return None


def _members(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple, dict)) and not isinstance(value, Dataset):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if inspect.isfunction(value):
        with contextlib.suppress(ValueError):  # It names a variable that has no value yet.
            named = inspect.getclosurevars(value)
            own = (x for x in named.globals.values() if not _is_foreign(x, value.__module__))
            return [*named.nonlocals.values(), *own]
        return []
    methods = (getattr(type(value), name, None) for name in _LOADERS)
    return [*getattr(value, "__dict__", {}).values(), *methods]


def _is_foreign(value: Any, module: str) -> bool:
    """Following another module's functions would lead through whole libraries."""
    return inspect.isfunction(value) and value.__module__ != module
