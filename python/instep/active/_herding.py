"""The distances that herding needs, with the same bits on any number of threads. Local."""

import math

import torch
from torch import Tensor

from instep import _core

PICKS, COMPARED, UNCERTAIN = 500, 3000, 8000
"""For up to so many picks, so many samples are compared, drawn from so many most uncertain ones."""

_CENTRES_AT_ONCE = 2048


def pick(rows: Tensor, weights: Tensor, centres: Tensor, count: int) -> list[int]:
    """The places of `count` of the `rows`, which are in a random order."""
    points = _on_a_grid(torch.cat([rows, centres]))
    parts, chosen = math.ceil(count / PICKS), list(range(len(rows), len(points)))
    for part in range(parts):  # One after another, since memory grows with the square of a part.
        own = points[part : len(rows) : parts]
        nearest = own.new_full([len(own)], math.inf)
        for some in points[chosen].split(_CENTRES_AT_ONCE) if chosen else ():
            nearest = nearest.minimum(_squares(own, some).amin(1))
        share, worth = len(range(part, count, parts)), weights[part::parts].contiguous()
        places = _core.pick_by_herding(_squares(own, own), nearest, worth, share)
        chosen += [part + parts * place for place in places]
    return chosen[len(centres) :]


def _on_a_grid(rows: Tensor) -> Tensor:
    """Whole numbers, so small that their sums of products are exact in any order."""
    rows = rows.double()
    rows -= rows.amin(0)
    levels = math.isqrt((1 << 51) // rows.shape[1])
    return rows.mul_(levels / (float(rows.max()) or 1)).round_()


def _squares(one: Tensor, other: Tensor) -> Tensor:
    lengths = one.square().sum(1)[:, None] + other.square().sum(1)
    return lengths.addmm_(one, other.T, alpha=-2)
