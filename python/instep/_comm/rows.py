"""Gathers tensors whose first dimension differs by rank."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from instep._comm.communicator import Communicator
from instep._comm.nccl import nccl_carries
from instep._comm.row_plan import RowPlan, Share, check_expect, check_share, rank_list
from instep._job.lookup import Group, communicator_of


def gather_rows(
    rows: Tensor | None,
    ids: Any = None,
    *,
    root: int = 0,
    expect: int | None = None,
    group: Group = None,
) -> Tensor | None:
    """All ranks' rows on `root`, in rank order or by id; None elsewhere.

    An id that comes twice is kept once, from the lowest rank. `expect=N` demands ids 0 to N - 1.
    """
    comm = communicator_of(group)
    with comm.agree("gather_rows") as call:
        call.terms["root"] = root = comm.check_rank(root)
        share, call.terms["expect"] = check_share(rows, ids), check_expect(expect)
        if _needs_gradient(share):
            raise ValueError(
                "gather_rows() would cut these rows off from their gradient. all_gather_rows() "
                "and global_step() carry it; if none is wanted, pass rows.detach()"
            )
    return _gather(comm, "gather_rows", share, root, call.terms["expect"])


def all_gather_rows(
    rows: Tensor | None, ids: Any = None, *, expect: int | None = None, group: Group = None
) -> Tensor:
    """Like `gather_rows`, on every rank and differentiable: every rank calls `backward()`.

    The rows get the gradient of the sum of the ranks' losses, which DDP's average turns into that
    of their mean.
    """
    comm, name = communicator_of(group), "all_gather_rows"
    with comm.agree(name) as call:
        share, call.terms["expect"] = check_share(rows, ids), check_expect(expect)
        call.flag = _needs_gradient(share)
    plan = RowPlan(comm, name, share, None, call.terms["expect"])
    if not call.flag:
        return plan.gather(share.rows)
    own = (_needs_gradient(share), nccl_carries(group, plan.device))
    needs, nccl = zip(*comm.all_gather(name, own), strict=True)
    if detached := [rank for rank in range(comm.size) if not needs[rank]]:
        raise ValueError(
            f"{name}() got rows that require grad, but None or rows that do not from "
            f"{rank_list(detached)}. Every rank takes part in backward(), so one without rows "
            "passes its model's output sliced [:0]"
        )
    return cast(Tensor, _Gather.apply(share.rows, _Transposable(plan, group, all(nccl))))


def collect_rows(
    comm: Communicator,
    name: str,
    rows: Tensor | None,
    ids: Any = None,
    *,
    root: int | None = 0,
    expect: int | None = None,
) -> Tensor | None:
    """`gather_rows` inside the public call `name`. `root=None` is every rank; no gradient flows."""
    with comm.agree(name) as call:
        call.terms["root"] = root = None if root is None else comm.check_rank(root)
        share, call.terms["expect"] = check_share(rows, ids), check_expect(expect)
    return _gather(comm, name, share, root, call.terms["expect"])


def _gather(
    comm: Communicator, name: str, share: Share, root: int | None, expect: int | None
) -> Tensor | None:
    whole = RowPlan(comm, name, share, root, expect).gather(share.rows)
    return whole if root in (None, comm.rank) else None


def _needs_gradient(share: Share) -> bool:
    return share.rows is not None and share.rows.requires_grad and torch.is_grad_enabled()


class _Transposable:
    """Gathering as a linear map. It and its transpose are each other's derivative."""

    def __init__(self, plan: RowPlan, group: Group, nccl: bool) -> None:
        self.plan, self._group, self._nccl = plan, group, nccl

    def transposed(self, whole: Tensor) -> Tensor:
        if not self._nccl:
            return self.plan.pass_back(whole)
        # The last row stays zero, and is the one that a dropped row's place of -1 picks.
        padded = whole.new_zeros(len(whole) + 1, *whole.shape[1:])
        padded[:-1] = whole
        dist.all_reduce(padded, group=self._group)
        return padded[self.plan.own_places().to(whole.device)]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, gathering: _Transposable) -> Tensor:
        ctx.gathering, ctx.shape = gathering, rows.shape
        return gathering.plan.gather(rows)

    @staticmethod
    def backward(ctx: Any, whole: Tensor) -> tuple[Tensor, None]:
        return _PassBack.apply(whole, ctx.gathering).reshape(ctx.shape), None


class _PassBack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, gathering: _Transposable) -> Tensor:
        ctx.gathering = gathering
        return gathering.transposed(whole)

    @staticmethod
    def backward(ctx: Any, rows: Tensor) -> tuple[Tensor, None]:
        return _Gather.apply(rows, ctx.gathering), None
