"""Numbers a script's calls and loops, so that a newcomer finds the results that the job has had.

Only what a newcomer runs has a key: the top level, and the lines above an epoch's inner loop.
"""

import contextlib
from collections.abc import Iterator, MutableMapping
from typing import Any

from instep._job.job_folder import JobFolder


class Script:
    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._prefix: str | None = ""
        self._count = 0
        self.calls = 0
        """Grows with each call, whether or not it has a key."""
        self.states: list[MutableMapping[str, Any]] = []
        """Of all loops over epochs so far."""

    def next_key(self) -> str | None:
        self._count, self.calls = self._count + 1, self.calls + 1
        return None if self._prefix is None else f"{self._prefix}{self._count}"

    @contextlib.contextmanager
    def section(self, prefix: str | None) -> Iterator[None]:
        outer, self._prefix, self._count = (self._prefix, self._count), prefix, 0
        try:
            yield
        finally:
            self._prefix, self._count = outer

    def end_keys(self) -> None:
        """For the rest of the section."""
        self._prefix = None

    def begin_loop(self, loop: int) -> None:
        self._folder.set("loop", str(loop).encode())

    def loop_after(self, place: int) -> int | None:
        """The loop over epochs that the job has begun, if it comes after `place`."""
        loop = int(self._folder.get("loop") or 0)
        return loop if loop > place else None
