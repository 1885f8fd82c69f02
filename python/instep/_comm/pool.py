"""Memory for sums, which the other ranks of a host use in place."""

import torch
from torch import Tensor

from instep import _core


class Pool:
    """Shared buffers for sums, which the next step uses again."""

    def __init__(self, core: _core.SharedPool | None = None) -> None:
        self._core = core or _core.SharedPool()

    def empty(self, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """It comes back when its last view is gone. Devices have such a pool of their own."""
        if device.type != "cpu" or not count:
            return torch.empty(count, dtype=dtype, device=device)
        return torch.frombuffer(self._core.take(count * dtype.itemsize), dtype=dtype)
