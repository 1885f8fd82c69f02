"""One progress bar for the whole job, drawn by rank 0 and only on a terminal."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import TextIO

from tqdm import tqdm

from instep import _core
from instep._comm.communicator import Communicator
from instep._support.errors import Error

_SECONDS_BETWEEN_DRAWS = 0.2
# Fills the line's last column, which the bar leaves free. Whatever any process prints next then
# wraps to a line of its own, while the next drawing returns to the start of this one.
_FILL_THE_LINE = "\r\x1b[9999C "


class _Bar(tqdm):  # type: ignore[misc]
    """Its settings are its own, so that they do not reach the user's bars."""

    monitor_interval = 0  # That thread would outlive the bar, and delay the report of a deadlock.

    def status_printer(self, file: TextIO) -> Callable[[str], None]:
        def show(text: str) -> None:
            fill = _FILL_THE_LINE if text and not self.pos else ""
            # One write, since another rank's line could come between two.
            file.write(f"\r{text:<{self.ncols}}{fill}")
            file.flush()

        return show


_Bar.set_lock(threading.RLock())  # tqdm's default would fix multiprocessing's start method.


class Progress:
    """Making one is collective; the rest is local. `total` is rank 0's, for all ranks together.

    Leave the block after the collective that ends the work, so that the last count is whole.
    Work that ends in fractions advances by `parts` to a whole, which is a power of 2.
    """

    def __init__(
        self, comm: Communicator, name: str, total: int | None, enabled: bool = True, parts: int = 1
    ) -> None:
        with comm.agree(name) as shown:
            shown.flag = self._draws = (
                enabled and comm.rank == 0 and sys.stderr is not None and sys.stderr.isatty()
            )
        self._count = _core.Counter(comm.core, 0, f"{name}()") if shown.flag else None
        self._name, self._total, self._parts = name, total, parts
        self._stop = threading.Event()

    def __enter__(self) -> "Progress":
        if self._draws:
            columns = lines = 0  # Also what a new pseudo-terminal says.
            with contextlib.suppress(OSError, AttributeError):  # A wrapper may have no file.
                columns, lines = os.get_terminal_size(sys.stderr.fileno())
            self._bar = _Bar(
                desc=self._name,
                total=self._total,
                unit_scale=self._parts > 1,
                ncols=(columns or 80) - 1,
                nrows=lines or 24,
                leave=None,  # Not below a bar of the user's.
                delay=_SECONDS_BETWEEN_DRAWS,  # Short work shows nothing.
                mininterval=0,
                miniters=0,
                smoothing=0,
            )
            self._drawer = threading.Thread(target=self._draw, args=[self._count], daemon=True)
            self._drawer.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._draws:
            self._stop.set()
            self._drawer.join()
            self._bar.close()
        self._count = None

    def advance(self, count: int = 1) -> None:
        if self._count:
            self._count.add(count)

    def _draw(self, count: _core.Counter) -> None:
        """On a thread, since the others advance while rank 0 computes or waits."""
        last = False
        with contextlib.suppress(Error):
            while not last:
                last = self._stop.wait(_SECONDS_BETWEEN_DRAWS)
                done = count.add(0)
                self._bar.update((done / self._parts if self._parts > 1 else done) - self._bar.n)
