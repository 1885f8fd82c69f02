"""The random generators that a dataset, a function or a model holds, beside the global ones."""

import contextlib
import inspect
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import Dataset

from instep._model.reach import reach
from instep._support import rng

# Albumentations' set_random_state takes generators, and its set_random_seed a seed.
_SEEDERS = ("set_random_state", "set_random_seed")


class Generators:
    """Those of torch, NumPy and Python, and transforms that can be seeded, as MONAI's can."""

    def __init__(self, *owners: Any) -> None:
        found = {id(each): each for owner in owners for _, each in reach(owner, _seeds_its_parts)}
        self._seeders = list(filter(None, map(_seeder_of, found.values())))
        self._objects = list(filter(_is_private_generator, found.values()))

    def seed(self, seed: int) -> None:
        for number, seeder in enumerate(self._seeders):
            seeder(seed=rng.derive_seed(seed, number))
        for number, each in enumerate(self._objects):
            _seed(each, rng.derive_seed(seed, "generator", number))

    def states(self) -> list[Any]:
        return list(map(_state_of, self._objects))

    def restore(self, states: list[Any]) -> None:
        for each, state in zip(self._objects, states, strict=True):
            _set_state(each, state)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """After the block they go on where they were, since the program may use them too."""
        before = self.states()
        try:
            yield
        finally:
            self.restore(before)


def _seeds_its_parts(value: Any) -> bool:
    return not isinstance(value, Dataset) and _seeder_of(value) is not None


def _seeder_of(value: Any) -> Callable[..., object] | None:
    for name in _SEEDERS:
        if callable(getattr(type(value), name, None)):
            method: Callable[..., object] = getattr(value, name)
            if "seed" in inspect.signature(method).parameters:
                return method
    return None


def _is_private_generator(value: Any) -> bool:
    if isinstance(value, torch.Generator):
        return all(value is not each for each in rng.torch_generators())
    if isinstance(value, random.Random):
        is_global = value is random.seed.__self__  # type: ignore[attr-defined]
        return not (is_global or isinstance(value, random.SystemRandom))
    numpy = sys.modules.get("numpy.random")
    kinds = (numpy.Generator, numpy.RandomState) if numpy else ()
    return isinstance(value, kinds) and numpy is not None and value is not numpy.rand.__self__


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif bits := getattr(generator, "bit_generator", None):
        bits.state = type(bits)(seed).state
    else:
        generator.seed(seed)


def _state_of(generator: Any) -> Any:
    if bits := getattr(generator, "bit_generator", None):
        return bits.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if bits := getattr(generator, "bit_generator", None):
        bits.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
