"""Keeps samples that are equal, or nearly so, from sharing a query. Local.

Two samples are near-copies if their numbers differ far less than those of unrelated samples do.
"""

import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from instep._support import rng
from instep.active import _identity

REFERENCES = 24
"""How many random samples tell how far apart unrelated ones lie."""

_INDICES = (torch.int32, torch.int64)
_WIDTH = 256  # Longer samples are averaged down to this.
_NEAREST = 0.15  # Of the usual distance.
_CHANCE = 1e-6  # With few numbers, unrelated samples come that near more often than this.


class Distinct:
    """Takes ids, best first, until `count` of them are no copies."""

    def __init__(
        self, pool: Any, count: int, references: list[int], answered: Mapping[Any, int]
    ) -> None:
        self._pool, self._count, self._answered = pool, count, answered
        self._picked: list[int] = []
        self._copies: list[int] = []
        self._digests: set[str] = set()
        self._kinds: dict[Hashable, _Kind] = {}
        sketches: dict[Hashable, list[Tensor]] = {}
        with rng.kept():
            for id in references:
                if found := _sketch(_identity.load(pool, id)[0]):
                    sketches.setdefault(found[0], []).append(found[1])
        for kind, rows in sketches.items():
            if len(rows) > 2:
                self._kinds[kind] = _Kind(torch.stack(rows), count)

    def offer(self, ids: Iterable[int]) -> bool:
        """Returns whether that is enough."""
        with rng.kept():
            for id in ids:
                (self._picked if self._is_new(id) else self._copies).append(id)
                if len(self._picked) == self._count:
                    return True
        return False

    def ids(self) -> list[int]:
        return (self._picked + self._copies)[: self._count]

    def _is_new(self, id: int) -> bool:
        sample, digest = _identity.load(self._pool, id)
        if digest is None:
            return True
        if digest in self._digests or self._answered.get(digest):
            return False
        self._digests.add(digest)
        found = _sketch(sample)
        return not found or found[0] not in self._kinds or self._kinds[found[0]].admit(found[1])


class _Kind:
    """The picks among samples of one layout."""

    def __init__(self, references: Tensor, most: int) -> None:
        self._mean, self._spread = references.mean(0), references.std(0)
        varying = int((self._spread > 0).sum())
        ratio = min(_NEAREST, _CHANCE ** (1 / varying)) if varying else 0
        # A quantile, which neither an outlier nor many copies can move far.
        self._reach = (ratio * float(torch.pdist(references).quantile(0.75))) ** 2
        self._rows = references.new_empty(most, references.shape[1])
        self._squares = references.new_empty(most)
        self._count = 0

    def admit(self, sketch: Tensor) -> bool:
        row, rows = sketch - self._mean, self._rows[: self._count]
        square = row.dot(row)
        near = rows[self._squares[: self._count] + square - 2 * (rows @ row) < self._reach]
        if len(near):  # In a table, one column of large numbers must not hide all others.
            differs = ((near - row).abs() > self._spread / 2)[:, self._spread > 0]
            if (differs.double().mean(1) < 1 / 3).any():
                return False
        self._rows[self._count], self._squares[self._count] = row, square
        self._count += 1
        return True


def _sketch(sample: Any) -> tuple[Hashable, Tensor] | None:
    """The shapes of a sample's arrays, and a summary of their numbers.

    None if it has no arrays, or has wide integers, which are tokens and not magnitudes.
    """
    arrays = [each for each in _arrays(sample) if each.numel() > (each.dtype in _INDICES)]
    if not arrays or any(each.dtype in _INDICES or each.is_complex() for each in arrays):
        return None
    plain = [each.detach().cpu().to_dense().as_subclass(Tensor) for each in arrays]
    parts = [each.flatten().float().nan_to_num(0, 0, 0) for each in plain]
    parts = [nn.functional.adaptive_avg_pool1d(x[None], min(len(x), _WIDTH))[0] for x in parts]
    return tuple(each.shape for each in arrays), torch.cat(parts).double()


def _arrays(value: Any) -> Iterator[Tensor]:
    numpy = sys.modules.get("numpy")
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(each)
    elif numpy and hasattr(value, "__array_interface__"):  # PIL's images too.
        array = numpy.asarray(value)
        is_wide = array.dtype.kind in "iu" and array.itemsize > 2
        if array.dtype.kind in "biuf":
            yield torch.from_numpy(array.astype("i8" if is_wide else "f4", order="C"))
