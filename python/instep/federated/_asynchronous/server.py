"""Rank 0's part of `asynchronous`: it starts the core's server, and keeps the checkpoint."""

import time
from pathlib import Path
from typing import Any

from instep import _core
from instep._support.warn import warn
from instep.federated._asynchronous.strategies import AsyncStrategy, Latest, rule_of
from instep.federated._checkpoint import Checkpoint
from instep.federated._replica import Replica

NAME = "asynchronous"
_WORK_PER_SAVE = 10  # Rank 0 is a client too, so saving may take only about a tenth of its time.
_FAR_BELOW = 0.4  # Of a client's share of the weight.
_FEWEST_DUE = 5  # With fewer updates due to a client, a shortfall may be chance.
_MOST_NAMED = 5


class Server:
    """All its methods are local."""

    def __init__(
        self, replica: Replica, strategy: AsyncStrategy, clients: int, updates: int
    ) -> None:
        self._replica, self._strategy, self._updates = replica, strategy, updates
        self.count, self.turns = 0, [0] * clients
        self.checkpoint: Checkpoint | None = None
        self._latest: dict[int, Any] = {}
        self._next_save = 0.0

    def restore(self, folder: Path, seed: int) -> tuple[list[str] | None, list[int]]:
        """Returns the checkpoint's frozen tensors, and its clients that have a state."""
        kind = type(self._strategy).__name__
        settings = {"clients": len(self.turns), "seed": seed, "strategy": kind}
        self.checkpoint = Checkpoint(folder, NAME, self._replica)
        if not (saved := self.checkpoint.restore(settings, self._strategy, self._updates)):
            return None, []
        self.count = saved["updates"]
        self.turns, self._latest = saved["strategy"]["turns"], saved["strategy"]["latest"]
        return list(saved["frozen"]), list(saved["clients"])

    def close(self) -> None:
        if self.checkpoint:
            self.checkpoint.close()

    def serve(self, channel: _core.RunChannel) -> _core.ModelServer:
        rule, replica = rule_of(self._strategy, len(self.turns)), self._replica
        length = replica.shared.parameter_length
        ledger = _core.Ledger(replica.current, *rule, length, self.turns, self.count)
        while self._latest:
            client, (weight, model) = self._latest.popitem()
            ledger.set_latest(client, model, weight)
        self._server = _core.ModelServer(channel, ledger, self._updates)
        return self._server

    def save_if_due(self) -> None:
        if self.checkpoint and (start := time.monotonic()) >= self._next_save:
            self.record()
            self._next_save = start + _WORK_PER_SAVE * (time.monotonic() - start)

    def record(self) -> None:
        """Brings `count`, `turns` and the checkpoint up to date."""
        ledger, before = self._server.ledger(), self.turns
        self.count, self.turns = ledger.count, ledger.turns()
        if not self.checkpoint or self.turns == before:
            return
        shared, latest = self._replica.shared, {}
        ledger.read_model(vector := shared.empty())
        shared.write(vector)
        try:
            for client, turns in enumerate(self.turns):
                if turns != before[client] and (stored := ledger.state(client)):
                    self.checkpoint.write_client(client, stored)
                if weight := ledger.read_latest(client, vector):
                    latest[client] = weight, vector.clone()
            self.checkpoint.save(self.count, {"turns": self.turns, "latest": latest})
        except Exception:
            self.checkpoint.close()  # Or a later save would miss these clients' states.
            self.checkpoint = None
            raise
        finally:
            self._replica.show_global()

    def warn_of_slow_clients(self, ranks: int, lost: list[int]) -> None:
        ledger = self._server.ledger()
        counts, weights = ledger.updates(), ledger.weights()
        updates, total = sum(counts), sum(weights)
        slow = [
            f"client {id} on rank {id % ranks} has {weight / total:.0%} of the weight, but made "
            f"{count} of {updates} updates"
            for id, (count, weight) in enumerate(zip(counts, weights, strict=True))
            if weight > 0 and id % ranks not in lost
            if (due := updates * weight / total) >= _FEWEST_DUE and count < _FAR_BELOW * due
        ]
        if slow and not isinstance(self._strategy, Latest):
            more = f"; and {len(slow) - _MOST_NAMED} more" if len(slow) > _MOST_NAMED else ""
            warn(
                f"in {NAME}(), {'; '.join(slow[:_MOST_NAMED])}{more}. The model may neglect such "
                "a client's data; strategy=Latest() counts it by its weight"
            )
