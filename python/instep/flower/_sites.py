"""The coordinator's side: gives the sites their tasks, and decides how long to wait."""

import collections
import dataclasses
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from flwr.app import MessageType, RecordDict
from flwr.serverapp import Grid

from instep._model.generators import Generators
from instep._support import checks
from instep._support.errors import RemoteError, TimeoutError
from instep._support.warn import warn
from instep.federated._remote import Answer, Remote, Task
from instep.federated._replica import Replica
from instep.federated._state import outline_of
from instep.federated._strategies import Strategy
from instep.flower import _replies
from instep.flower._naming import name_function, name_strategy
from instep.flower._post import Post, shown
from instep.flower._wire import Packed, content_of, pack, unpack


@dataclasses.dataclass
class _Open:
    """A task that has no answer yet."""

    task: Task
    kind: str
    parts: dict[str, Packed]
    since: float = dataclasses.field(default_factory=time.monotonic)
    has_frozen: bool = False
    is_lost: bool = False


class Sites(Remote):
    """Stands in for `train` in `rounds` or `asynchronous`, in a Flower ServerApp.

    Client c is then the SuperNode with `partition-id=c`, which runs `instep.flower.client`. A site
    may connect late, restart or be cut off: it gets its task again, and no turn counts twice. One
    that is awaited is named on stderr after `INSTEP_REPORT_AFTER` seconds.

    Args:
        grid: The ServerApp's.
        quorum: How many answers suffice after `deadline`. By default all are needed, and a site
            that misses the deadline is an `instep.TimeoutError`.
        deadline: Seconds from a round's start. By default the sites are awaited for ever.

    Raises:
        TypeError, ValueError: An argument is bad, or `quorum` comes without a `deadline`.

    Notes:
        - A site that is too late, or whose reply is unfit, is left out of that round with a
          warning, and listed in `round.failed`. It keeps its old state. An exception at a site is
          an `instep.RemoteError` whose `ranks` has its id, unless the run has `keep_going`.
        - In `asynchronous`, a site whose turn outlasts `deadline` is lost until it answers, as long
          as `quorum` others are not.
        - A strategy's instructions and reports may hold only tensors, arrays, numbers and strings,
          in lists, tuples and dicts.
        - It serves one run at a time.
    """

    def __init__(
        self, grid: Grid, quorum: int | None = None, deadline: float | None = None
    ) -> None:
        for method in ("get_node_ids", "push_messages", "pull_messages"):
            if not hasattr(grid, method):
                raise TypeError(f"grid must be a ServerApp's Grid, not {type(grid).__name__}")
        self._quorum = None if quorum is None else checks.integer("quorum", quorum, 1)
        self._deadline = math.inf if deadline is None else checks.seconds("deadline", deadline)
        if quorum is not None and deadline is None:
            raise ValueError("quorum needs a deadline: the seconds after which that many suffice")
        self._post, self._polled = Post(grid), 0.0
        self._open: dict[int, _Open] = {}
        self._arrived: collections.deque[tuple[int, RecordDict | str]] = collections.deque()

    def _start(
        self, call: str, replica: Replica, strategy: Strategy, clients: int, keep_going: bool
    ) -> None:
        if self._quorum and self._quorum > clients:
            raise ValueError(f"quorum is {self._quorum}, but there are only {clients} clients")
        self._call, self._replica, self._strategy = call, replica, strategy
        self._clients, self._keep_going = clients, keep_going

    def _train(self, tasks: Sequence[Task]) -> Iterator[Answer]:
        return self._round(tasks, MessageType.TRAIN, None)

    def _evaluate(self, tasks: Sequence[Task], fn: Callable[..., Any] | None) -> Iterator[Answer]:
        return self._round(tasks, MessageType.EVALUATE, name_function(fn))

    def _round(self, tasks: Sequence[Task], kind: str, function: str | None) -> Iterator[Answer]:
        self._cancel()
        start, model, good = time.monotonic(), self._packed_model(), 0
        for task in tasks:
            self._ask(task, kind, model, function)
        while self._open:
            if answer := self._poll():
                good += answer.turn.outcome.failure is None
                yield answer
            elif self._suffice(good, start, self._open):
                warn(f"{self._call}() went on without {self._post.describe(self._open)}")
                late = [each.task for each in self._open.values()]
                self._cancel()
                for task in late:
                    yield _replies.failed(task, f"no answer within {self._deadline:g} s")

    def _gather(self) -> None:
        self._cancel()
        start = time.monotonic()
        while absent := set(range(self._clients)) - self._post.present().keys():
            if self._suffice(self._clients - len(absent), start, absent):
                return
            self._poll()
            self._post.report(self._call, dict.fromkeys(absent, self._polled - start))

    def _give(self, task: Task) -> None:
        self._ask(task, MessageType.TRAIN, self._packed_model(), None)

    def _next(self) -> Answer | int:
        while True:
            if (lost := self._newly_lost()) is not None:
                return lost
            if answer := self._poll():
                return answer

    def _newly_lost(self) -> int | None:
        living = {id: each for id, each in self._open.items() if not each.is_lost}
        for id, each in living.items():
            if self._suffice(len(living) - 1, each.since, [id]):
                each.is_lost = True
                return id
        return None

    def _suffice(self, count: int, since: float, missing: Collection[int]) -> bool:
        """As of the last poll, since replies may have come while the loop's body ran."""
        if self._arrived or self._polled < since + self._deadline:
            return False
        if self._quorum is None:
            raise TimeoutError(
                f"{self._call}() has waited {self._deadline:g} s for {self._post.describe(missing)}"
                ". Pass a quorum to go on without such sites",
                ranks=sorted(missing),
            )
        return count >= self._quorum

    def _cancel(self) -> None:
        self._post.cancel()
        self._open.clear()
        self._arrived.clear()

    def _packed_model(self) -> Packed:
        replica, model = self._replica, self._replica.model
        with replica.lent(Generators()):  # That undoes what the loop's body wrote.
            modes = dict(replica.modes)
        described = {
            "outline": outline_of(replica.whole.layout),
            "shared": replica.shared.named(),
            "local": replica.local.names,
            "frozen": replica.frozen.checksums(),
            "trains": {name: each.requires_grad for name, each in model.named_parameters()},
            "modes": {name: modes[each] for name, each in model.named_modules() if each in modes},
            "checkpointed": replica.checkpointed,
            "strategy": name_strategy(self._strategy),
        }
        return pack(described, "the model")

    def _ask(self, task: Task, kind: str, model: Packed, function: str | None) -> None:
        client = task.client
        own = {
            "client": (client.id, client.round, client.seed),
            "ticket": task.ticket.decode(),
            "saved_ticket": task.saved_ticket.decode(),
            "local": {} if task.ticket else self._replica.local.named(),
            "instructions": task.instructions,
            "function": function,
        }
        parts = {"task": pack(own, "the strategy's instructions"), "model": model}
        self._open[client.id] = _Open(task, kind, parts)
        self._send(client.id, [])

    def _send(self, id: int, frozen: list[str]) -> None:
        opened, originals = self._open[id], self._replica.frozen.originals
        base = pack({name: originals[name] for name in frozen}, "the model")
        self._post.send(id, opened.kind, content_of(**opened.parts, frozen=base))

    def _poll(self) -> Answer | None:
        if not self._arrived:
            self._polled = now = time.monotonic()
            self._arrived.extend(self._post.poll())
            silent = self._open.keys() - {id for id, _ in self._arrived}
            self._post.report(self._call, {id: now - self._open[id].since for id in silent})
        if not self._arrived:
            return None
        id, reply = self._arrived.popleft()
        if answer := self._answer_of(id, reply):
            del self._open[id]
        return answer

    def _answer_of(self, id: int, reply: RecordDict | str) -> Answer | None:
        opened, replica = self._open[id], self._replica
        if isinstance(reply, str):
            if not self._keep_going:
                raise RemoteError(f"{opened.kind} failed at site {id}: {reply}", ranks=[id])
            return _replies.failed(opened.task, reply)
        try:
            result = unpack(reply, "result")
            if not (isinstance(result, dict) and "lacks" in result and not opened.has_frozen):
                if opened.kind == MessageType.EVALUATE:
                    return _replies.evaluated(opened.task, result)
                return _replies.trained(opened.task, result, replica, self._strategy)
            lacking = _replies.frozen_names(result["lacks"], replica)
        except ValueError as error:
            warn(f"site {id} is left out, because its reply is unfit: {shown(error)}")
            return _replies.failed(opened.task, f"its reply is unfit: {shown(error)}")
        opened.has_frozen = True
        self._send(id, lacking)
        return None
