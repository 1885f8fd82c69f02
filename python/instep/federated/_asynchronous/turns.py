"""Where the clients of `asynchronous` take their turns: on the ranks, or at sites."""

import functools
import heapq
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from instep import _core
from instep._comm.communicator import Communicator
from instep._comm.progress import Progress
from instep.federated._asynchronous.runner import Keeper, Runner, Settings, Update
from instep.federated._asynchronous.strategies import FedBuff
from instep.federated._client import Client, Trainer
from instep.federated._files import STATE
from instep.federated._remote import Remote, Task
from instep.federated._replica import Replica


class OnRanks(Runner):
    def __init__(
        self, comm: Communicator, replica: Replica, settings: Settings, trainer: Trainer
    ) -> None:
        super().__init__(comm, replica, settings)
        self._trainer = trainer

    def _take_part(self, keeper: Keeper, bar: Progress) -> Iterator[Update]:
        version, over, current = 0, not self._waiting, self._replica.current
        while not over:
            turns, seed, id = self._waiting[0]
            with self._noting_error(), self._trainer.at_work():
                take = functools.partial(self._read_update, current, self._hand_out())
                stored = self._roster.stored.get(id, b"")
                turn = self._trainer.train(Client(id, turns, seed), stored, None, take)
            if self._error:
                return
            update, version, over = self._submit(keeper, id, turn, version, current)
            if update is None:
                return
            heapq.heapreplace(self._waiting, self._place_in_line(id, turns + 1))
            if not self._show(update, bar):
                return
            yield update


class _Start(NamedTuple):
    """What a site trains from."""

    version: int
    model: Tensor
    remainders: dict[str, Tensor]


class AtSites(Runner):
    """Every site has a task at all times."""

    def __init__(
        self, comm: Communicator, replica: Replica, settings: Settings, remote: Remote
    ) -> None:
        super().__init__(comm, replica, settings)
        self._remote = remote

    def _take_part(self, keeper: Keeper, bar: Progress) -> Iterator[Update]:
        assert isinstance(keeper, _core.ModelServer)
        steps = self._exchange(keeper, bar)
        while self._waiting and not self._error:
            update = None
            with self._noting_error():
                update = next(steps, None)
            if update is None:
                return
            yield update

    def _exchange(self, keeper: _core.ModelServer, bar: Progress) -> Iterator[Update]:
        assert self._server
        turns, current = list(self._server.turns), self._replica.current
        newest, over = current.clone(), False
        self._remote._gather()
        starts = {id: self._give(id, count, 0) for id, count in enumerate(turns)}
        while not over:
            answer = self._remote._next()
            if isinstance(answer, int):
                self.lost = sorted([*self.lost, answer])
                keeper.drop(answer)
                continue
            id, turn, tensors = answer
            start, self.lost = starts[id], [each for each in self.lost if each != id]
            if turn.outcome.weight > 0:
                self._read_update(start.model, start.remainders, tensors, turn.outcome.weight)
            update, version, over = self._submit(keeper, id, turn, start.version, newest)
            if update is None:
                return
            turns[id] += 1
            current.copy_(newest)
            if not over:
                starts[id] = self._give(id, turns[id], version)
            if not self._show(update, bar):
                return
            yield update

    def _give(self, id: int, turn: int, version: int) -> _Start:
        assert self._server
        _, seed, _ = self._place_in_line(id, turn)
        ticket, checkpoint = self._roster.stored.get(id, b""), self._server.checkpoint
        saved = checkpoint.read((STATE, id)) if checkpoint else ticket
        remainders = self._hand_out()
        self._remote._give(Task(Client(id, turn, seed), ticket, saved))
        is_needed = isinstance(self._settings.strategy, FedBuff)
        return _Start(
            version, self._replica.current[: None if is_needed else 0].clone(), remainders
        )
