"""Puts volumes together on one rank from the pieces that all ranks compute."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from instep._comm.communicator import Communicator
from instep._comm.progress import Progress
from instep._job.lookup import Group, communicator_of
from instep._predict import pieces as _pieces
from instep._predict.pieces import DONE, END, FAILED, NAME, STOP, Channel, Inbox, Label, Sender
from instep._predict.volumes import BadPieces, Volumes, checked_sizes
from instep._support.errors import Error, PeerLostError

_NO_MORE = object()


def assemble(
    pieces: Iterable[tuple[Any, Any, Any]] | None,
    *,
    sizes: Any = None,
    root: int = 0,
    progress: bool = True,
    group: Group = None,
) -> Iterator[tuple[Any, Tensor]]:
    """Yields on `root` each key's `(key, index, tensor or array)` pieces, stacked by index.

    The other ranks run the same loop, and are yielded nothing. With `sizes[key]`, the count of
    pieces, a volume is yielded as soon as it is whole.
    """
    comm = communicator_of(group)
    with comm.agree(NAME) as call:
        call.terms["root"] = root = comm.check_rank(root)
        own = iter(() if pieces is None else pieces)
        counts = None if sizes is None else checked_sizes(sizes)
    channel = Channel(comm, root)
    bar = Progress(comm, NAME, sum(counts.values()) if counts else None, progress)
    if comm.rank == root:
        return _Root(channel, own, Volumes(comm.size, counts), bar).run()
    return _send(channel, own, bar)


@contextlib.contextmanager
def _ending_the_group_on_error(comm: Communicator) -> Iterator[None]:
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
                comm.core.vote(f"{NAME}()", False, "", False)
        except Error as first:
            cause = first
        finally:
            comm.abandon(f"left {NAME}() with {type(error).__name__}")
        if cause is error:
            raise
        raise cause from None


def _conclude(comm: Communicator, root: int, failure: Exception | None) -> None:
    """Raises on all ranks, or on none."""
    with comm.agree(NAME):
        if failure is not None and not isinstance(failure, BadPieces):
            raise failure
    if problem := comm.broadcast(NAME, failure and str(failure), root):
        raise ValueError(problem)


def _send(channel: Channel, own: Iterator[Any], bar: Progress) -> Iterator[tuple[Any, Tensor]]:
    sender, failure = Sender(channel), None
    with bar:
        with _ending_the_group_on_error(channel.comm):
            while not sender.stopped:
                try:
                    if (piece := next(own, _NO_MORE)) is _NO_MORE:
                        break
                    parcel = _pieces.parcel_of(piece)
                except Exception as error:
                    failure = error
                    break
                sender.send(*parcel)
            sender.finish(DONE if failure is None else FAILED)
        _conclude(channel.comm, channel.root, failure)
    yield from ()


class _Root:
    """Takes turns between its own pieces and those that have arrived."""

    def __init__(
        self, channel: Channel, own: Iterator[Any], volumes: Volumes, bar: Progress
    ) -> None:
        self._channel, self._volumes, self._bar = channel, volumes, bar
        self._own: Iterator[Any] | None = own
        self._held: tuple[Label, Tensor] | None = None
        self._inboxes = {rank: Inbox(channel, rank) for rank in channel.others}
        self._failure: Exception | None = None
        self._stopping = False

    def run(self) -> Iterator[tuple[Any, Tensor]]:
        comm = self._channel.comm
        with self._bar:
            try:
                with _ending_the_group_on_error(comm):
                    yield from self._collect()
            except GeneratorExit:
                # Only the root has a loop body that can break, so it takes the others along.
                # Nobody could catch an error here; the group's next call reports a lost rank.
                with contextlib.suppress(Error):
                    self._end()
                raise
            self._end()
        for key in self._volumes.loose_keys():
            yield key, self._volumes.stack(key)

    def _collect(self) -> Iterator[tuple[Any, Tensor]]:
        volumes, unfinished, shown = self._volumes, list(self._inboxes.values()), 0
        idle_turns = 0
        while (unfinished or self._own is not None) and not self._stopping:
            # A turn in which a rank was held may have freed another, so look twice.
            self._read_labels(block=idle_turns > 1)
            idle_turns += 1
            for inbox in unfinished[:]:
                while inbox.waiting and self._offer(inbox.rank, inbox.waiting[0], inbox.take):
                    idle_turns = 0
                    while volumes.whole:
                        yield volumes.whole.pop()
                if inbox.outcome is not None and not inbox.waiting:
                    idle_turns = 0
                    unfinished.remove(inbox)
                    volumes.finish(inbox.rank)
            if self._own is not None and not self._stopping and self._take_own(self._own):
                idle_turns = 0
                while volumes.whole:
                    yield volumes.whole.pop()
            self._bar.advance(volumes.taken - shown)
            shown = volumes.taken
        if not self._stopping:
            with self._noting_failure():
                volumes.require_no_gaps()

    def _read_labels(self, block: bool) -> None:
        while found := self._channel.poll(self._channel.labels, block):
            inbox, block = self._inboxes[found[0]], False
            inbox.announce(found[1])
            self._stopping |= inbox.outcome == FAILED

    def _take_own(self, own: Iterator[Any]) -> bool:
        """Whether anything has changed."""
        if self._held is None:
            with self._noting_failure():
                if (piece := next(own, _NO_MORE)) is _NO_MORE:
                    self._own = None
                    self._volumes.finish(self._channel.root)
                else:
                    self._held = _pieces.checked(piece)
        if self._held is None:
            return True
        label, data = self._held
        if self._offer(self._channel.root, label, lambda room: room is None or room.copy_(data)):
            self._held = None
        return self._held is None

    def _offer(self, rank: int, label: Label, fill: Callable[[Tensor | None], object]) -> bool:
        try:
            return not self._stopping and self._volumes.offer(rank, label, fill)
        except Error:
            raise
        except Exception as error:
            self._failure, self._stopping = error, True
            return False

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failure, self._stopping = error, True

    def _end(self) -> None:
        """Leaves no message behind, so that the group stays usable."""
        with _ending_the_group_on_error(self._channel.comm):
            for inbox in self._inboxes.values():
                if inbox.outcome is None:
                    inbox.reply(STOP)
            for inbox in self._inboxes.values():
                while inbox.outcome is None:
                    self._read_labels(block=True)
                while inbox.waiting:
                    inbox.take(None)
            for inbox in self._inboxes.values():
                inbox.reply(END)
        _conclude(self._channel.comm, self._channel.root, self._failure)
