"""The stored form of a Loader's position."""

import itertools
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from instep._support import checks, files, limits
from instep._torch.objects import checksum

VERSION = EVENS_OUT = 3
"""Version 3 differs from 2 only in how Steps cuts a last micro-batch of one."""

_MOST_RANKS = 1 << 20


class LoaderState(NamedTuple):
    settings: dict[str, int]
    epoch: int
    batches: int
    order: int | None
    legs: list[tuple[int, int]]
    generator: Tensor | None
    version: int = 2

    def to_dict(self) -> dict[str, Any]:
        # The checksum has no key of its own, because torch.distributed.checkpoint refuses to load
        # into a dict that has a key which the saved one, of version 1, lacks.
        return {
            **self._asdict(),
            "order": [self.order, self.checksum()],
            "legs": [list(leg) for leg in self.legs],
        }

    def checksum(self) -> int:
        generator = None if self.generator is None else checksum(self.generator.cpu())
        return files.json_checksum([*self[:-2], generator])


def from_dict(saved: Any) -> LoaderState:
    """Raises ValueError for anything that no Loader can have saved."""
    if not isinstance(saved, Mapping) or not isinstance(saved.get("version"), int):
        raise ValueError("this is not the state_dict() of an instep.Loader")
    files.require_version("the Loader state", saved["version"], VERSION)
    if missing := [name for name in LoaderState._fields if name not in saved]:
        raise ValueError(f"the Loader state lacks {', '.join(missing)}")
    try:
        version = checks.integer("version", saved["version"], 1)
        _check_size(saved)
        order, expected = (saved["order"], None) if version == 1 else saved["order"]
        state = _checked(saved, order)._replace(version=version)
        if version > 1 and checks.integer("its checksum", expected) != state.checksum():
            raise ValueError("it does not fit its checksum")
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the Loader state is damaged: {error}") from None
    return state


def _check_size(saved: Mapping[str, Any]) -> None:
    """Before anything is unpacked or copied: a tensor can have any shape at no cost."""
    legs, generator = saved["legs"], saved["generator"]
    pairs = [saved["order"]] if saved["version"] > 1 else []
    size = 16 * (len(legs) + len(saved["settings"]))
    limits.LOADER_STATE.check(size + (generator.numel() if torch.is_tensor(generator) else 0), "it")
    if not all(len(pair) == 2 for pair in itertools.chain(pairs, legs)):
        raise TypeError("order and legs must be pairs")


def _checked(saved: Mapping[str, Any], order: Any) -> LoaderState:
    settings, generator = saved["settings"], saved["generator"]
    if not isinstance(settings, Mapping) or not all(isinstance(x, int) for x in settings.values()):
        raise TypeError("settings must be a dict of integers")
    if generator is not None and not (
        isinstance(generator, Tensor)
        and (generator.dtype, generator.layout) == (torch.uint8, torch.strided)
        and not generator.is_meta
    ):
        raise TypeError("generator must be a tensor of bytes")
    state = LoaderState(
        dict(settings),
        checks.integer("epoch", saved["epoch"], 0),
        checks.integer("batches", saved["batches"], 0),
        None if order is None else checks.integer("order", order, 0),
        [(checks.integer("legs", at), checks.integer("legs", n)) for at, n in saved["legs"]],
        generator,
    )
    if not 0 < settings.get("threads", 1) <= _MOST_RANKS:
        raise ValueError(f"threads is {settings['threads']}")
    if state.epoch >> 64:
        raise ValueError(f"epoch is {state.epoch}")
    if (state.order is None) != (state.batches == 0):
        raise ValueError(f"batches is {state.batches}, but order is {state.order}")
    bounds = [*(first for first, _ in state.legs), state.batches]
    if (
        (bounds[0] != 0 if settings.get("keys") else state.legs)
        or any(first >= end for first, end in itertools.pairwise(bounds))
        or not all(1 <= ranks <= _MOST_RANKS for _, ranks in state.legs)
    ):
        raise ValueError(f"legs is {reprlib.repr(state.legs)} after {state.batches} batches")
    return state
