"""Gathers tensors whose first dimension differs by rank."""

from typing import Any, cast

import torch
from torch import Tensor

from instep._comm.mismatch import rank_list
from instep._job.lookup import Group, communicator_of
from instep._ops import fillers
from instep._ops.row_plan import OwnRows, RowPlan, check_expect, check_own_rows


def gather_rows(
    rows: Tensor | None,
    ids: Any = None,
    *,
    root: int = 0,
    expect: int | None = None,
    group: Group = None,
) -> Tensor | None:
    """Joins all ranks' rows on the root, in rank order or by id. Collective.

    Args:
        rows: A dense tensor or NumPy array, with a row for each index of its first dimension. None
            or zero rows add nothing. They must not require grad; `all_gather_rows` carries it.
        ids: An integer for each row. The rows then come in id order, and an id that comes twice is
            kept once, from the lowest rank.
        root: The rank of `group` that gets the rows.
        expect: N demands exactly the ids 0 to N - 1, or N rows if there are no ids.
        group: A torch process group; by default all ranks.

    Returns:
        The rows on `root`, on the device of its own, and None elsewhere.

    Raises:
        TypeError, ValueError: An argument is bad; or, on every rank, `expect` is not met.
        RemoteError: Another rank had a bad argument, or too little memory. The group stays usable.
        MismatchError: The ranks differ in dtype, trailing shape, `root` or `expect`, or only some
            pass ids.

    Notes:
        - A rank that passed None gets the result on its current device of the others' kind. An
          empty tensor's dtype and shape count only if all are empty; if all pass None, the result
          is `torch.empty(0)`.
        - Rows on a GPU travel by NCCL if the group has it, and a receiver then holds them twice
          while it orders them. Sparse, nested and quantized tensors are refused; `gather` moves
          any value.
        - A receiver holds the result once, and 8 bytes a row. While it orders the ids, `expect`
          takes 8 more, and so does each level of splitting sparse ids, usually one.
    """
    comm = communicator_of(group)
    with comm.agree("gather_rows") as call:
        call.terms["root"] = root = comm.check_root(root)
        given, call.terms["expect"] = check_own_rows(rows, ids), check_expect(expect)
        fillers.check_rows("gather_rows", given.rows, given.ids)
        if _needs_gradient(given):
            raise ValueError(
                "gather_rows() would cut these rows off from their gradient. all_gather_rows() "
                "and global_step() carry it; if none is wanted, pass rows.detach()"
            )
    whole = RowPlan(comm, "gather_rows", given, root, call.terms["expect"]).gather(given.rows)
    return whole if comm.rank == root else None


def all_gather_rows(
    rows: Tensor | None, ids: Any = None, *, expect: int | None = None, group: Group = None
) -> Tensor:
    """Joins all ranks' rows on every rank, differentiably. Collective, and so is its backward pass.

    The rows get the gradient of the sum of the ranks' losses, which DDP's average turns into that
    of their mean.

    Args:
        rows: A dense tensor or NumPy array, with a row for each index of its first dimension. None
            or zero rows add nothing. If any rank's rows require grad, all ranks' must.
        ids: An integer for each row. The rows then come in id order, and an id that comes twice is
            kept once, from the lowest rank.
        expect: N demands exactly the ids 0 to N - 1, or N rows if there are no ids.
        group: A torch process group; by default all ranks.

    Returns:
        All rows, on the device of this rank's own.

    Raises:
        TypeError, ValueError: An argument is bad; or, on every rank, `expect` is not met or only
            some ranks' rows require grad.
        RemoteError: Another rank had a bad argument, or too little memory. The group stays usable.
        MismatchError: The ranks differ in dtype, trailing shape or `expect`, or only some pass ids.

    Notes:
        - A rank without rows passes its model's output sliced `[:0]`, and calls `backward()` too. A
          dropped repeat gets a gradient of zero. Second derivatives work.
        - The notes of `gather_rows` apply.
    """
    comm, name = communicator_of(group), "all_gather_rows"
    with comm.agree(name) as call:
        given, call.terms["expect"] = check_own_rows(rows, ids), check_expect(expect)
        fillers.check_rows(name, given.rows, given.ids)
        call.flag = _needs_gradient(given)
    plan = RowPlan(comm, name, given, None, call.terms["expect"])
    if not call.flag:
        return plan.gather(given.rows)
    needs = comm.all_gather(name, _needs_gradient(given))
    if detached := [rank for rank in range(comm.size) if not needs[rank]]:
        raise ValueError(
            f"{name}() got rows that require grad, but None or rows that do not from "
            f"{rank_list(detached)}. Every rank takes part in backward(), so one without rows "
            "passes its model's output sliced [:0]"
        )
    return cast(Tensor, _Gather.apply(given.rows, plan))


def _needs_gradient(given: OwnRows) -> bool:
    return given.rows is not None and given.rows.requires_grad and torch.is_grad_enabled()


class _Gather(torch.autograd.Function):
    """A linear map. It and its transpose are each other's derivative."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, plan: RowPlan) -> Tensor:
        ctx.plan, ctx.shape = plan, rows.shape
        return plan.gather(rows)

    @staticmethod
    def backward(ctx: Any, whole: Tensor) -> tuple[Tensor, None]:
        return _SendBack.apply(whole, ctx.plan).reshape(ctx.shape), None


class _SendBack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, plan: RowPlan) -> Tensor:
        ctx.plan = plan
        return plan.send_back(whole)

    @staticmethod
    def backward(ctx: Any, rows: Tensor) -> tuple[Tensor, None]:
        return _Gather.apply(rows, ctx.plan), None
