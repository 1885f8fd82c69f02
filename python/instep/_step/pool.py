"""Memory for a step's sums that the next step uses again."""

import mmap
import weakref
from collections import defaultdict

import torch
from torch import Tensor


class Pool:
    """malloc would return it to the system, and faulting it in again takes longer than the sum."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[mmap.mmap]] = defaultdict(list)

    def empty(self, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """It comes back when its last view is gone. Devices have such a pool of their own."""
        if device.type != "cpu":
            return torch.empty(count, dtype=dtype, device=device)
        size = 1 << (count * dtype.itemsize - 1).bit_length()  # Untouched pages cost nothing.
        free = self._free[size]
        view = memoryview(block := free.pop() if free else mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        weakref.finalize(view, free.append, block)
        return torch.frombuffer(view, dtype=dtype, count=count)

    def __reduce__(self) -> tuple[type["Pool"], tuple[()]]:
        return Pool, ()
