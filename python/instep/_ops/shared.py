"""Tensors that the other ranks of a host use in place."""

import math
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from instep import _core
from instep._support import checks


def shared_zeros(*size: int | Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """A CPU tensor of zeros that collectives need not copy. Local; it works before `init()` too.

    It and its views can be passed to any call of any group, with the same results as for ordinary
    memory. Making one is slow, so keep it from step to step. It cannot be resized.

    Args:
        size: The shape, as for `torch.zeros`.
        dtype: The type of the elements.

    Raises:
        TypeError, ValueError: `size` or `dtype` is bad.
        MemoryError: It does not fit in the memory that the host or the container has left.
    """
    extents = size[0] if len(size) == 1 and isinstance(size[0], (tuple, list)) else size
    shape = [checks.integer("size", extent, 0) for extent in extents]
    checks.instance("dtype", dtype, torch.dtype, "a torch.dtype")
    if 0 in shape:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    if (nbytes := math.prod(shape) * dtype.itemsize) > sys.maxsize:
        raise MemoryError(f"instep could not allocate {nbytes} bytes of shared memory")
    return torch.frombuffer(_core.SharedBytes(nbytes), dtype=dtype).view(shape).detach()
