"""Puts volumes together on one rank from the pieces that all ranks compute."""

import collections
import contextlib
import functools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from instep import _core
from instep._comm.communicator import Communicator
from instep._comm.progress import Progress
from instep._comm.row_plan import staged
from instep._job.lookup import Group, communicator_of
from instep._predict.pieces import Label, checked_piece
from instep._predict.volumes import BadPieces, Volumes, checked_sizes
from instep._support.errors import Error, PeerLostError

_NAME = "assemble"
_NO_MORE = object()


def assemble(
    pieces: Iterable[tuple[Any, Any, Any]] | None,
    *,
    sizes: Any = None,
    root: int = 0,
    progress: bool = True,
    group: Group = None,
) -> Iterator[tuple[Any, Tensor]]:
    """Stacks the pieces that all ranks compute into volumes, on the root. Collective.

    Every rank loops over the result. Neither `pieces` nor the loop's body makes collective calls.
    If the root leaves its loop early, the other ranks' loops end too.

    Args:
        pieces: This rank's `(key, index, tensor or array)`, in any order, or None. A key is any
            hashable value that pickles. A repeated piece is kept once.
        sizes: Each key's count of pieces, as a dict, or a list for the keys 0, 1, 2 and so on.
            With it a volume is yielded as soon as it is whole; without, at the end in key order.
        root: The rank of `group` that gets the volumes.
        progress: Whether to show a bar on a terminal.
        group: A torch process group; by default all ranks.

    Returns:
        An iterator of `(key, volume)` on the root, with the key's pieces stacked by index in CPU
        memory. On the other ranks it yields nothing.

    Raises:
        ValueError: On every rank, if a piece is missing, or does not fit `sizes` or the other
            pieces of its key.
        RemoteError: Another rank's `pieces` raised or gave a malformed piece, or it had too little
            memory. That rank gets its own exception, and the group stays usable.
    """
    comm = communicator_of(group)
    tags = comm.new_tag(), comm.new_tag(), comm.new_tag()
    with comm.agree(_NAME) as call:
        call.terms["root"] = root = comm.check_root(root)
        own = iter(() if pieces is None else pieces)
        counts = None if sizes is None else checked_sizes(sizes)
        if comm.rank == root:
            receiver = _core.StreamReceiver(comm.core, root, tags, f"{_NAME}()")
            run = _Root(comm, receiver, own, Volumes(comm.size, counts)).run
        else:
            sender = _core.StreamSender(comm.core, root, tags, f"{_NAME}()")
            run = functools.partial(_send, comm, root, sender, own)
    return run(Progress(comm, _NAME, sum(counts.values()) if counts else None, progress))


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
                with comm.agree(_NAME):
                    pass
        except Error as first:
            cause = first
        finally:
            comm.abandon(f"left {_NAME}() with {type(error).__name__}")
        if cause is error:
            raise
        raise cause from None


def _conclude(comm: Communicator, root: int, failure: Exception | None) -> None:
    """Raises on all ranks, or on none."""
    with comm.agree(_NAME) as bad:
        bad.flag = isinstance(failure, BadPieces)
        if failure is not None and not bad.flag:
            raise failure
    if bad.flag:
        raise ValueError(comm.broadcast(_NAME, str(failure), root))


def _send(
    comm: Communicator, root: int, sender: _core.StreamSender, own: Iterator[Any], bar: Progress
) -> Iterator[tuple[Any, Tensor]]:
    failure = None
    with bar:
        with _ending_the_group_on_error(comm):
            while sender.wait_for_room():
                try:
                    if (piece := next(own, _NO_MORE)) is _NO_MORE:
                        break
                    label, data = checked_piece(piece)
                    sender.send(pickle.dumps(tuple(label)), staged(data))
                except Exception as error:
                    failure = error
                    break
            sender.finish(failure is not None)
        _conclude(comm, root, failure)
    yield from ()


class _Root:
    """Takes turns between its own pieces and those that have arrived."""

    def __init__(
        self,
        comm: Communicator,
        receiver: _core.StreamReceiver,
        own: Iterator[Any],
        volumes: Volumes,
    ) -> None:
        self._comm, self._receiver, self._volumes = comm, receiver, volumes
        self._own: Iterator[Any] | None = own
        self._held: tuple[Label, Tensor] | None = None
        # The labels of each unfinished rank's pieces that are yet to be taken. None ends them.
        self._waiting: dict[int, collections.deque[Label | None]] = {
            rank: collections.deque() for rank in range(comm.size) if rank != comm.rank
        }
        self._failure: Exception | None = None
        self._stopping = False

    def run(self, bar: Progress) -> Iterator[tuple[Any, Tensor]]:
        with bar:
            try:
                with _ending_the_group_on_error(self._comm):
                    yield from self._collect(bar)
            except GeneratorExit:
                # Only the root has a loop body that can break, so it takes the others along.
                # Nobody could catch an error here; the group's next call reports a lost rank.
                with contextlib.suppress(Error):
                    self._end()
                raise
            self._end()
        yield from self._volumes.stack_the_rest()

    def _collect(self, bar: Progress) -> Iterator[tuple[Any, Tensor]]:
        volumes, shown, idle_turns = self._volumes, 0, 0
        while (self._waiting or self._own is not None) and not self._stopping:
            # A turn in which a rank was held may have freed another, so look twice.
            self._read_labels(block=idle_turns > 1)
            idle_turns += 1
            for rank in list(self._waiting):
                while self._take_from(rank):
                    idle_turns = 0
                    while volumes.whole:
                        yield volumes.whole.pop()
            if self._own is not None and not self._stopping and self._take_own(self._own):
                idle_turns = 0
                while volumes.whole:
                    yield volumes.whole.pop()
            bar.advance(volumes.taken - shown)
            shown = volumes.taken
        if not self._stopping:
            with self._noting_failure():
                volumes.require_no_gaps()
                volumes.allocate_the_rest()

    def _read_labels(self, block: bool) -> None:
        while arrival := self._receiver.poll(block):
            (rank, label, failed), block = arrival, False
            self._stopping |= failed
            with self._noting_failure():
                self._waiting[rank].append(None if label is None else Label(*pickle.loads(label)))

    def _take_from(self, rank: int) -> bool:
        """Whether anything has changed."""
        if not (labels := self._waiting.get(rank)):
            return False
        if labels[0] is None:
            del self._waiting[rank]
            self._volumes.finish(rank)
        elif self._offer(rank, labels[0], functools.partial(self._receiver.take, rank)):
            labels.popleft()
        else:
            return False
        return True

    def _take_own(self, own: Iterator[Any]) -> bool:
        """Whether anything has changed."""
        if self._held is None:
            with self._noting_failure():
                if (piece := next(own, _NO_MORE)) is _NO_MORE:
                    self._own = None
                    self._volumes.finish(self._comm.rank)
                else:
                    self._held = checked_piece(piece)
        if self._held is None:
            return True
        label, data = self._held
        if self._offer(self._comm.rank, label, lambda room: room is None or room.copy_(data)):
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
        with _ending_the_group_on_error(self._comm):
            self._receiver.close()
        _conclude(self._comm, self._comm.rank, self._failure)
