"""Keeps freed activations from piling up in the C library's heap."""

import ctypes
import mmap
from pathlib import Path

_SLACK_BYTES = 4 << 20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it, or needs it.


class HeapTrimmer:
    """Call it after each batch of a loop that keeps something of every batch.

    What is kept lands between the blocks that were freed, and glibc finds the gaps just too small
    for aligned blocks of the same size. Resident memory would grow by a batch's activations each
    time. Trimming makes the next batch fault its pages in again, so it waits for such growth.
    """

    def __init__(self) -> None:
        self._limit: int | None = None

    def __call__(self) -> None:
        if _malloc_trim is None:
            return
        resident = int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
        if self._limit is None:
            self._limit = resident + _SLACK_BYTES
        elif resident > self._limit:
            _malloc_trim(ctypes.c_size_t(0))
            self._limit = None
