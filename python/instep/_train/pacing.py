"""Measures the ranks' speeds, so that a slow one is dealt less. That changes no bit."""

import time
from collections.abc import Collection, Sequence

import torch

from instep._job import surviving
from instep._loading.shares import counts_by_pace

_WEIGHT = 0.3  # Of the latest step in a rank's pace.
_HOPE = 0.98  # An idle rank's pace shrinks by this, so that it is tried again.
_LEAST_GAIN = 0.15


class Stopwatch:
    """Of a rank's own work, without its waits for the others."""

    def __init__(self, devices: Collection[torch.device]) -> None:
        self._gpu = next((each for each in devices if each.type == "cuda"), None)
        self._marks = [self._mark()]

    def stop(self) -> None:
        self._marks.append(self._mark())

    def seconds(self) -> float:
        """On a GPU it makes the CPU wait."""
        (start, first), (end, last) = self._marks[0], self._marks[-1]
        if first is None or last is None:
            return end - start
        last.synchronize()
        return max(end - start, float(first.elapsed_time(last)) / 1000)

    def _mark(self) -> tuple[float, torch.cuda.Event | None]:
        if self._gpu is None:
            return time.perf_counter(), None
        (event := torch.cuda.Event(enable_timing=True)).record(torch.cuda.current_stream(self._gpu))
        return time.perf_counter(), event


class Pacing:
    """All ranks note the same figures. The deal changes once that would have saved its `price`."""

    def __init__(self, price: float) -> None:
        self._price, self._view = price, surviving.view_number()
        self._measured: list[float] = []
        self._in_use: tuple[float, ...] = ()
        self._regret = 0.0

    def paces(self, size: int) -> tuple[float, ...]:
        """Each rank's seconds for a chain; none for even shares."""
        if self._view != (view := surviving.view_number()) or len(self._measured) not in (0, size):
            self._view, self._measured, self._in_use, self._regret = view, [], (), 0.0
        return self._in_use

    def note(self, seconds: Sequence[float], chains: Sequence[int]) -> None:
        latest = [
            time / count if count else None for time, count in zip(seconds, chains, strict=True)
        ]
        if not self._measured:  # The first step pays for warming up.
            self._measured = [min(filter(None, latest), default=1.0)] * len(latest)
            return
        self._measured = [
            pace * _HOPE if now is None else pace + _WEIGHT * (now - pace)
            for pace, now in zip(self._measured, latest, strict=True)
        ]
        present, best = (
            max(map(float.__mul__, self._measured, map(float, counts)))
            for counts in (chains, counts_by_pace(sum(chains), tuple(self._measured)))
        )
        self._regret = self._regret + present - best if best < (1 - _LEAST_GAIN) * present else 0.0
        if self._regret > self._price:
            self._in_use, self._regret = tuple(self._measured), 0.0
