"""How `asynchronous` takes each update into the global model."""

import dataclasses

from instep import _core
from instep._support import checks

_LARGEST_DEFAULT_BUFFER = 10  # The FedBuff paper's choice.
_LARGEST_EXPONENT = 10  # Far larger ones would make a stale update's weight underflow.


@dataclasses.dataclass(frozen=True)
class FedAsync:
    """A strategy for `asynchronous` that mixes in each model as it comes (Xie et al., 2019).

    A faster client counts for more. Making one is local, and raises TypeError or ValueError for a
    bad argument.

    Attributes:
        alpha: The share of a fresh model in the mix; above 0 and at most 1.
        exponent: A stale model's share is alpha / (1 + staleness)^exponent; from 0 to 10.
        mu: The strength of FedProx's pull on the clients; 0 for none.
    """

    alpha: float = 0.3
    exponent: float = 0.5
    mu: float = 0.0

    def __post_init__(self) -> None:
        checks.number("alpha", self.alpha, positive=True, most=1)
        checks.number("exponent", self.exponent, most=_LARGEST_EXPONENT)
        checks.number("mu", self.mu)


@dataclasses.dataclass(frozen=True)
class FedBuff:
    """A strategy for `asynchronous` that applies the mean of several changes (Nguyen et al., 2022).

    A faster client counts for more. Making one is local, and raises TypeError or ValueError for a
    bad argument.

    Attributes:
        buffer: How many changes make one step. By default the number of clients, up to 10.
        lr: The factor of their mean; above 0.
        exponent: A change counts weight / (1 + staleness)^exponent; from 0 to 10.
        mu: The strength of FedProx's pull on the clients; 0 for none.
    """

    buffer: int | None = None
    lr: float = 1.0
    exponent: float = 0.5
    mu: float = 0.0

    def __post_init__(self) -> None:
        if self.buffer is not None:
            checks.integer("buffer", self.buffer, 1)
        checks.number("lr", self.lr, positive=True)
        checks.number("exponent", self.exponent, most=_LARGEST_EXPONENT)
        checks.number("mu", self.mu)


@dataclasses.dataclass(frozen=True)
class Latest:
    """A strategy for `asynchronous`: the weighted mean of each client's newest model.

    A slow client counts as much as a fast one, until it is lost. This is the default. Rank 0 keeps
    a float64 model for each client.
    Making one is local, and raises TypeError or ValueError for a bad argument.

    Attributes:
        mu: The strength of FedProx's pull on the clients; 0 for none.
    """

    mu: float = 0.0

    def __post_init__(self) -> None:
        checks.number("mu", self.mu)


AsyncStrategy = FedAsync | FedBuff | Latest


def rule_of(strategy: AsyncStrategy, clients: int) -> tuple[_core.UpdateKind, int, float, float]:
    """The core's kind, buffer, rate and exponent."""
    if isinstance(strategy, FedAsync):
        return _core.UpdateKind.mix, 0, strategy.alpha, strategy.exponent
    if isinstance(strategy, Latest):
        return _core.UpdateKind.latest, 0, 1, 0
    buffer = strategy.buffer or min(clients, _LARGEST_DEFAULT_BUFFER)
    return _core.UpdateKind.buffer, buffer, strategy.lr, strategy.exponent
