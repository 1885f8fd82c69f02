"""The gradient of a step's mean loss, one micro-batch at a time."""

from collections.abc import Callable
from typing import Any

import torch

from instep._job import surviving
from instep._support import checks
from instep._torch import objects
from instep._train import gradients, totals
from instep._train.losses import Loss, loss_of, noting_own_losses
from instep._train.micro_batches import MicroBatch
from instep._train.pacing import Pacing, Stopwatch
from instep._train.pairwise_sum import Sum
from instep._train.work import Outcome, Work, in_order

NAME = "Steps.backward"


def backward_over(
    work: Work, total: Sum, loss_fn: Callable[[Any], Any], scale: gradients.Scale, pacing: Pacing
) -> tuple[float, totals.Added]:
    """Collective."""
    share, comm, trains = work.share, work.share.comm, torch.is_grad_enabled()

    def run(each: MicroBatch) -> None:
        is_last = each is share.micro_batches[-1] and not work.is_repeating
        loss = loss_of(work.call(loss_fn, each, each.batch.content), each, share.length == 1)
        work.note("its loss", tuple(loss))
        if trains and loss.value.requires_grad:
            if work.strangers:
                work.strangers.search([loss.value], each.batch.content)
            if is_last:
                total.expect_last()
            # The whole count is not known yet, so the samples stand in for it.
            gradients.backward([scale(loss.value * (loss.times / share.samples))])
            work.take_gradients(total)
        work.take_changes(total, each, loss._replace(value=loss.value.detach()), not is_last)

    def report() -> tuple[Any, list[Outcome], float]:
        note = total.note()
        work.require_no_other_change()
        if work.strangers:
            work.strangers.refuse()
        # Only now, since reading a number makes the CPU wait for a GPU.
        outcomes = [each._replace(loss=_as_numbers(each.loss)) for each in work.outcomes]
        return note, outcomes, watch.seconds()

    watch = Stopwatch(work.plan.scope.devices)
    with work.running(total, "loss_fn"), noting_own_losses(work.plan.with_own_loss):
        work.each_micro_batch(total, run)
        watch.stop()
    notes, outcomes, seconds = zip(*comm.report(NAME, report), strict=True)
    sums, everyones = total.finish(notes), in_order(outcomes)
    loss_sum, count = map(sum, zip(*(each.loss for each in everyones), strict=True))
    if trains and all(at in work.plan.change_places for at in sums):
        raise gradients.nothing_to_train(NAME)
    with comm.agree(NAME):
        work.settle(sums, everyones)
        if not count:
            for each in sums.values():
                each.zero_()  # Not times zero, which would keep a NaN.
        elif count != share.samples:
            objects.scale_each(list(sums.values()), share.samples / count)
        work.plan.set_gradients(sums)
        added = totals.sum_of(each.added for each in everyones)
    if comm.size > 1 and not work.plan.pieces:
        pacing.note(seconds, share.counts)
    surviving.commit()
    return float(loss_sum / count) if count else 0.0, added


def _as_numbers(loss: Loss) -> tuple[float, float]:
    return loss.value.item() * float(loss.times), checks.amount("count", loss.count)
