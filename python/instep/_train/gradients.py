"""One step's gradients: kept apart from earlier ones, and then added or dropped."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from instep._support import checks
from instep._torch.autograd import leaves_of

Scale = Callable[[Tensor], Tensor]


class NewGradients:
    """Inside the block, `.grad` of each watched leaf holds only what is new.

    Leaving it adds that to the earlier gradient; an exception puts the earlier one back.
    """

    def __init__(self, leaves: Sequence[Tensor]) -> None:
        self._leaves = list(leaves)
        self._earlier: list[Tensor | None] = []

    def __enter__(self) -> "NewGradients":
        self._set_aside()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with torch.no_grad():
            for leaf, earlier in zip(self._leaves, self._earlier, strict=True):
                if earlier is None and not failure:
                    continue
                if failure or earlier is None or leaf.grad is None:
                    leaf.grad = earlier
                elif earlier.is_sparse and not leaf.grad.is_sparse:
                    leaf.grad.add_(earlier)
                else:
                    leaf.grad = earlier.add_(leaf.grad)  # In place: it may be a view of DDP's.

    def watch(self, tensors: Iterable[Tensor]) -> None:
        """Watches every leaf that a backward pass from `tensors` would reach."""
        if found := {id(each): each for each in leaves_of(tensors)}:
            known = set(map(id, self._leaves))
            self._leaves += [each for key, each in found.items() if key not in known]
            self._set_aside()

    def _set_aside(self) -> None:
        for leaf in self._leaves[len(self._earlier) :]:
            self._earlier.append(earlier := leaf.grad)
            if earlier is not None:
                leaf.grad = None


def backward(
    outputs: Sequence[Tensor], gradients: Sequence[Tensor] | None = None, *, retain: bool = False
) -> None:
    """Outside autocast, where a training loop would call it."""
    with contextlib.ExitStack() as stack:
        for kind in {"cpu", *(output.device.type for output in outputs)}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        torch.autograd.backward(outputs, gradients, retain_graph=retain)


def take_gradients(leaves: Mapping[int, Tensor]) -> dict[int, Tensor]:
    taken = {}
    for at, leaf in leaves.items():
        if (gradient := leaf.grad) is not None:
            taken[at], leaf.grad = gradient, None
    return taken


def check_scaler(scaler: Any, parameters: Sequence[Tensor]) -> Scale:
    """Returns what scales a loss."""
    if scaler is None:
        return lambda loss: loss
    checks.instance("scaler", scaler, torch.amp.GradScaler, "a GradScaler")
    if parameters:  # Until it has scaled something it cannot step, and this rank may have no loss.
        scaler.scale(torch.zeros((), device=parameters[-1].device))
    return scaler.scale  # type: ignore[no-any-return]


def check_loss(source: str, wanted: str, loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"{source} must return {wanted}, not {type(loss).__name__}")
    if loss.numel() != 1 or loss.is_complex():
        raise ValueError(
            f"{source} must return a real scalar, not {loss.dtype} of shape {list(loss.shape)}"
        )
    return loss


def nothing_to_train(name: str) -> ValueError:
    return ValueError(
        "the loss depends on nothing that requires grad. If that is meant, as in an evaluation, "
        f"call {name}() under torch.no_grad()"
    )
