"""Lets ranks that work on their own for long learn early that the work is in vain."""

import time

from instep import _core
from instep._comm.communicator import Communicator
from instep._support.errors import PeerLostError

_SECONDS_BETWEEN_LOOKS = 0.1


class Watch:
    """Making one is collective. Enter it inside the `agree` block that reports the failure."""

    def __init__(self, comm: Communicator, name: str) -> None:
        self._comm, self._label = comm, f"{name}()"
        self._failures = _core.Counter(comm.core, 0, self._label)
        self._others = [rank for rank in range(comm.size) if rank != comm.rank]
        self._failed = False
        self._silent_tag = comm.new_tag()
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, PeerLostError):
            self._failures.add(1)

    def another_failed(self) -> bool:
        """Whether another rank has raised or is lost. Leaving the block then says which."""
        if self._failed or not self._others or time.monotonic() < self._next_look:
            return self._failed
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        try:
            self._comm.core.probe(self._others, self._silent_tag, False, self._label)
            self._failed = self._failures.add(0) > 0
        except PeerLostError:
            self._failed = True
        return self._failed
