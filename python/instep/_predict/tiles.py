"""Blends windows tile by tile, so that ranks can split the work and hold few scores.

A volume's tiles follow from the shapes alone, and each gets its windows in their order. So neither
a sum nor what `post` is given depends on the number of ranks.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from instep._predict.heads import Head, Heads
from instep._predict.window_batches import Plan

Box = tuple[slice, ...]

_PIECE_VOXELS = 1 << 16  # Few enough for the cache, and enough to hide the cost of a call.
_MOST_IN_A_ROW = 1 << 26  # Scores, beyond which memory matters more than speed.
_SIGMA_OVER_SIZE = 0.125
_LEAST_WEIGHT = 1e-3


class Piece(NamedTuple):
    """What a window and a tile have in common."""

    tile: tuple[int, ...]
    in_window: Box
    in_tile: Box
    is_last: bool
    """Whether no later window reaches the tile."""


class _Axis:
    """In a head's resolution, without the padding of a volume that is shorter than a window."""

    def __init__(self, starts: list[int], length: int, core: int, size: int) -> None:
        self.size = size
        if length >= core:
            self.length = length * size // core
            self._starts = [start * size // core for start in starts]
        else:
            first = min(round(-starts[0] * size / core), size - 1)
            self.length = max(round((length - starts[0]) * size / core) - first, 1)
            self._starts = [-first]
        self.thickness = size

    def cuts(self, index: int) -> Iterator[tuple[int, slice, slice, bool]]:
        """Of one window, with the fields of a Piece."""
        start, thickness = self._starts[index], self.thickness
        low, high = max(start, 0), min(start + self.size, self.length)
        following = self._starts[index + 1] if index + 1 < len(self._starts) else math.inf
        for tile in range(low // thickness, (high - 1) // thickness + 1):
            edge = tile * thickness
            first, stop = max(low, edge), min(high, edge + thickness)
            in_window, in_tile = (
                slice(first - start, stop - start),
                slice(first - edge, stop - edge),
            )
            yield tile, in_window, in_tile, following >= edge + thickness


class Tiling:
    """Of one head of one volume."""

    def __init__(self, plan: Plan, head: Head) -> None:
        self._axes = list(map(_Axis, plan.starts, plan.place.shape[1:], plan.core, head.size))
        *outer, last = self._axes
        while outer and math.prod(axis.thickness for axis in self._axes) > _PIECE_VOXELS:
            if (thickest := max(outer, key=lambda axis: axis.thickness)).thickness == 1:
                break
            thickest.thickness = -(thickest.thickness // -2)
        row_of_windows = head.channels * math.prod(head.size[:-1]) * last.length
        if plan.swept != len(outer) and row_of_windows <= _MOST_IN_A_ROW:
            last.thickness = last.length  # Long rows are the fastest.
        self.space = [axis.length for axis in self._axes]
        self.count = math.prod(-(axis.length // -axis.thickness) for axis in self._axes)

    def pieces(self, window: Sequence[int]) -> Iterator[Piece]:
        for cuts in itertools.product(*map(_Axis.cuts, self._axes, window)):
            tile, in_window, in_tile, last = zip(*cuts, strict=True)
            yield Piece(tile, (slice(None), *in_window), (slice(None), *in_tile), all(last))

    def box(self, tile: tuple[int, ...]) -> Box:
        return tuple(
            slice(at * axis.thickness, min((at + 1) * axis.thickness, axis.length))
            for axis, at in zip(self._axes, tile, strict=True)
        )


class Blend:
    """The unfinished tiles that one rank has of one head."""

    def __init__(self, tiling: Tiling, head: Head, weights: Tensor, is_even: bool) -> None:
        self._tiling, self._head, self._weights, self._is_even = tiling, head, weights, is_even
        self._tiles: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}
        self._is_labels = not head.dtype.is_floating_point
        is_kept = self._is_labels or head.dtype == torch.float64
        self._dtype = head.dtype if is_kept else torch.float32

    def add(self, piece: Piece, values: Tensor) -> Tensor | None:
        """The tile, if that finishes it."""
        if piece.tile not in self._tiles:
            self._tiles[piece.tile] = self._new_tile(piece.tile, values.device)
        sums, totals = self._tiles[piece.tile]
        self._weights = self._weights.to(sums.device, totals.dtype)
        values, weights = values.to(sums.device, self._dtype), self._weights[piece.in_window]
        part, total = sums[piece.in_tile], totals[piece.in_tile]
        if self._is_labels:  # A mean of labels is another label, so the nearest window decides.
            part.copy_(torch.where(weights > total, values, part))
            total.copy_(torch.maximum(weights, total))
        else:
            # Not addcmul_, which rounds once or twice, depending on the memory's layout.
            part.add_(values if self._is_even else values * weights)
            total.add_(weights)
        if not piece.is_last:
            return None
        del self._tiles[piece.tile]
        return sums if self._is_labels else sums.div_(totals)

    def _new_tile(self, tile: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
        space = [cut.stop - cut.start for cut in self._tiling.box(tile)]
        sums = torch.zeros(self._head.channels, *space, dtype=self._dtype, device=device)
        dtype = torch.float32 if self._is_labels else self._dtype
        return sums, torch.zeros(1, *space, dtype=dtype, device=device)


@functools.lru_cache(1)
def weights_of(core: tuple[int, ...], heads: Heads, gaussian: bool) -> list[Tensor]:
    """For each head, of the shape `(1, *size)`.

    As in MONAI, a head's are resampled from those of the head before it, in the order of the keys.
    """
    whole = _gaussian(core) if gaussian else torch.ones((), device="cpu").expand(core)
    found, weights = {}, whole
    for head in sorted(heads.each, key=lambda head: (str(type(head.key)), head.key)):
        weights = whole if head.size == core else _resampled(weights, head.size)
        found[head] = weights if head.dtype.is_floating_point else _nearness(head.size)
    return [found[head][None] for head in heads.each]


def _from_centre(size: Sequence[int]) -> Iterator[list[float]]:
    """For each axis, in lengths of the window."""
    return ([(place - (length - 1) / 2) / length for place in range(length)] for length in size)


def _gaussian(size: Sequence[int]) -> Tensor:
    weights = torch.ones((), dtype=torch.float32, device="cpu")
    for distances in _from_centre(size):
        along = [math.exp(-((each / _SIGMA_OVER_SIZE) ** 2) / 2) for each in distances]
        weights = weights[..., None] * weights.new_tensor(along)
    return weights.clamp_(min=_LEAST_WEIGHT)


def _nearness(size: Sequence[int]) -> Tensor:
    """Above 0, and greatest at the centre."""
    nearness = torch.full((), len(size), dtype=torch.float32, device="cpu")
    for distances in _from_centre(size):
        nearness = nearness[..., None] - nearness.new_tensor(distances).square()
    return nearness


def _resampled(weights: Tensor, size: Sequence[int]) -> Tensor:
    for axis, length in enumerate(size):
        places = torch.arange(weights.shape[axis], dtype=torch.float32, device="cpu")[None, None]
        nearest = torch.nn.functional.interpolate(places, length, mode="nearest-exact")
        weights = weights.index_select(axis, nearest.flatten().long())
    return weights
