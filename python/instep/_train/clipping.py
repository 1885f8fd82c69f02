"""A gradient norm whose bits depend on no shard, thread count or kernel."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from instep._job.lookup import communicator_of
from instep._support import checks
from instep._torch import fsdp, objects

_NAME = "clip_grad_norm_"
_BITS = 20  # A tensor's largest element is scaled to below 2^20, so each square is below 2^40.
_CHUNK = 1 << 22  # So many of those fit an int64.
_HALF = 31


@torch.no_grad()
def clip_grad_norm_(parameters: Iterable[Tensor] | Tensor, max_norm: float) -> Tensor:
    """Scales the gradients down to a Euclidean norm of `max_norm`. Collective if any is sharded.

    torch's own rounds differently for each way of sharding. This one adds the squares as integers,
    so the norm and the gradients have the same bits sharded or not, on any number of ranks.

    Args:
        parameters: Those whose `.grad` counts, as from `model.parameters()`.
        max_norm: The most that the norm may be. With infinity, it is only measured.

    Returns:
        The norm before clipping, as a float32 scalar on the CPU. If a gradient is not finite,
        neither is the norm, and as in torch all gradients become 0 or NaN.

    Notes:
        - Each square is rounded to 2^-40 of the largest in its tensor. On a GPU, the CPU waits.
    """
    if not (limit := checks.real("max_norm", max_norm)) >= 0:
        raise ValueError(f"max_norm must be at least 0, not {limit:g}")
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    whole = [each.grad for each in listed if each.grad is not None]
    parts = list(map(fsdp.local_part, whole))
    values = list(map(_real_values, parts))
    tops = _over_shards(whole, _on_cpu([_largest(each) for each in values]), "max").tolist()
    if all(map(math.isfinite, tops)):
        shifts = [_BITS - max(math.frexp(top)[1], -100) for top in tops]
        halves = _over_shards(whole, _on_cpu(list(map(_squares, values, shifts))), "sum").tolist()
        sums = ((high << _HALF) + low for high, low in halves)
        norm = math.hypot(
            *(math.ldexp(math.sqrt(x), -n) for x, n in zip(sums, shifts, strict=True))
        )
    else:
        norm = sum(tops)
    if not (factor := limit / (norm + 1e-6)) >= 1 and not math.isinf(limit):
        objects.scale_each(parts, factor)
    return torch.tensor(norm, dtype=torch.float32, device="cpu")


def _real_values(part: Tensor) -> Tensor:
    values = part.coalesce().values() if part.is_sparse else part
    return (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)


def _largest(values: Tensor) -> Tensor:
    if not len(values):
        return values.new_zeros((), dtype=torch.float64)
    low, high = values.aminmax()
    return torch.maximum(-low, high).double()


def _squares(values: Tensor, shift: int) -> Tensor:
    """Their sum, as its high and low bits."""
    wide = torch.promote_types(values.dtype, torch.float32)
    scaled = (chunk.to(wide).mul(2.0**shift) for chunk in values.split(_CHUNK))
    sums = torch.stack([each.square_().round_().sum(dtype=torch.int64) for each in scaled])
    return torch.stack([sums >> _HALF, sums & (1 << _HALF) - 1]).sum(1)


def _on_cpu(rows: list[Tensor]) -> Tensor:
    return torch.stack([each.to(rows[0].device) for each in rows]).cpu() if rows else torch.empty(0)


def _over_shards(whole: list[Any], rows: Tensor, op: str) -> Tensor:
    by_group: dict[Any, list[int]] = {}
    for at, each in enumerate(whole):
        for dimension, placement in enumerate(each.placements if fsdp.is_sharded(each) else ()):
            if placement.is_partial():
                raise ValueError(f"{_NAME}() cannot clip a DTensor that is still a partial sum")
            if not placement.is_replicate():
                by_group.setdefault(each.device_mesh.get_group(dimension), []).append(at)
    for group, places in by_group.items():
        comm, own = communicator_of(group), rows[places]
        if comm.size != group.size():
            raise ValueError(f"{_NAME}() of a sharded model needs all its ranks, unlike a callback")
        comm.core.all_reduce(own, op, f"{_NAME}()")
        rows[places] = own
    return rows
