"""Finds out whether the ranks' replicas of a model have the same values."""

from collections.abc import Iterable

import torch
from torch import Tensor

from instep._comm.communicator import Communicator
from instep._comm.mismatch import rank_list
from instep._job.surviving import has_had_joins
from instep._torch import objects

_SEEDS = (
    "Seed all ranks alike before the model is made, or wrap it in DDP; and do not train it through "
    "model.module"
)
_STATE = (
    "A rank has joined, and has only got the `state` of `epochs`. Put everything into that which "
    "changes in training: all modules, optimisers, schedules and scalers"
)
_ELEMENTS = 64
ROUNDING = 1e-6
"""What optimisers on unlike machines may leave between replicas, relative to their norm."""


def require_same_values(
    comm: Communicator, name: str, tensors: Iterable[tuple[str, Tensor]], tolerance: float
) -> None:
    """Collective. It compares some elements of each; replicas that drift differ in nearly all."""
    if comm.size == 1:
        return
    with comm.agree(name):
        samples = {key: _sample(each) for key, each in tensors if objects.is_plain_and_dense(each)}
        devices = dict.fromkeys(each.device for each in samples.values())
        joined = [torch.cat([x for x in samples.values() if x.device == at]) for at in devices]
        own = [objects.checksum(each) for each in joined]
    if not comm.differing(name, own):
        return
    everyone = [list(each.values()) for each in comm.all_gather(name, samples)]
    for at, key in enumerate(comm.broadcast(name, list(samples))):
        first = everyone[0][at]
        odd = [
            rank
            for rank, theirs in enumerate(everyone)
            if at >= len(theirs) or not _is_close(first, theirs[at], tolerance)
        ]
        if odd:
            comm.mismatch(
                f"ranks disagree in {name}(): the model's {key} has other values on "
                f"{rank_list(odd)} than on rank 0. {_STATE if has_had_joins() else _SEEDS}",
                odd,
            )


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.detach().as_subclass(Tensor).reshape(-1)
    some = flat[:: len(flat) // _ELEMENTS | 1]  # An odd stride, which visits all columns.
    some = some.abs() if some.is_complex() else some
    return some if some.dtype == torch.float64 else some.float()


def _is_close(one: Tensor, other: Tensor, tolerance: float) -> bool:
    one, other = (each.double().nan_to_num(0, 0, 0) for each in (one, other))
    return one.shape == other.shape and bool((one - other).norm() <= tolerance * one.norm())
