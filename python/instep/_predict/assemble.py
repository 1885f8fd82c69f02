"""Puts volumes together on one rank from the pieces that all ranks compute."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from instep._comm.progress import Progress
from instep._job.lookup import Group, communicator_of
from instep._predict.pieces import Label, checked_piece
from instep._predict.stream import Collector, Sender, Stream, loop_body
from instep._predict.volumes import Volumes, checked_sizes
from instep._support.errors import Error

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
            hashable value that pickles. A repeated piece that agrees with the first, within
            rounding, is kept once.
        sizes: Each key's count of pieces, as a dict, or a list for the keys 0, 1, 2 and so on.
            With it a volume is yielded as soon as it is whole; without, at the end in key order.
        root: The rank of `group` that gets the volumes.
        progress: Whether to show a bar on a terminal.
        group: A torch process group; by default all ranks.

    Returns:
        An iterator of `(key, volume)` on the root, with the key's pieces stacked by index in CPU
        memory. On the other ranks it yields nothing.

    Raises:
        ValueError: On every rank, if a piece is missing, differs from its repeat, or does not fit
            `sizes` or the other pieces of its key.
        RemoteError: Another rank's `pieces` raised or gave a malformed piece, or it had too little
            memory. That rank gets its own exception, and the group stays usable.

    Notes:
        - Only the root's `sizes` is used. Without it the root holds all pieces, and notices only
          gaps below a key's highest index. A 0-dimensional tensor as a key counts as its number.
        - Of a repeated piece, integers must be equal. Floats may differ by about 1e-3 of the
          piece's norm (1e-6 in float64, and 4 steps of a 16-bit type), with elements counted as at
          least 1e-3 on average. So a difference in a few elements can pass. To compare later
          repeats, the root keeps about 200 bytes a piece.
        - A rank computes on until 32 MiB or 512 pieces of its own are waiting. With `sizes`, it
          waits before it starts a third unfinished volume, as long as waiting can help. Shuffled
          slices keep many volumes unfinished, and the root must hold those.
        - The root takes pieces between its own, so a slow one there delays a volume that is whole.
        - Volumes are plain tensors. One of 1 MiB or more lies in mapped memory, which `resize_`
          cannot grow.
    """
    comm = communicator_of(group)
    stream = Stream(comm, _NAME)
    with comm.agree(_NAME) as call:
        call.terms["root"] = stream.root = comm.check_root(root)
        own = iter(() if pieces is None else pieces)
        counts = None if sizes is None else checked_sizes(sizes)
        if comm.rank == stream.root:
            end: _Root | Sender = _Root(stream, own, Volumes(comm.size, counts))
        else:
            end = Sender(stream, map(checked_piece, own))
    return end.run(Progress(comm, _NAME, sum(counts.values()) if counts else None, progress))


class _Root(Collector):
    """Takes turns between its own pieces and those that have arrived."""

    def __init__(self, stream: Stream, own: Iterator[Any], volumes: Volumes) -> None:
        super().__init__(stream)
        self._volumes = volumes
        self._own: Iterator[Any] | None = own
        self._held: tuple[Label, Tensor] | None = None

    def run(self, bar: Progress) -> Iterator[tuple[Any, Tensor]]:
        yield from super().run(bar)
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
                    yield from self._whole()
            if self._own is not None and not self._stopping and self._take_own(self._own):
                idle_turns = 0
                yield from self._whole()
            bar.advance(volumes.taken - shown)
            shown = volumes.taken
        if not self._stopping:
            with self._noting_failure():
                volumes.require_no_gaps()
                volumes.allocate_the_rest()

    def _whole(self) -> Iterator[tuple[Any, Tensor]]:
        while self._volumes.whole:
            with loop_body(self._comm, _NAME):
                yield self._volumes.whole.pop()

    def _take_from(self, rank: int) -> bool:
        """Whether anything has changed."""
        if not (labels := self._waiting.get(rank)):
            return False
        if labels[0] is None:
            del self._waiting[rank]
            self._volumes.finish(rank)
        elif self._offer(rank, Label(*labels[0]), functools.partial(self._receiver.take, rank)):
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
        if self._offer(self._comm.rank, label, lambda room: room.copy_(data)):
            self._held = None
        return self._held is None

    def _offer(self, rank: int, label: Label, fill: Callable[[Tensor], object]) -> bool:
        with self._noting_failure(but=Error):
            return not self._stopping and self._volumes.offer(rank, label, fill)
        return False
