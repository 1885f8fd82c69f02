"""A Loader's pass: its global order of samples, and one rank's part of each step."""

import ctypes
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from instep import _core
from instep._data import sampling
from instep._support import checks, files, rng


class Step(NamedTuple):
    indices: list[int]
    weight: float


def checksum(indices: Tensor) -> int:
    indices = indices.contiguous()
    return files.checksum(ctypes.string_at(indices.data_ptr(), indices.nbytes))


class SamplerOrder:
    """Draws a user's sampler once per epoch, so that peeking does not move it on."""

    def __init__(self, sampler: Any, seed: int) -> None:
        if isinstance(sampler, (Iterator, set)) or not hasattr(sampler, "__iter__"):
            raise TypeError(
                f"sampler must be a list of indices or a Sampler, not {type(sampler).__name__}"
            )
        self._sampler, self._seed = sampler, seed
        generator = getattr(sampler, "generator", None)
        self._generator = generator if isinstance(generator, torch.Generator) else None
        self._drawn: tuple[int, int, Tensor] | None = None
        self._generator_before: Tensor | None = None

    def order(self, epoch: int, length: int) -> Tensor:
        listed = isinstance(self._sampler, Sequence) or hasattr(self._sampler, "tolist")
        if listed or self._drawn is None or self._drawn[:2] != (epoch, length):
            self.restore(self.generator_state(epoch))
            self._generator_before = self.generator_state(epoch)
            self._drawn = epoch, length, self._draw(epoch, length)
        return self._drawn[2]

    def generator_state(self, epoch: int) -> Tensor | None:
        """That of the sampler's own generator before it draws `epoch`."""
        if self._drawn is not None and self._drawn[0] == epoch:
            return self._generator_before
        return None if self._generator is None else self._generator.get_state()

    def restore(self, generator_state: Tensor | None) -> None:
        if self._generator is not None and generator_state is not None:
            self._generator.set_state(generator_state.cpu())
        self._drawn = None

    def _draw(self, epoch: int, length: int) -> Tensor:
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)
        with rng.seeded(files.checksum(f"{self._seed} {epoch}".encode()), without=("gpu", "numpy")):
            drawn = self._sampler.tolist() if hasattr(self._sampler, "tolist") else self._sampler
            indices = [checks.integer("an index from sampler", index) for index in drawn]
        for index in (min(indices), max(indices)) if indices else ():
            if not 0 <= index < length:
                raise ValueError(f"sampler gave index {index}, but the dataset has {length}")
        return torch.tensor(indices, dtype=torch.int64, device="cpu")


def spread_keys(
    order: Tensor, keys: Tensor, batch_size: int, legs: Sequence[tuple[int, int]]
) -> tuple[Tensor, Tensor]:
    """Rearranges `order` so that each batch has work for all ranks; also gives each sample's rank.

    A leg is a first batch and the number of ranks from there on. Each deals out what is left.
    """
    order, ranks = order.clone(), torch.zeros_like(order)
    for first_batch, size in legs:
        rest = slice(first_batch * batch_size, None)
        owners = sampling.ranks_by_key(keys[order[rest]], size)
        places = sampling.indices_of(_core.interleaved(owners, size))
        order[rest], ranks[rest] = order[rest][places], owners[places]
    return order, ranks


@dataclasses.dataclass
class Steps:
    order: Tensor
    ranks: Tensor | None
    """Each sample's rank; without it each batch is split evenly."""
    batch_size: int
    rank: int
    size: int

    def at(self, number: int) -> Step:
        span = slice(number * self.batch_size, (number + 1) * self.batch_size)
        batch = self.order[span]
        if self.ranks is None:
            share = sampling.even_share(batch, self.rank, self.size)
        else:
            share = batch[self.ranks[span] == self.rank]
        if len(share):
            return Step(share.tolist(), len(share) * self.size / len(batch))
        return Step(self._stand_ins, 0.0)

    @functools.cached_property
    def _stand_ins(self) -> list[int]:
        """Two, since BatchNorm refuses one; of this rank's own keys if it has any."""
        own = self.order if self.ranks is None else self.order[self.ranks == self.rank]
        indices: list[int] = (own if len(own) else self.order)[:2].tolist()
        return (indices * 2)[:2]
