"""The highest scores of all ranks."""

from typing import Any

import torch
from torch import Tensor

from instep import _core
from instep._comm.communicator import Communicator
from instep._job.lookup import Group, communicator_of
from instep._ops.row_plan import CommonType, OwnRows, check_own_rows, staged
from instep._support import checks

_SIGN_BIT = torch.iinfo(torch.int64).min


def top_k(scores: Tensor | None, ids: Any, k: int, *, group: Group = None) -> tuple[Tensor, Tensor]:
    """Finds the `k` highest scores of all ranks, on every rank. Collective.

    Args:
        scores: This rank's scores: a tensor or array of one dimension and a real dtype, or None.
        ids: An integer for each score. An id counts once, with its highest score.
        k: How many to find. If there are fewer ids, all are returned.
        group: A torch process group; by default all ranks.

    Returns:
        The scores, in their own dtype and without a graph, and their int64 ids: highest first,
        ties to the lower id.

    Raises:
        TypeError, ValueError: An argument is bad, or a score is NaN.
        RemoteError: Another rank had such an error, or too little memory. The group stays usable.
        MismatchError: The ranks differ in `k`, or in the dtype of their scores.
    """
    return select_top(communicator_of(group), "top_k", scores, ids, k)


def select_top(
    comm: Communicator, name: str, scores: Tensor | None, ids: Any, k: int
) -> tuple[Tensor, Tensor]:
    """`top_k` inside the public call `name`."""
    with comm.agree(name) as call:
        call.terms["k"] = k = checks.count("k", k)
        own, own_ids = _checked(check_own_rows(scores, ids, "scores"))
        call.count = min(k, len(own_ids))
    common = CommonType(comm, name, own)
    dtype = common.row_type.dtype
    with comm.agree(name):
        wide = _widened(common.empty(0) if own is None or not len(own) else own)
        best, best_ids = (each.new_empty([min(k, call.count)]) for each in (wide, own_ids))
    count = _core.top_k(comm.core, wide, own_ids, best, best_ids, f"{name}()")
    with comm.agree(name):
        best = (best ^ _SIGN_BIT).view(dtype) if dtype == torch.uint64 else best
        ids_device = ids.device if isinstance(ids, Tensor) else common.device
        return best[:count].to(common.device, dtype), best_ids[:count].to(ids_device)


def _checked(given: OwnRows) -> tuple[Tensor | None, Tensor]:
    scores, ids = given
    if scores is None or len(scores) == 0:
        no_ids = torch.empty(0, dtype=torch.int64, device="cpu")
        return None if scores is None else scores.detach().flatten(), no_ids
    if scores.ndim != 1:
        raise ValueError(f"scores must have one dimension, but have shape {list(scores.shape)}")
    if scores.is_complex():
        raise TypeError(f"scores must be real, not {scores.dtype}")
    if ids is None:
        raise TypeError("ids must be a tensor or a list of integers, not None")
    return scores, ids


def _widened(scores: Tensor) -> Tensor:
    """In float32, float64 or int64, whichever keeps the order of every score exactly."""
    plain = staged(scores)
    if scores.dtype == torch.uint64:
        return plain.view(torch.int64) ^ _SIGN_BIT
    if scores.dtype == torch.float64:
        return plain
    return plain.float() if scores.is_floating_point() else plain.long()
