"""How assemble()'s pieces travel to the root, and how far a sender may run ahead of it."""

import collections
import math
import mmap
import pickle
import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from instep import _core
from instep._comm.communicator import Communicator
from instep._data import sampling

NAME = "assemble"
_LABEL = f"{NAME}()"
_MOST_PIECES = 512  # Sent by one rank, and not yet taken by the root.
_MOST_BYTES = 32 << 20
_MAPPED_FROM_BYTES = 1 << 20
_HIGHEST_INDEX = 1 << 62
# A sender's last message is DONE or FAILED; the root's is END, and STOP may come before it.
DONE, FAILED, STOP, END = "done", "failed", "stop", "end"


class Label(NamedTuple):
    key: Hashable
    position: int
    dtype: torch.dtype
    shape: tuple[int, ...]


def checked(piece: Any) -> tuple[Label, Tensor]:
    if not isinstance(piece, (tuple, list)) or len(piece) != 3:
        found = f"has {len(piece)} items" if isinstance(piece, (tuple, list)) else "is not a tuple"
        raise TypeError(f"a piece must be (key, index, tensor or array), but one {found}")
    key, index, data = sampling.plain_key(piece[0]), piece[1], piece[2]
    if type(index) is not int:
        index = sampling.integer(index, f"an index of {key!r}")
    if not 0 <= index < _HIGHEST_INDEX:
        raise ValueError(f"{key!r} has a piece with index {index}; indices count up from 0")
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(data, (numpy.ndarray, numpy.generic)):
        # torch takes no foreign byte order, which NIfTI files have, and no negative strides.
        data = torch.from_numpy(numpy.array(data, data.dtype.newbyteorder("="), order="C"))
    if not isinstance(data, Tensor) or data.layout != torch.strided or data.is_quantized:
        raise TypeError(
            f"piece {index} of {key!r} must be a dense tensor or an array, "
            f"not {data.type() if isinstance(data, Tensor) else type(data).__name__}"
        )
    return Label(key, index, data.dtype, tuple(data.shape)), data.detach()


def room_for(label: Label, *count: int) -> Tensor:
    """A large room is mapped, since the heap fragments and would grow with the volumes."""
    shape = (*count, *label.shape)
    size = math.prod(shape) * label.dtype.itemsize
    if size < _MAPPED_FROM_BYTES:
        return torch.empty(shape, dtype=label.dtype, device="cpu")
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=label.dtype).view(shape)


def parcel_of(piece: Any) -> tuple[bytes, bytearray]:
    """The data is a copy, since the iterable may reuse its buffer."""
    label, data = checked(piece)
    copy = bytearray(data.nbytes)
    if copy:
        torch.frombuffer(copy, dtype=label.dtype).view(label.shape).copy_(data)
    return pickle.dumps(tuple(label)), copy


class Channel:
    """Labels and data have a tag each, so the root can read labels ahead of the data it takes."""

    def __init__(self, comm: Communicator, root: int) -> None:
        self.comm, self.root = comm, root
        self.labels, self.data, self.replies = comm.new_tag(), comm.new_tag(), comm.new_tag()
        self.others = [rank for rank in range(comm.size) if rank != comm.rank]

    def poll(self, tag: int, block: bool) -> tuple[int, Any] | None:
        """Listens to all ranks, also to those that never send, so that a lost one is noticed."""
        core = self.comm.core
        found = core.probe(self.others, tag, block, _LABEL) if self.others else None
        if found is None:
            return None
        message = bytearray(found[1])
        core.receive(message, found[0], tag, _LABEL)
        return found[0], message


class Sender:
    """Sends pieces in the background, so this rank computes on while the root is busy."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._under_way: collections.deque[tuple[int, list[_core.Pending]]] = collections.deque()
        self._bytes = 0
        self._ended = False
        self.stopped = False

    def send(self, head: bytes, copy: bytearray) -> None:
        channel, core = self._channel, self._channel.comm.core
        parts = [core.send(head, channel.root, channel.labels, _LABEL)]
        self._under_way.append((len(copy), parts))
        parts.append(core.send(copy, channel.root, channel.data, _LABEL))
        self._bytes += len(copy)
        while not self.stopped and self._listen(block=self._is_full()):
            pass

    def finish(self, outcome: str) -> None:
        channel = self._channel
        last = channel.comm.core.send(pickle.dumps(outcome), channel.root, channel.labels, _LABEL)
        self._under_way.append((0, [last]))
        while not self._ended:
            self._listen(block=True)

    def _is_full(self) -> bool:
        """The root replies once it has taken a quarter of either limit, so this always ends."""
        count = len(self._under_way)
        return count >= _MOST_PIECES or (count > 1 and self._bytes >= _MOST_BYTES)

    def _listen(self, block: bool) -> bool:
        found = self._channel.poll(self._channel.replies, block)
        if found is None:
            return False
        reply = pickle.loads(found[1])
        self.stopped |= reply == STOP
        self._ended |= reply == END
        for _ in range(reply if isinstance(reply, int) else 0):
            self._bytes -= self._under_way.popleft()[0]
        return True


class Inbox:
    """The root's end of one sender: the labels of the pieces that it has yet to take."""

    def __init__(self, channel: Channel, rank: int) -> None:
        self._channel, self.rank = channel, rank
        self.waiting: collections.deque[Label] = collections.deque()
        self.outcome: str | None = None
        self._taken = self._taken_bytes = 0
        self._replies: list[_core.Pending] = []

    def announce(self, message: bytearray) -> None:
        content = pickle.loads(message)
        if isinstance(content, str):
            self.outcome = content
        else:
            self.waiting.append(Label(*content))

    def take(self, into: Tensor | None) -> None:
        """Receives the first waiting piece; None discards it."""
        into = room_for(self.waiting[0]) if into is None else into
        self._channel.comm.core.receive(into, self.rank, self._channel.data, _LABEL)
        self.waiting.popleft()
        self._taken += 1
        self._taken_bytes += into.nbytes
        if self._taken >= _MOST_PIECES // 4 or self._taken_bytes >= _MOST_BYTES // 4:
            self.reply(self._taken)
            self._taken = self._taken_bytes = 0

    def reply(self, reply: int | str) -> None:
        channel = self._channel
        self._replies = [each for each in self._replies if not each.done()]
        message = pickle.dumps(reply)
        self._replies.append(channel.comm.core.send(message, self.rank, channel.replies, _LABEL))
