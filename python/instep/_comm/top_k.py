"""The highest scores of all ranks."""

from typing import Any

import torch
from torch import Tensor

from instep import _core
from instep._comm.communicator import Communicator
from instep._comm.row_plan import RowPlan, Share, check_count, check_share, staged
from instep._job.lookup import Group, communicator_of

_SIGN_BIT = torch.iinfo(torch.int64).min


def top_k(scores: Tensor | None, ids: Any, k: int, *, group: Group = None) -> tuple[Tensor, Tensor]:
    """The `k` highest scores of all ranks and their ids: highest first, ties to the lower id.

    An id counts once, with its highest score. NaN is refused.
    """
    return select_top(communicator_of(group), "top_k", scores, ids, k)


def select_top(
    comm: Communicator, name: str, scores: Tensor | None, ids: Any, k: int
) -> tuple[Tensor, Tensor]:
    """`top_k` inside the public call `name`."""
    with comm.agree(name) as call:
        call.terms["k"] = k = check_count(k, "k")
        own_scores, own_ids = _own_best(check_share(scores, ids, "scores"), k)
    plan = RowPlan(comm, name, Share(own_scores, None), None, None)
    all_scores = plan.gather(own_scores)
    all_ids = RowPlan(comm, name, Share(own_ids, None), None, None).gather(own_ids)
    best_scores, best_ids = _best(all_scores, all_ids.long(), k)
    return best_scores, best_ids.to(ids.device if isinstance(ids, Tensor) else plan.device)


def _own_best(share: Share, k: int) -> Share:
    scores, ids = share
    if scores is None or len(scores) == 0:
        return Share(None if scores is None else scores.detach().flatten(), None)
    if scores.ndim != 1:
        raise ValueError(f"scores must have one dimension, but have shape {list(scores.shape)}")
    if scores.is_complex():
        raise TypeError(f"scores must be real, not {scores.dtype}")
    if ids is None:
        raise TypeError("ids must be a tensor or a list of integers, not None")
    return Share(*_best(scores, ids, k))


def _best(scores: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Compares in float32, float64 or int64, whichever holds every score exactly."""
    wide = staged(scores)
    if scores.dtype == torch.uint64:
        wide = wide.view(torch.int64) ^ _SIGN_BIT
    elif scores.dtype != torch.float64:
        wide = wide.float() if scores.is_floating_point() else wide.long()
    best, best_ids = wide.new_empty(min(k, len(ids))), ids.new_empty(min(k, len(ids)))
    count = _core.select_best(wide, ids, best, best_ids)
    if scores.dtype == torch.uint64:
        best = (best ^ _SIGN_BIT).view(torch.uint64)
    return best[:count].to(scores), best_ids[:count]
