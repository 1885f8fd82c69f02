"""The two ends of the core's bounded stream to a root, and how a failure ends it on all ranks."""

import abc
import collections
import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from instep import _core
from instep._comm.communicator import Communicator
from instep._comm.progress import Progress
from instep._job.callbacks import without_collectives
from instep._ops.row_plan import staged
from instep._support.errors import Error, PeerLostError
from instep._support.postponed import Postponed

Results = Iterator[tuple[Any, Tensor]]


class Unfit(Exception):
    """A fault in the data, which is no rank's own, and so becomes a ValueError on each.

    Of several, the one with the lowest `order` is raised.
    """

    def __init__(self, message: str, order: int = 0) -> None:
        super().__init__(message)
        self.order = order


def conclude(comm: Communicator, name: str, failure: Postponed) -> None:
    """Raises on all ranks, or on none."""
    own = [(failure.error.order, str(failure.error))] if isinstance(failure.error, Unfit) else []
    with comm.agree(name) as unfit:
        unfit.flag = bool(own)
        if not own:
            failure.raise_if_any()
    if unfit.flag:
        found = comm.all_gather(name, own)
        raise ValueError(min(each for listed in found for each in listed)[1])


def loop_body(comm: Communicator, name: str) -> contextlib.AbstractContextManager[None]:
    """Around a yield on the root. The other ranks are still in the call, and would never come."""
    if comm.size == 1:
        return contextlib.nullcontext()
    return without_collectives(
        f"the loop over {name}()", "Only the root runs its body, so make the call after the loop."
    )


class Stream:
    """All ranks make one at the same place in their calls, and then set its `root`."""

    def __init__(self, comm: Communicator, name: str) -> None:
        self.comm, self.name, self.root = comm, name, 0
        self._tags = comm.new_tag(), comm.new_tag(), comm.new_tag()

    def sender(self) -> _core.StreamSender:
        return _core.StreamSender(self.comm.core, self.root, self._tags, f"{self.name}()")

    def receiver(self) -> _core.StreamReceiver:
        return _core.StreamReceiver(self.comm.core, self.root, self._tags, f"{self.name}()")

    @contextlib.contextmanager
    def ending_the_group_on_error(self) -> Iterator[None]:
        """For what the ranks cannot settle. Messages under way would wait for ever otherwise."""
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            cause = error
            try:
                if isinstance(error, PeerLostError):
                    # A collective blames the rank that was lost first, not those who followed it.
                    with self.comm.agree(self.name):
                        pass
            except Error as first:
                cause = first
            finally:
                self.comm.abandon(f"left {self.name}() with {type(error).__name__}")
            if cause is error:
                raise
            raise cause from None


class Sender:
    """Sends `items`, which are pairs of a tuple that labels a tensor, and the tensor."""

    def __init__(self, stream: Stream, items: Results) -> None:
        self._stream, self._sender, self._items = stream, stream.sender(), items

    def run(self, bar: Progress) -> Results:
        """Yields nothing."""
        with bar:
            with self._stream.ending_the_group_on_error():
                failure = self._send_all()
                self._sender.finish(bool(failure))
            conclude(self._stream.comm, self._stream.name, failure)
        yield from ()

    def _send_all(self) -> Postponed:
        failure = Postponed()
        while not failure and self._sender.wait_for_room():
            try:
                if (item := next(self._items, None)) is None:
                    break
                self._sender.send(pickle.dumps(tuple(item[0])), staged(item[1]))
            except Exception as error:
                failure.error = error
        return failure


class Collector(abc.ABC):
    """The root's end."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._comm, self._receiver = stream, stream.comm, stream.receiver()
        # The labels of each unfinished rank's items that are yet to be taken. None ends them.
        self._waiting: dict[int, collections.deque[tuple[Any, ...] | None]] = {
            rank: collections.deque() for rank in range(self._comm.size) if rank != stream.root
        }
        self._failure = Postponed()
        self._stopping = False
        """Whether any rank has failed."""

    def run(self, bar: Progress) -> Results:
        with bar:
            try:
                with self._stream.ending_the_group_on_error():
                    yield from self._collect(bar)
            except GeneratorExit:
                # Only the root has a loop body that can break, so it takes the others along.
                # Nobody could catch an error here; the group's next call reports a lost rank.
                with contextlib.suppress(Error):
                    self._end()
                raise
            self._end()

    @abc.abstractmethod
    def _collect(self, bar: Progress) -> Results: ...

    def _read_labels(self, block: bool) -> None:
        while arrival := self._receiver.poll(block):
            (rank, label, failed), block = arrival, False
            self._stopping |= failed
            with self._noting_failure():
                self._waiting[rank].append(None if label is None else pickle.loads(label))

    @contextlib.contextmanager
    def _noting_failure(self, but: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except but:
            raise
        except Exception as error:
            self._failure.error, self._stopping = error, True

    def _end(self) -> None:
        with self._stream.ending_the_group_on_error():
            self._receiver.close()
        conclude(self._comm, self._stream.name, self._failure)
