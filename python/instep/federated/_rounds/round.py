"""What `rounds` yields."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

from instep.federated._client import Train

Evaluate = Callable[[Train | None, bool], dict[Any, Any]]


@dataclasses.dataclass(frozen=True)
class Round:
    """A finished round, as `rounds` yields it; the same on all ranks.

    Attributes:
        number: From 0.
        clients: The ids of all that were chosen, sorted.
        rejected: Those of them that were left out for NaN or infinity.
        weight: The sum of the usable clients' weights.
        metrics: Of each metric that `train` returned, the weighted mean over the usable clients.
        failed: With `keep_going`, the error's text for each client whose `train` raised. Also
            the reason for each site that was too late, or whose reply was unfit.

    Notes:
        - Under `Privacy` without `reveal`, only `number` and `epsilon` can be read.
    """

    number: int
    clients: list[int]
    rejected: list[int]
    weight: float
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    failed: dict[int, str] = dataclasses.field(default_factory=dict)

    def _bind(self, evaluate: Evaluate, epsilon: Callable[[], float] | None) -> "Round":
        """These are no fields, so that a Round compares and converts as plain data."""
        vars(self).update(_evaluate=evaluate, _epsilon=epsilon)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_evaluate": None}

    @property
    def epsilon(self) -> float | None:
        """The privacy budget spent so far, or None without `privacy`. Local; computed when read."""
        compute = vars(self).get("_epsilon")
        return compute() if compute else None

    def evaluate(self, fn: Train | None = None, *, each: bool = False) -> dict[Any, Any]:
        """Runs `fn` on all clients, chosen or not. Collective; before the next round starts.

        Args:
            fn: `fn(model, client)` returns a weight and a dict of metrics. `model` is the global
                one, in eval mode, with the client's local tensors. What `fn` does to it or to
                `client.state` is discarded. Sites run their own `evaluate`, so for them `fn` may be
                left out; it is a ValueError if it has another name.
            each: Whether to return every client's own metrics.

        Returns:
            Each metric's weighted mean; with `each`, a dict from client id to its metrics.

        Raises:
            TypeError, ValueError: `fn` or its result is bad, or the run has gone on.
            instep.RemoteError: `fn` raised on another rank. With `keep_going` that client is left
                out instead, with a warning.
        """
        evaluate: Evaluate | None = vars(self).get("_evaluate")
        if evaluate is None:
            raise ValueError("only the Round that rounds() yielded can evaluate, and no copy of it")
        return evaluate(fn, each)


class VeiledRound(Round):
    """It does not even hold what gets no noise, so that no log or pickle of it can."""

    def __init__(self, number: int) -> None:
        vars(self).update(number=number)

    def __getattr__(self, name: str) -> NoReturn:
        if name in {field.name for field in dataclasses.fields(Round)}:
            raise uncovered(f"round.{name}")
        raise AttributeError(f"'Round' object has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"Round(number={self.number})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VeiledRound) and other.number == self.number


def uncovered(what: str) -> ValueError:
    return ValueError(
        f"{what} gets no noise, so it could give a client away. Judge the model on public data, or "
        "pass Privacy(..., reveal=True) to see it outside the guarantee"
    )
