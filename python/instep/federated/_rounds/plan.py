"""The settings of a run in rounds, checked against each other."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from instep.federated._rounds.privacy import Privacy, epsilon
from instep.federated._rounds.robust import Krum, Median, TrimmedMean
from instep.federated._strategies import Strategy


@dataclasses.dataclass(frozen=True)
class Plan:
    rounds: int
    clients: int
    simulated: bool
    at_sites: bool
    strategy: Strategy
    fraction: float
    seed: int
    local: list[str]
    privacy: Privacy | None
    keep_going: bool
    folder: Path | None

    def __post_init__(self) -> None:
        strategy = self.strategy
        if self.privacy and (self.is_robust or type(strategy).collect is not Strategy.collect):
            raise ValueError(
                f"privacy cannot cover {strategy}, which needs more of the clients than their "
                "noisy mean; use FedAvg, FedProx, FedAvgM or FedAdam"
            )
        if isinstance(strategy, Krum):
            strategy._require(self.per_round)

    @property
    def is_robust(self) -> bool:
        return isinstance(self.strategy, (Median, TrimmedMean, Krum))

    @property
    def is_veiled(self) -> bool:
        """Whether nothing may be shown that tells of single clients."""
        return self.privacy is not None and not self.privacy.reveal

    @property
    def per_round(self) -> int:
        return max(1, round(self.fraction * self.clients))

    def settings(self) -> dict[str, Any]:
        """What a resumed run must share. None is what a checkpoint without the key has."""
        privacy = self.privacy
        return {
            "clients": self.clients,
            "fraction": self.fraction,
            "seed": self.seed,
            "sites": self.at_sites or None,
            "local": self.local or None,
            "privacy": privacy and {key: vars(privacy)[key] for key in ("clip", "noise", "delta")},
        }

    def epsilon_after(self, rounds: int) -> Callable[[], float] | None:
        if not (privacy := self.privacy):
            return None
        settings = privacy.accountant, privacy.noise, privacy.delta, self.fraction
        return functools.partial(epsilon, *settings, rounds)
