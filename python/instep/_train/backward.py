"""The gradient of a step's mean loss, one micro-batch at a time."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from instep._model.buffer_changes import BufferChanges
from instep._model.ddp import without_ddp
from instep._model.slots import gradient_slots
from instep._support import checks, rng
from instep._support.warn import warn
from instep._torch.autograd import leaves_of
from instep._train import gradients
from instep._train.micro_batches import MicroBatch, Share

NAME = "Steps.backward"


def backward_over(
    share: Share,
    model: nn.Module,
    parameters: list[Tensor],
    loss_fn: Callable[[Any], Any],
    scale: Callable[[Tensor], Tensor],
    is_thorough: bool,
) -> float:
    """Collective. `is_thorough` has it walk one graph, in search of parameters outside `model`."""
    comm = share.comm
    with contextlib.ExitStack() as stack:
        with comm.agree(NAME):
            stack.enter_context(without_ddp(model.modules()))
            stack.enter_context(gradients.NewGradients()).watch(parameters)
            buffers = stack.enter_context(BufferChanges(model))
            slots = gradient_slots(parameters) + buffers.slots
            total = share.new_sum(NAME, slots)
            devices = {slot.device for slot in slots}
            losses: list[tuple[Tensor, int, Any]] = []
            with rng.kept(devices):
                for each in share.micro_batches:
                    rng.seed_all(each.seed, devices)
                    loss, times, count = _parts_of(loss_fn(each.batch.content), each)
                    if loss.requires_grad and torch.is_grad_enabled():
                        if is_thorough and not losses:
                            _look_for_strangers(loss, parameters)
                        # The whole count is not known yet, so the samples stand in for it.
                        gradients.backward([scale(loss * (times / share.samples))])
                    losses.append((loss.detach(), times, count))
                    changes = buffers.take(share.weight(each), each.is_first)
                    total.add(gradients.take_gradients(parameters) + changes)
            # Only now, since reading a number makes the CPU wait for a GPU.
            own = [(loss.item() * times, checks.amount("count", n)) for loss, times, n in losses]
        reports, replaced = zip(*comm.all_gather(NAME, (own, buffers.replaced)), strict=True)
        loss_sum, whole_count = map(sum, zip(*itertools.chain(*reports), strict=True))
        sums = total.finish()
        found = [each for each in sums[: len(parameters)] if each is not None]
        if torch.is_grad_enabled() and not found:
            raise gradients.nothing_to_train(NAME)
        with comm.agree(NAME):
            for gradient in found if whole_count != share.samples else ():
                if whole_count:
                    gradient.mul_(share.samples / whole_count)
                else:
                    gradient.zero_()  # Not times zero, which would keep a NaN.
            gradients.set_gradients(parameters, sums[: len(parameters)])
            buffers.apply(sums[len(parameters) :], replaced[0])
    return float(loss_sum / whole_count) if whole_count else 0.0


def _parts_of(result: Any, micro_batch: MicroBatch) -> tuple[Tensor, int, Any]:
    """A loss, what makes a sum of it, and that sum's count."""
    is_sum = isinstance(result, (tuple, list)) and len(result) == 2
    loss = gradients.check_loss(
        "loss_fn", "a scalar tensor or (sum, count)", result[0] if is_sum else result
    )
    loss = loss if loss.dtype == torch.float64 else loss.float()  # Its weight needs the digits.
    if is_sum:
        if getattr(result[1], "requires_grad", False):
            raise ValueError("the count that loss_fn returns must not require grad; detach it")
        return loss, 1, result[1]
    if micro_batch.batch.is_short:
        warn(
            "collate_fn seems to have left out samples, which the mean that loss_fn returns is "
            "still weighted by. Return (sum, count) instead",
            once=True,
        )
    samples = len(micro_batch.places) - micro_batch.batch.unreadable
    return loss, samples, samples


def _look_for_strangers(loss: Tensor, parameters: list[Tensor]) -> None:
    for leaf in set(leaves_of([loss])).difference(parameters):
        if isinstance(leaf, nn.Parameter):
            warn(
                f"the loss depends on a parameter of shape {list(leaf.shape)} that is not in the "
                "model, so its gradient is not summed over the ranks. Pass a ModuleList that holds "
                "it too, or freeze it",
                once=True,
            )
