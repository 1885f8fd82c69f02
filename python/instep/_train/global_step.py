"""One loss over all ranks' embeddings, with one process's gradients."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from instep import _core
from instep._comm.communicator import Agreement, Communicator
from instep._comm.pool import Pool
from instep._comm.progress import Progress
from instep._job import surviving
from instep._job.lookup import Group, communicator_of
from instep._model.comparison import ROUNDING
from instep._model.scope import Owners, Scope
from instep._ops.row_plan import check_expect
from instep._support import checks
from instep._train import gradients, totals
from instep._train.encoder_passes import OnBatches, OnStep
from instep._train.encoding import NAME
from instep._train.head import HeadRun
from instep._train.junction import Junction
from instep._train.micro_batches import Share
from instep._train.pairwise_sum import Found
from instep._train.plan import Plan, compare_values
from instep._train.step import Step
from instep._train.work import Settings, Work


def global_step(
    encoder: Callable[[Any], Any],
    batches: Iterable[Any] | None,
    head_loss: Callable[[Any], Any] | None,
    *,
    head: nn.Module | None = None,
    root: int = 0,
    recompute: bool = True,
    expect: int | None = None,
    progress: bool = False,
    scaler: "torch.amp.GradScaler | None" = None,
    group: Group = None,
) -> Any:
    """Backpropagates one loss over all ranks' embeddings. Collective.

    On every rank, `.grad` grows by what one process would have computed, in whatever `encoder`,
    `head` and `head_loss` train. Under torch.no_grad() it only evaluates.

    Args:
        encoder: A module, or a function that calls some, with the same weights on every rank.
            `encoder(inputs)` returns a tensor with a row for each id, or a tuple or dict of such.
            It may be in DDP or, on a step, sharded by FSDP2.
        batches: This rank's `(ids, inputs)` pairs, read once, or None. A repeated id counts once.
            With a step of `Steps`, the bits do not depend on the number of ranks.
        head_loss: Runs on `root`, on all rows in id order and in the encoder's structure, and
            returns a scalar tensor or `(scalar, extras)`.
        head: The module that `head_loss` uses, for a `head_loss` that only `root` has. A head that
            the other ranks do not know keeps its gradients and buffers on `root`.
        root: The rank of `group` that computes the loss.
        recompute: Holds one batch's activations at a time, at the price of a second forward pass.
        expect: N demands exactly the ids 0 to N - 1.
        progress: Whether to count the encoded batches on a terminal.
        scaler: A GradScaler, by whose scale the gradient is multiplied.
        group: A torch process group; by default the step's, or else all ranks.

    Returns:
        The loss as a float, or `(loss, extras)` with tensors detached and on the CPU.

    Raises:
        TypeError, ValueError: An argument, a batch or the loss is bad, or `step.backward` would
            refuse the model; or, on every rank, there are no rows or `expect` is not met.
        RemoteError: Another rank had such an error or too little memory, or its code raised.
            `.grad` and the buffers are as before, and the group stays usable.
        MismatchError: The ranks differ in an argument, in a parameter's name, shape, dtype or
            `requires_grad`, or in the encoder's weights.

    Notes:
        - On a step, the encoder gets each micro-batch with the random draws and buffers of
          `step.backward`, `head_loss` is seeded too, and the rows are in the order of
          `step.ids.unique()`.
        - Recomputing repeats each batch's autocast, buffers, attributes and generators, so dropout
          is exact. Embeddings that still differ are a ValueError; use `recompute=False` then. On a
          GPU without a step's deterministic kernels, they may differ by 5% of their norm.
        - An iterator's input tensors are copied, since it may reuse their memory. A list's are not,
          so pass a list if batches share a large tensor.
        - Beside one batch's activations, a rank holds its inputs, embeddings and their gradient,
          and glibc may keep one more batch's worth. The root holds all embeddings, which travel
          by NCCL if the group has it, and otherwise through CPU memory.
        - Without a step, all buffers are sent at each call, and BatchNorm's statistics come from
          one rank's batches: the root's, if it has any. On several ranks, any other buffer or
          counter that the encoder changes needs a step.
        - `head_loss` may use the encoder's parameters. Frozen and unused ones keep `.grad` None,
          sparse gradients stay sparse, and `grad_dtype` is kept.
        - A DDP wrapper is bypassed, with its communication hooks, and gradient hooks run for each
          batch. `head_loss` cannot use what is sharded.
    """
    arguments = encoder, batches, head_loss, head, root, recompute, expect, progress, scaler, group
    if not isinstance(batches, Step):
        return _global_step(*arguments)[0]
    result, added = surviving.recorded(lambda: _global_step(*arguments), is_step=True)
    batches.totals.update(added)
    return result


def _global_step(
    encoder: Callable[[Any], Any],
    batches: Iterable[Any] | None,
    head_loss: Callable[[Any], Any] | None,
    head: nn.Module | None,
    root: int,
    recompute: bool,
    expect: int | None,
    progress: bool,
    scaler: Any,
    group: Group,
) -> tuple[Any, totals.Added]:
    step = batches if isinstance(batches, Step) else None
    comm = communicator_of(step._steps._group if step and group is None else group)
    opening: Agreement

    def owners(call: Agreement) -> Owners:
        nonlocal root, expect, opening
        opening, terms, call.flag = call, call.terms, progress
        root, expect = comm.check_root(root), check_expect(expect)
        terms.update(recompute=bool(recompute), root=root, expect=expect, on_step=bool(step))
        if comm.rank == root:
            checks.function("head_loss", head_loss)
        if head is not None:
            checks.instance("head", head, nn.Module, "a torch.nn.Module")
        if step and communicator_of(step._steps._group) is not comm:
            raise ValueError("the step was dealt to the ranks of another group")
        terms["head"] = head is not None
        return (
            ("encoder", checks.function("encoder", encoder)),
            ("head", head),
            ("head_loss", head_loss),
        )

    def equip(work: Work) -> OnStep | OnBatches:
        if step:
            return OnStep(work, encoder, recompute, root, step)
        return OnBatches(work, encoder, recompute, root, () if batches is None else batches)

    working = step._working if step else functools.partial(_working, comm)
    with (
        working(NAME, owners, scaler, equip) as (work, passes, scale),
        contextlib.ExitStack() as undo,
    ):
        undo.callback(passes.undo)
        shown = Progress(comm, NAME, None, progress) if opening.flag else None
        with shown or contextlib.nullcontext():
            outputs = passes.forward(shown.advance if shown else lambda: None)
        junction = Junction(passes, outputs, root, expect, _devices_of(work.plan))
        head_run = HeadRun(passes, junction, undo)
        result, reached, of_head = head_run.share(root, head_loss, scale)
        passes.backward(junction.send_back(reached))
        sums = passes.sum.finish(comm.report(NAME, head_run.last_note))
        with comm.agree(NAME):
            work.plan.set_gradients(_added(sums, of_head))
            added = totals.sum_of(passes.added)
        surviving.commit()
        undo.pop_all()
    return result, added


@contextlib.contextmanager
def _working(
    comm: Communicator,
    name: str,
    checked_owners: Callable[[Agreement], Owners],
    scaler: Any,
    equip: Callable[[Work], OnStep | OnBatches],
) -> Iterator[tuple[Work, OnStep | OnBatches, gradients.Scale]]:
    """Collective. Like a step's, but nothing is kept for the next call."""
    with comm.agree(name, grad=torch.is_grad_enabled(), scaler=scaler is not None) as call:
        scope = Scope(checked_owners(call))
    scope.keep_common(comm, name)
    with comm.agree(name):
        if scope.sharding.units:
            raise ValueError(
                f"{name}() needs a step of instep.Steps for a model that FSDP has sharded"
            )
        plan = Plan(comm, name, scope, {})
        scale = gradients.check_scaler(scaler, plan.parameters)
    plan.settle(comm, name)
    compare_values(comm, name, scope.parameters, "encoder", ROUNDING)
    with comm.agree(name):
        share = Share(comm, [1] * comm.size, comm.size, 1, 0, [], 0)
        settings = Settings(None, False, Pool(_core.pool_of(comm.core)))
        passes = equip(work := Work(name, share, plan, settings, is_thorough=True))
    with work:
        yield work, passes, scale


@torch.no_grad()
def _added(sums: Found, others: Found) -> Found:
    for at, other in others.items():
        if (own := sums.get(at)) is None:
            sums[at] = other
        elif own.is_sparse:
            sums[at] = (own + other).coalesce() if other.is_sparse else other.add_(own)
        else:
            own.add_(other)
    return sums


def _devices_of(plan: Plan) -> list[torch.device]:
    """Where the embeddings may lie, the likeliest first."""
    parameters = plan.scope.parameters
    last_first = (x for name, x in reversed(parameters.items()) if name.startswith("encoder"))
    return [each.device for each in (*last_first, *parameters.values())]
