"""A Trainer's evaluation, in batches that are the same on any number of ranks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from instep._loading.batches import GlobalBatches
from instep._loading.loader import Loader
from instep._loading.position import Pass
from instep._loading.shares import EvenShares
from instep._ops.rows import all_gather_rows
from instep._ops.values import all_gather
from instep._support import rng


class _InTurn(EvenShares):
    def _share(self, span: range) -> Sequence[int]:
        length = self.full // self.size
        return span[self.rank * length : (self.rank + 1) * length]


class WholeBatches(Loader):
    """Cuts the batches first, so a collator masks and pads them alike on any number of ranks."""

    def _deal(self, current: Pass, whole: GlobalBatches | None, rank: int, size: int) -> EvenShares:
        return _InTurn(rank, size, self.global_batch_size or 0)


class Evaluation:
    """One pass of a Loader as plain batches, whose fillers count for nothing."""

    def __init__(self, loader: Loader, seed: int, rank: int, size: int) -> None:
        self._loader, self.dataset = loader, loader.dataset
        self._seeds, self._rank, self._size = rng.Seeds(seed, "evaluation"), rank, size
        self._counts = False
        self._terms: list[dict[str, float]] = []

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for number, (batch, weight) in enumerate(self._loader):
            self._counts = bool(weight)
            with rng.seeded(self._seeds.at(0, number * self._size + self._rank)):
                yield batch

    def gather(self, values: Tensor) -> Tensor:
        rows = torch.atleast_1d(values)
        return all_gather_rows(rows if self._counts else rows[:0])

    def add(self, **values: float) -> None:
        self._terms += [values] * self._counts

    def totals(self) -> dict[str, float]:
        """Collective. Rounded once, so the order does not matter."""
        terms = [each for own in all_gather(self._terms) for each in own]
        names = dict.fromkeys(name for each in terms for name in each)
        return {name: _sum([each.get(name, 0) for each in terms]) for name in names}


def _sum(values: list[float]) -> float:
    return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)
