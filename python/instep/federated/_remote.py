"""What a run needs of clients that train elsewhere. `instep.flower.Sites` is the one kind."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from instep._comm.communicator import Communicator
from instep.federated._client import Client, Turn
from instep.federated._replica import Replica
from instep.federated._strategies import Strategy

MOST_WEIGHT = 2.0**63
"""Of a site, so that no sum overflows."""


class Task(NamedTuple):
    """A site keeps its own data. What a run stores for it is a ticket, which names their version.

    So a turn counts in a site's state exactly if the run has taken its new ticket.
    """

    client: Client
    ticket: bytes
    saved_ticket: bytes
    """The one from which a restarted run would go on."""
    instructions: Any = None


class Answer(NamedTuple):
    id: int
    turn: Turn
    tensors: list[Tensor]
    """The shared ones, if the update is usable."""


class Remote(abc.ABC):
    """A task is of the global model as it is when the task is given."""

    @abc.abstractmethod
    def _start(
        self, call: str, replica: Replica, strategy: Strategy, clients: int, keep_going: bool
    ) -> None: ...

    @abc.abstractmethod
    def _train(self, tasks: Sequence[Task]) -> Iterator[Answer]:
        """A round: an answer for each task, which is a failure if its site was too late."""

    @abc.abstractmethod
    def _evaluate(self, tasks: Sequence[Task], fn: Callable[..., Any] | None) -> Iterator[Answer]:
        """Like `_train`."""

    @abc.abstractmethod
    def _gather(self) -> None:
        """Drops all tasks, and waits until the sites are there."""

    @abc.abstractmethod
    def _give(self, task: Task) -> None: ...

    @abc.abstractmethod
    def _next(self) -> Answer | int:
        """The next answer to a task of `_give`, or the id of a site that now counts as lost."""


def client_count(comm: Communicator, train: object, clients: int | None) -> int:
    """Before its type and range are checked."""
    if isinstance(train, Remote):
        if comm.size > 1:
            raise ValueError(f"Sites need one coordinating process, not {comm.size} ranks")
        if clients is None:
            raise ValueError("with Sites, pass their number as clients")
    return comm.size if clients is None else clients
