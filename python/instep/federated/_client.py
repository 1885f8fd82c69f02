"""One call of the user's `train`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (  # type: ignore[attr-defined]
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from instep._support import checks
from instep._torch.autograd import zero_gradient
from instep.federated._strategies import Correction


class _Corrector:
    """Applies a strategy's correction once before each step of any torch optimiser."""

    def __init__(self, correction: Correction, model: nn.Module) -> None:
        self._correction = correction
        self._model = model
        self._indices: dict[Tensor, int] = {}
        self._depth = 0  # One optimiser's step may call another's.
        self._by_hand = False
        self.was_used = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ):
            yield

    def by_hand(self) -> None:
        self._by_hand = True
        self._correct(list(self._model.parameters()))

    def _correct(self, parameters: list[Tensor]) -> None:
        if not all(map(self._indices.__contains__, parameters)):
            # Moving a model to another kind of device may give it new parameters.
            self._indices = {each: index for index, each in enumerate(self._model.parameters())}
        with torch.no_grad():
            for parameter in parameters:
                index = self._indices.get(parameter)
                if index is None or not parameter.requires_grad:
                    continue
                gradient = parameter.grad
                if gradient is None or gradient.is_sparse:
                    dense = zero_gradient(parameter)
                    parameter.grad = gradient = dense if gradient is None else dense.add_(gradient)
                self._correction.correct(index, parameter, gradient)
                self.was_used = True

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if self._depth > 1 or self._by_hand:
            return None
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._correct(parameters)

        def corrected_closure() -> Any:
            loss = closure()
            self._correct(parameters)
            return loss

        if len(args) > 1:
            return (args[0], corrected_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": corrected_closure}

    def _after_step(self, *_: Any) -> None:
        self._depth -= 1


class Client:
    """The second argument of `train`: whom it is to train as.

    Attributes:
        id: From 0; the rank, unless the clients are simulated.
        round: From 0. In `asynchronous`, how often this client has trained before.
        seed: For generators other than torch's; made of the run's seed, `round` and `id` alone.
    """

    def __init__(self, id: int, round: int, seed: int) -> None:
        self.id, self.round, self.seed = id, round, seed
        self._corrector: _Corrector | None = None

    def __repr__(self) -> str:
        return f"Client(id={self.id}, round={self.round})"

    def correct_gradients(self) -> None:
        """Adds the strategy's term, if it has one, to the model's gradients. Local.

        A torch optimiser gets it unasked. Without one, call this after each backward pass.
        """
        if self._corrector:
            self._corrector.by_hand()


Train = Callable[[Any, Client], Any]


class Trainer:
    """Calls `train` so that no client's gradients or modes reach the next."""

    def __init__(self, model: nn.Module, train: Train) -> None:
        self._model, self._train = model, checks.function("train", train)
        self._modes = [(module, module.training) for module in model.modules()]

    def run(
        self, client: Client, parameters: list[Tensor], correction: Correction | None = None
    ) -> float:
        """Returns the client's weight."""
        for module, training in self._modes:
            if module.training != training:
                module.training = training
        for parameter in parameters:
            parameter.grad = None
        corrector = client._corrector = _Corrector(correction, self._model) if correction else None
        with corrector.installed() if corrector else contextlib.nullcontext():
            returned = self._train(self._model, client)
        weight = checks.number(f"the weight that train returns (client {client.id})", returned)
        if corrector and weight > 0 and not corrector.was_used:
            raise ValueError(
                f"the strategy had no effect on client {client.id}, because no torch optimiser "
                "stepped the model; call client.correct_gradients() after each backward pass, "
                "or return the weight 0 if the client did not train"
            )
        return weight
