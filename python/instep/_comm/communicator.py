"""A group's ranks as the workflows see them: shared failure, agreed arguments, moving values."""

import operator
from collections.abc import Sequence
from types import TracebackType
from typing import Any, NoReturn

from instep import _core
from instep._comm import packing as _packing
from instep._support import runtime
from instep._support.errors import (
    DeadlockError,
    MismatchError,
    PeerLostError,
    RemoteError,
    TimeoutError,
)

_FIRST_TAG = 1 << 32  # torch's tags have 32 bits.
_FATAL = (MismatchError, PeerLostError, DeadlockError, TimeoutError)


class Agreement:
    """Local work whose outcome all ranks share. Leaving the block is one collective call.

    If the block raises on some ranks, they get their own exception and the others a RemoteError.
    Otherwise the ranks' `terms`, which the block may add to, must have the same repr.
    """

    __slots__ = ("_comm", "_name", "flag", "terms")

    def __init__(self, comm: "Communicator", name: str, terms: dict[str, Any]) -> None:
        self._comm = comm
        self._name = name
        self.terms = terms
        self.flag = False
        """After the block: whether any rank set it."""

    def __enter__(self) -> "Agreement":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        core, name = self._comm.core, self._name
        if error is not None and not isinstance(error, Exception):
            self._comm.abandon(f"was interrupted by {type(error).__name__} in {name}()")
            return
        terms = ", ".join([f"{key}={value!r}" for key, value in self.terms.items()])
        try:
            failed, differ, self.flag = core.vote(f"{name}()", error is not None, terms, self.flag)
        except _FATAL:
            if isinstance(error, _FATAL):  # The same cause, already on its way up.
                return
            raise
        if failed:
            text = b"" if error is None else runtime.describe(error).encode()
            texts = core.move_bytes("all_gather", 0, f"{name}()", [text])
            if error is None:
                raise remote_error(name, failed, texts[failed[0]].decode())
        elif differ:
            core.barrier(f"{name}({terms})")  # The core finds that the labels differ, and says how.


def remote_error(name: str, ranks: list[int], traceback: str) -> RemoteError:
    others = f" (and so did {', '.join(f'rank {rank}' for rank in ranks[1:])})" if ranks[1:] else ""
    return RemoteError(f"rank {ranks[0]} failed in {name}(){others}:\n{traceback}", ranks=ranks)


class Communicator:
    """`name` is always the public call's, such as "predict"; ranks must agree on it."""

    def __init__(self, core: _core.Group) -> None:
        self.core = core
        self.rank = core.rank
        self.size = core.size
        self._tags = 0
        self._sending: list[_core.Pending] = []

    def agree(self, name: str, **terms: Any) -> Agreement:
        return Agreement(self, name, terms)

    def check_rank(self, rank: Any, name: str = "root") -> int:
        if isinstance(rank, bool) or not hasattr(rank, "__index__"):
            raise TypeError(f"{name} must be an integer, not {type(rank).__name__}")
        if not 0 <= rank < self.size:
            raise ValueError(f"{name} is {rank}, but the group's ranks are 0 to {self.size - 1}")
        return operator.index(rank)

    def mismatch(self, message: str, ranks: Sequence[int]) -> NoReturn:
        """Ends the group with a MismatchError, for a disagreement that the caller has found."""
        if self.size > 1:
            self.core.fail_with_mismatch(message, list(ranks))
        raise MismatchError(message, ranks=ranks)

    def abandon(self, how: str) -> None:
        """Ends the group; the others get a PeerLostError that says "rank N" and then `how`."""
        if self.size > 1:
            self.core.abort(how)

    def broadcast(self, name: str, value: Any, root: int = 0) -> Any:
        return self.move(name, "broadcast", root, [value] if self.rank == root else [])[0]

    def gather(self, name: str, value: Any, root: int = 0) -> list[Any] | None:
        return self.move(name, "gather", root, [value]) or None

    def all_gather(self, name: str, value: Any) -> list[Any]:
        return self.move(name, "all_gather", 0, [value])

    def all_to_all(self, name: str, values: Sequence[Any]) -> list[Any]:
        return self.move(name, "all_to_all", 0, values)

    def move(self, name: str, operation: str, root: Any, values: Sequence[Any]) -> list[Any]:
        """Sends this rank's `values`, and returns those that `operation` brings it."""
        label = f"{name}()"
        with self.agree(name) as packing:
            packing.terms["root"] = root = self.check_rank(root)
            packed = [_packing.pack(value) for value in values]
            packing.flag = any(each.memory for each in packed)
        headers = self.core.move_bytes(operation, root, label, [each.header for each in packed])
        rooms: list[tuple[list[Any], list[Any]]] = [([], [])] * len(headers)
        if packing.flag:
            with self.agree(name):
                rooms = [_packing.allocate(header) for header in headers]
            sends, receives = [each.memory for each in packed], [room[1] for room in rooms]
            self.core.move_segments(operation, root, label, sends, receives)
        with self.agree(name):
            if operation == "broadcast" and packed:  # The root keeps its own, without a copy.
                header, _, arrays, converted = packed[0]
                return [_packing.unpack(header, arrays) if converted else values[0]]
            return [_packing.unpack(header, rooms[i][0]) for i, header in enumerate(headers)]

    def new_tag(self) -> int:
        """A tag for messages that no other has. All ranks draw theirs in the same order."""
        self._tags += 1
        return _FIRST_TAG + self._tags

    def send(self, name: str, value: Any, to: int, tag: int) -> list[_core.Pending]:
        """Starts to send `value`. Its arrays must stay unchanged until all the parts are done.

        One thread at a time may send to a given rank and tag.
        """
        packed = _packing.pack(value)
        parts = [
            self.core.send(part, to, tag, f"{name}()") for part in (packed.header, *packed.memory)
        ]
        # Dropping a part would wait for it, so those that are under way are held.
        self._sending = [part for part in (*self._sending, *parts) if not part.done()]
        return parts

    def receive(
        self, name: str, sources: Sequence[int], tag: int, *, block: bool = True
    ) -> tuple[int, Any] | None:
        """The next value from any of `sources`, and its sender; None only if not `block`.

        If there is none and one of `sources` is gone, PeerLostError names it. Messages between
        the living still flow after that.
        """
        label = f"{name}()"
        found = self.core.probe(list(sources), tag, block, label)
        if found is None:
            return None
        source, header = found[0], bytearray(found[1])
        self.core.receive(header, source, tag, label)
        arrays, memory = _packing.allocate(bytes(header))
        for part in memory:
            self.core.receive(part, source, tag, label)
        return source, _packing.unpack(bytes(header), arrays)
