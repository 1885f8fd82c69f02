"""Rank 0's part of `asynchronous`: it starts the core's server, and keeps the checkpoint."""

import io
import time
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from instep import _core
from instep._support.warn import warn
from instep.federated._asynchronous.strategies import AsyncStrategy, Latest, rule_of
from instep.federated._checkpoint import Checkpoint
from instep.federated._files import LATEST, STATE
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
        self._latest: dict[int, tuple[float, Tensor]] = {}
        """Weights and models for the next server."""
        self._unfiled: set[int] = set()
        """The clients whose file of such a model is outdated, even without a new turn."""
        self._next_save = 0.0

    def restore(
        self, folder: Path, settings: dict[str, object], former: AsyncStrategy | None
    ) -> tuple[list[str] | None, list[int]]:
        """Returns the checkpoint's frozen tensors, and its clients that have a state."""
        checkpoint = self.checkpoint = Checkpoint(folder, NAME, self._replica)
        if not (saved := checkpoint.restore(settings, self._strategy, self._updates, former)):
            return None, []
        self.count, self.turns = saved["updates"], list(map(int, saved["strategy"]["turns"]))
        self._latest = saved["strategy"].get("latest", {})  # Up to format version 2.
        self._unfiled = set(self._latest)
        return list(saved["frozen"]), checkpoint.clients.clients(STATE)

    def close(self) -> None:
        if self.checkpoint:
            self.checkpoint.close()

    def serve(self, channel: _core.RunChannel) -> _core.ModelServer:
        rule, replica = rule_of(self._strategy, len(self.turns)), self._replica
        length = replica.shared.parameter_length
        ledger = _core.Ledger(replica.current, *rule, length, self.turns, self.count)
        if checkpoint := self.checkpoint:
            for client in set(checkpoint.clients.clients(LATEST)) - self._unfiled:
                if data := checkpoint.read((LATEST, client)):
                    weight, model = torch.load(io.BytesIO(data), weights_only=True, mmap=False)
                    ledger.set_latest(client, model, weight)
        while self._latest:
            client, (weight, model) = self._latest.popitem()
            ledger.set_latest(client, model, weight)
        self._server = _core.ModelServer(channel, ledger, self._updates)
        return self._server

    def widen(self, thawed: Collection[str]) -> None:
        """After a thaw, for the next server. The clients' models gain the frozen values."""
        if not isinstance(self._strategy, Latest):
            return
        ledger, old = self._server.ledger(), self._replica.shared.mask(without=thawed)
        vector = torch.empty(int(old.sum()), dtype=torch.float64, device="cpu")
        for client in range(len(self.turns)):
            if weight := ledger.read_latest(client, vector):
                self._latest[client] = weight, self._replica.current.masked_scatter(old, vector)
            if self.turns[client]:
                self._unfiled.add(client)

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
        shared, files = self._replica.shared, self.checkpoint.clients
        ledger.read_model(vector := shared.empty())
        shared.write(vector)
        try:
            for client, turns in enumerate(self.turns):
                has_trained = turns != before[client]
                if has_trained and (stored := ledger.state(client)):
                    files.write((STATE, client), stored)
                if isinstance(self._strategy, Latest) and (has_trained or client in self._unfiled):
                    file = io.BytesIO()
                    if weight := ledger.read_latest(client, vector):
                        torch.save((weight, vector), file)
                    files.write((LATEST, client), file.getvalue())
            self.checkpoint.save(self.count, {"turns": torch.tensor(self.turns, device="cpu")})
            self._unfiled.clear()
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
        if isinstance(self._strategy, Latest):
            if unheard := [
                id for id, weight in enumerate(weights) if weight and not self.turns[id]
            ]:
                warn(f"{NAME}() ended before clients {unheard} had made an update; raise updates")
        elif slow:
            more = f"; and {len(slow) - _MOST_NAMED} more" if len(slow) > _MOST_NAMED else ""
            warn(
                f"in {NAME}(), {'; '.join(slow[:_MOST_NAMED])}{more}. The model may neglect such "
                "a client's data; the default strategy counts it by its weight"
            )
