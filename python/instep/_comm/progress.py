"""One progress bar for the whole job, drawn by rank 0 and only on a terminal."""

import sys
import threading
import time

from instep import _core
from instep._comm.communicator import Communicator
from instep._support.errors import Error

_SECONDS_BETWEEN_DRAWS = 0.2
_WIDTH = 30


class Progress:
    """Making one is collective; the rest is local. `total` is rank 0's, for all ranks together.

    Leave the block after the collective that ends the work, so that the last count is whole.
    """

    def __init__(
        self, comm: Communicator, name: str, total: int | None, enabled: bool = True
    ) -> None:
        draws = enabled and comm.rank == 0 and sys.stderr is not None and sys.stderr.isatty()
        with comm.agree(name) as shown:
            shown.flag = draws
        self._count = _core.Counter(comm.core, 0, f"{name}()") if shown.flag else None
        self._name, self._total = name, total
        self._stop = threading.Event()
        self._drawer = threading.Thread(target=self._draw, daemon=True) if draws else None

    def __enter__(self) -> "Progress":
        if self._drawer:
            self._drawer.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawer:
            self._stop.set()
            self._drawer.join()

    def advance(self, count: int = 1) -> None:
        if self._count:
            self._count.add(count)

    def _draw(self) -> None:
        start, drawn, last = time.monotonic(), False, False
        while self._count and not last:
            last = self._stop.wait(_SECONDS_BETWEEN_DRAWS)
            if last and not drawn:  # Short work shows nothing.
                return
            try:
                line = self._line(self._count.add(0), time.monotonic() - start)
            except Error:
                return
            print(f"\r{line}\x1b[K", end="\n" if last else "", file=sys.stderr, flush=True)
            drawn = True

    def _line(self, done: int, seconds: float) -> str:
        if not self._total:
            return f"{self._name} {done}, {seconds:.0f} s"
        bar = ("#" * (_WIDTH * done // self._total))[:_WIDTH]
        return f"{self._name} [{bar:<{_WIDTH}}] {done}/{self._total}, {seconds:.0f} s"
