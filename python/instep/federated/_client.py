"""One call of the user's `train`."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (  # type: ignore[attr-defined]
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from instep._comm import runtime
from instep._comm.communicator import Communicator
from instep._job.lookup import acting_alone
from instep._model.generators import Generators
from instep._support import checks
from instep._torch.autograd import zero_gradient
from instep.federated._replica import Replica
from instep.federated._strategies import Correction, Strategy


class _Corrector:
    """Applies a strategy's correction once before each step of any torch optimiser."""

    def __init__(self, correction: Correction, model: nn.Module, local: Collection[str]) -> None:
        self._correction = correction
        self._model = model
        self._local = local
        self._indices: dict[Tensor, int | None] = {}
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
            self._indices = {
                each: None if name in self._local else index
                for index, (name, each) in enumerate(self._model.named_parameters())
            }
        with torch.no_grad():
            for parameter in parameters:
                self.was_used |= parameter in self._indices and parameter.requires_grad
                index = self._indices.get(parameter)
                if index is None or not parameter.requires_grad:
                    continue
                gradient = parameter.grad
                if gradient is None or gradient.is_sparse:
                    dense = zero_gradient(parameter)
                    parameter.grad = gradient = dense if gradient is None else dense.add_(gradient)
                self._correction.correct(index, parameter, gradient)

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
        seed: For generators that `train` makes; made of the run's seed, `round` and `id` alone.
        state: A dict that the client keeps from turn to turn, on any rank and in checkpoints. It
            comes back as a copy, with its tensors on the CPU.

    Notes:
        - `state` may hold anything that pickles; with a checkpoint, only tensors, numbers and
          strings, in lists and dicts.
    """

    def __init__(self, id: int, round: int, seed: int) -> None:
        self.id, self.round, self.seed = id, round, seed
        self.state: dict[str, Any] = {}
        self._corrector: _Corrector | None = None

    def __repr__(self) -> str:
        return f"Client(id={self.id}, round={self.round})"

    def correct_gradients(self) -> None:
        """Adds the strategy's term, if it has one, to the model's gradients. Local.

        A torch optimiser gets it unasked. Without one, call this after each backward pass.

        Notes:
            - Call it too if you want the term before clipping. With neither this call nor an
              optimiser's step, the round raises.
            - With a GradScaler and a fused optimiser, call `unscale_` before the step.
        """
        if self._corrector:
            self._corrector.by_hand()


Train = Callable[[Any, Client], Any]
Take = Callable[[list[Tensor], float], None]
"""Gets a usable update's shared tensors and weight."""


class Outcome(NamedTuple):
    """What all ranks may learn of a client's turn. Its update is usable if `weight` is above 0."""

    rank: int
    weight: float
    metrics: dict[str, float]
    touched: list[str]
    """The frozen parameters that a usable update has changed."""
    has_new_state: bool = False
    rejected: bool = False
    failure: str | None = None


class Turn(NamedTuple):
    outcome: Outcome
    stored: bytes
    report: Any = None


def mean_metrics(outcomes: Iterable[Outcome]) -> dict[str, float]:
    """A metric's mean is over the clients that have it."""
    sums: dict[str, tuple[float, float]] = {}
    for outcome in outcomes:
        for name, value in outcome.metrics.items() if outcome.weight > 0 else ():
            total, weight = sums.get(name, (0, 0))
            sums[name] = total + outcome.weight * value, weight + outcome.weight
    return {name: total / weight for name, (total, weight) in sums.items()}


def _weight_and_metrics(returned: Any, function: str, id: int) -> tuple[float, dict[str, float]]:
    is_pair = isinstance(returned, (tuple, list)) and len(returned) == 2
    weight, metrics = returned if is_pair else (returned, {})
    source = f"that {function} returns (client {id})"
    if not isinstance(metrics, Mapping):
        raise TypeError(f"the metrics {source} must be a dict, not {type(metrics).__name__}")
    return checks.number(f"the weight {source}", weight), {
        name: checks.real(f"the metric {name!r} {source}", value) for name, value in metrics.items()
    }


class Trainer:
    """Calls the user's functions as one client after another, while the replica is lent."""

    def __init__(
        self,
        comm: Communicator,
        replica: Replica,
        train: Train,
        strategy: Strategy,
        keep_going: bool = False,
    ) -> None:
        self._comm, self._rank, self._replica, self._strategy = comm, comm.rank, replica, strategy
        self._train, self._keep_going = checks.function("train", train), keep_going
        # Found once, since what a turn adds would depend on which clients a rank has run.
        self._generators = Generators(replica.model, train)

    @contextlib.contextmanager
    def at_work(self, evaluate: Train | None = None) -> Iterator[None]:
        """Around the turns of `train`, or else of `evaluate`."""
        generators = (
            self._generators if evaluate is None else Generators(self._replica.model, evaluate)
        )
        with acting_alone(self._comm), self._replica.lent(generators):
            yield

    def train(self, client: Client, stored: bytes, instructions: Any, take: Take) -> Turn:
        """A client's whole turn, in a simulation and at a site. A bad one keeps `stored`."""
        replica = self._replica
        with replica.visit(stored, client.seed, training=True) as kept:
            client.state, report = kept["state"], None
            try:
                weight, metrics, correction = self._run(client, instructions, kept.get("strategy"))
                tensors = replica.shared.readable()
                if replica.has_diverged(tensors):
                    return Turn(Outcome(self._rank, 0, metrics, [], rejected=True), stored)
                if correction and weight > 0 and (part := correction._keep(weight)) is not None:
                    kept["strategy"] = part
                kept["state"] = client.state
                has_state = stored or client.state or replica.local.names or "strategy" in kept
                new = replica.store(kept) if has_state else b""
            except Exception as error:
                return Turn(self._failed(error), stored)
            if weight > 0:
                take(tensors, weight)
                report = correction.report() if correction else None
        touched = replica.touched if weight > 0 else []
        return Turn(Outcome(self._rank, weight, metrics, touched, new != stored), new, report)

    def _run(
        self, client: Client, instructions: Any, kept: Any
    ) -> tuple[float, dict[str, float], Correction | None]:
        model, local = self._replica.model, self._replica.local.names
        correction = self._strategy.correction(list(model.parameters()), instructions)
        if correction:
            correction._resume(kept)
        corrector = client._corrector = _Corrector(correction, model, local) if correction else None
        with corrector.installed() if corrector else contextlib.nullcontext():
            returned = self._train(model, client)
        weight, metrics = _weight_and_metrics(returned, "train", client.id)
        if corrector and weight > 0 and not corrector.was_used:
            raise ValueError(
                f"the strategy had no effect on client {client.id}, because no torch optimiser "
                "stepped the model; call client.correct_gradients() after each backward pass, "
                "or return the weight 0 if the client did not train"
            )
        return weight, metrics, correction

    def evaluate(self, fn: Train, client: Client, stored: bytes) -> Outcome:
        with self._replica.visit(stored, client.seed, training=False) as kept:
            client.state = kept["state"]
            try:
                returned = fn(self._replica.model, client)
                return Outcome(self._rank, *_weight_and_metrics(returned, "fn", client.id), [])
            except Exception as error:
                return self._failed(error)

    def _failed(self, error: Exception) -> Outcome:
        if not self._keep_going:
            raise error
        failure = runtime.printable(f"{type(error).__name__}: {error}")
        return Outcome(self._rank, 0, {}, [], failure=failure)
