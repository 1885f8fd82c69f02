"""What a micro-batch's loss is a mean over, which decides its weight in the step."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from instep._torch import objects
from instep._torch.autograd import depends_on
from instep._train.gradients import check_loss
from instep._train.micro_batches import MicroBatch

_IGNORED_LABEL = -100

# Global, since compiled code goes on filling the list that it first saw.
_computed: list[tuple[nn.Module, Tensor, Mapping[str, Any]]] = []


class Loss(NamedTuple):
    value: Tensor
    times: Any
    """What makes a sum of it."""
    count: Any
    """What that sum is over."""


def loss_of(result: Any, micro_batch: MicroBatch, is_only: bool) -> Loss:
    """From what `loss_fn` has returned. `is_only` if the step has no other micro-batch."""
    is_sum = isinstance(result, (tuple, list)) and len(result) == 2
    given = check_loss(
        "loss_fn", "a scalar tensor or (sum, count)", result[0] if is_sum else result
    )
    items = None if is_sum else _items_of_own_loss(given)
    _computed.clear()
    loss = given if given.dtype == torch.float64 else given.float()  # Its weight needs the digits.
    if is_sum:
        if getattr(result[1], "requires_grad", False):
            raise ValueError("the count that loss_fn returns must not require grad; detach it")
        return Loss(loss, 1, result[1])
    if items is not None:  # Without any, the mean is NaN.
        items = items.to(loss.device)
        return Loss(torch.where(items > 0, loss, 0.0), items.to(loss.dtype), items)
    if micro_batch.batch.is_short and not is_only:
        raise ValueError(
            "collate_fn has returned fewer rows than it got samples, so the weight of this mean is "
            "not known. Have loss_fn return (sum, count)"
        )
    samples = len(micro_batch.places) - micro_batch.batch.unreadable
    return Loss(loss, samples, samples)


def count_items(model: nn.Module, inputs: Mapping[str, Any]) -> Tensor | None:
    """The labels that a transformers model's own loss is a mean over; None if over the samples."""
    inner = _pretrained_in(model) or model
    labels = inputs.get("shift_labels")
    is_shifted = labels is not None
    labels = labels if is_shifted else inputs.get("labels")
    names = [each.__name__ for each in type(inner).__mro__]
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return None
    if any(name.endswith("ForCTC") for name in names):
        return None
    config = getattr(inner, "config", None)
    if not is_shifted and not getattr(config, "is_encoder_decoder", False):
        labels = labels[..., 1:] if any(map(_predicts_next_token, names)) else labels
    return (labels != getattr(config, "semantic_loss_ignore_index", _IGNORED_LABEL)).sum()


def _predicts_next_token(name: str) -> bool:
    is_head = name.endswith("LMHeadModel") and not name.startswith("XL")
    return is_head or name.endswith(("ForCausalLM", "ForConditionalGeneration", "DoubleHeadsModel"))


def _pretrained_in(model: nn.Module) -> nn.Module | None:
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return next((each for each in model.modules() if isinstance(each, kind)), None)


def models_with_own_loss(modules: Mapping[str, nn.Module]) -> list[nn.Module]:
    """transformers' outermost models, and their wrappers, which may bypass their hooks."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if kind is None:
        return []
    found: dict[str, nn.Module] = {}
    for name in (name for name, each in modules.items() if isinstance(each, kind)):
        parts = name.split(".")
        for path in (".".join(parts[:length]) for length in range(len(parts) + 1)):
            if (module := modules.get(path)) is not None:
                found[path] = module
                if isinstance(module, kind) or objects.is_compiled(module):
                    break
    return list(found.values())


@contextlib.contextmanager
def noting_own_losses(models: list[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(_computed.clear)
        for each in models:
            stack.enter_context(each.register_forward_hook(_note, with_kwargs=True))
        yield


def _note(model: nn.Module, _: Any, inputs: Mapping[str, Any], output: Any) -> None:
    if inputs.get("labels") is not None and inputs.get("num_items_in_batch") is None:
        loss = output[0] if isinstance(output, tuple) else getattr(output, "loss", None)
        if isinstance(loss, Tensor) and loss.ndim == 0:
            _computed.append((model, loss, inputs))


def _items_of_own_loss(loss: Tensor) -> Tensor | None:
    """If `loss` is made from a transformers model's own."""
    counts = {
        id(inputs["labels"]): count
        for model, own, inputs in reversed(_computed)  # The innermost model's count stays.
        if depends_on(loss, own) and (count := count_items(model, inputs)) is not None
    }
    if len(counts) > 1:
        raise ValueError(
            "loss_fn adds up several of a transformers model's losses, each a mean over its own "
            "labels. Call step.backward once for each, or return (sum, count)"
        )
    return next(iter(counts.values()), None)
