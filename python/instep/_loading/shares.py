"""The ways to deal a global batch. Each maps its places to those of this rank's batches."""

import dataclasses
import functools
import heapq
from collections.abc import Sequence

import torch
from torch import Tensor

from instep import _core
from instep._loading import sampling


@dataclasses.dataclass
class EvenShares:
    """One batch for each rank. A rank whose share is empty gets fillers."""

    rank: int
    size: int
    full: int
    """The length of the largest global batch."""

    def __call__(self, span: range) -> list[Sequence[int]]:
        return [self._share(span) or self._fillers(span)]

    def weight(self, span: range) -> float:
        return len(self._share(span)) * self.size / len(span)

    def _share(self, span: range) -> Sequence[int]:
        ranks = self.size
        # BatchNorm refuses a single sample, so a short batch goes to fewer ranks in twos. But no
        # share may outgrow a full batch's, for which the memory was chosen.
        if 1 < len(span) < min(2 * ranks, self.full) and self.full > (1 + len(span) % 2) * ranks:
            ranks = len(span) // 2
        return sampling.even_share(span, self.rank, ranks) if self.rank < ranks else ()

    def _fillers(self, span: range) -> Sequence[int]:
        """Two, for BatchNorm. They are the batch's own, so a call that takes ids drops them."""
        return [span[0], span[:2][-1]]


class KeyShares(EvenShares):
    """Rearranges a pass so that each key stays on one rank, and each batch has work for all.

    A segment is a first batch and the number of ranks from there on. Each deals out what is left.
    """

    def __init__(
        self, rank: int, size: int, full: int, keys: Tensor, segments: Sequence[tuple[int, int]]
    ) -> None:
        super().__init__(rank, size, full)
        self._places, self._ranks = torch.arange(len(keys), device="cpu"), torch.zeros_like(keys)
        for first_batch, ranks in segments:
            rest = slice(first_batch * full, None)
            owners = sampling.ranks_by_key(keys[self._places[rest]], ranks)
            moved = sampling.indices_of(_core.interleaved(owners, ranks))
            self._places[rest], self._ranks[rest] = self._places[rest][moved], owners[moved]

    def _share(self, span: range) -> Sequence[int]:
        batch = slice(span.start, span.stop)
        return self._places[batch][self._ranks[batch] == self.rank].tolist()

    def _fillers(self, span: range) -> Sequence[int]:
        return self._of_own_keys

    @functools.cached_property
    def _of_own_keys(self) -> list[int]:
        own = self._places[self._ranks == self.rank]
        places: list[int] = (own if len(own) else self._places)[:2].tolist()
        return (places * 2)[:2]


@dataclasses.dataclass
class MicroBatches:
    """Runs of one length, whatever the number of ranks. A rank gets consecutive chains of them.

    If it `interleaves`, they are dealt in turn, and a number past the last stands for a filler.
    """

    rank: int
    size: int
    length: int
    chain: int
    evens_out: bool
    interleaves: bool
    paces: tuple[float, ...]

    def __call__(self, span: range) -> list[Sequence[int]]:
        count = self.count(span)
        starts = [*range(0, len(span), self.length), len(span)]
        if self.evens_out and count > 1 and starts[-1] - starts[-2] == 1:  # BatchNorm refuses one.
            starts[-2] -= (self.length - 1) // 2
        own = (number if number < count else 0 for number in self.numbers(span))
        return [span[starts[number] : starts[number + 1]] for number in own]

    def count(self, span: range) -> int:
        return -(-len(span) // self.length)

    def chain_counts(self, span: range) -> list[int]:
        chains = range(-(-self.count(span) // self.chain))
        if self.paces:
            return counts_by_pace(len(chains), self.paces)
        return [len(sampling.even_share(chains, rank, self.size)) for rank in range(self.size)]

    def numbers(self, span: range) -> range:
        count = self.count(span)
        if self.interleaves:
            return range(self.rank, -(-count // self.size) * self.size, self.size)
        counts = self.chain_counts(span)
        first = sum(counts[: self.rank])
        return range(count)[first * self.chain : (first + counts[self.rank]) * self.chain]


@functools.lru_cache(4)
def counts_by_pace(chains: int, paces: tuple[float, ...]) -> list[int]:
    """Each chain goes to the rank that would finish it first."""
    counts = [0] * len(paces)
    heapq.heapify(ends := [(pace, rank) for rank, pace in enumerate(paces)])
    for _ in range(chains):
        end, rank = ends[0]
        counts[rank] += 1
        heapq.heapreplace(ends, (end + paces[rank], rank))
    return counts
