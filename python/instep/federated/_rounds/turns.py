"""Where the clients of a round take their turns: on the ranks, or at sites."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from instep._comm.communicator import Communicator
from instep._support import checks
from instep.federated._client import Client, Outcome, Train, Trainer, Turn
from instep.federated._remote import Remote, Task
from instep.federated._roster import Roster

NAME = "rounds"
Add = Callable[[int, list[Tensor], float], None]
"""Takes a client's usable update."""
Note = Callable[[int, Turn], None]
ClientOf = Callable[[int], Client]


class OnRanks:
    """Its methods are collective. They call `add` and `note` for this rank's clients."""

    def __init__(self, comm: Communicator, roster: Roster, trainer: Trainer) -> None:
        self._comm, self._roster, self._trainer = comm, roster, trainer

    def train(
        self,
        chosen: Sequence[int],
        client_of: ClientOf,
        instructions: dict[int, Any] | None,
        add: Add,
        note: Note,
        *,
        evenly: bool,
    ) -> None:
        """Only rank 0's `instructions` hold any. If there are none, they are None on all ranks."""
        places, instructions = self._place(chosen, instructions, evenly)
        dealt = self._roster.deal(chosen, places)
        with self._comm.agree(NAME), dealt as ids, self._trainer.at_work():
            for id in ids:
                stored, take = self._roster.stored.get(id, b""), functools.partial(add, id)
                note(
                    id, self._trainer.train(client_of(id), stored, instructions.pop(id, None), take)
                )

    def _place(
        self, chosen: Sequence[int], given: dict[int, Any] | None, evenly: bool
    ) -> tuple[dict[int, int], dict[int, Any]]:
        """The ranks of the clients that need one in advance, and this rank's instructions."""
        comm = self._comm
        instructed = set() if given is None else comm.broadcast(NAME, set(given))
        places = self._roster.place(chosen, set(chosen) if evenly else instructed)
        if given is None:
            return places, {}
        each_rank: list[dict[int, Any]] = [{} for _ in range(comm.size)] if given else []
        for client, instructions in given.items():
            each_rank[places[client]][client] = instructions
        return places, comm.move(NAME, "scatter", 0, each_rank)[0]

    def evaluate(
        self, everyone: Sequence[int], client_of: ClientOf, fn: Train | None
    ) -> dict[int, Outcome]:
        with self._comm.agree("evaluate"):
            checks.function("fn", fn)
        assert fn is not None
        dealt = self._roster.deal(everyone, self._roster.place(everyone))
        with self._comm.agree("evaluate"), dealt as ids, self._trainer.at_work(fn):
            stored = self._roster.stored
            return {
                id: self._trainer.evaluate(fn, client_of(id), stored.get(id, b"")) for id in ids
            }


class AtSites:
    """Like `OnRanks`, for one coordinating process."""

    def __init__(self, roster: Roster, remote: Remote) -> None:
        self._roster, self._remote = roster, remote

    def train(
        self,
        chosen: Sequence[int],
        client_of: ClientOf,
        instructions: dict[int, Any] | None,
        add: Add,
        note: Note,
        *,
        evenly: bool,
    ) -> None:
        tasks = list(self._tasks(chosen, client_of, instructions or {}))
        for id, turn, tensors in self._remote._train(tasks):
            if turn.outcome.weight > 0:
                add(id, tensors, turn.outcome.weight)
            note(id, turn)

    def evaluate(
        self, everyone: Sequence[int], client_of: ClientOf, fn: Train | None
    ) -> dict[int, Outcome]:
        answers = self._remote._evaluate(list(self._tasks(everyone, client_of, {})), fn)
        return {answer.id: answer.turn.outcome for answer in answers}

    def _tasks(
        self, ids: Sequence[int], client_of: ClientOf, instructions: dict[int, Any]
    ) -> Iterator[Task]:
        for id in ids:
            ticket = self._roster.stored.get(id, b"")  # Each round is saved before the next starts.
            yield Task(client_of(id), ticket, ticket, instructions.get(id))
