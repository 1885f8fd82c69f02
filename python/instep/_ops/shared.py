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

    Notes:
        - A collective is in place if each sender's data is a contiguous part of such a buffer, and
          has a block of 32 KiB or more (256 KiB where ranks outnumber cores). Messages, data that
          crosses hosts, and a call whose output overlaps what peers read are always copied.
        - All its pages are taken at once, and return when the last view is gone; a dead rank's,
          when its peers leave their groups. They count in the resident size of each rank that
          touches them, but once in PSS and in a cgroup.
        - A forked child's writes stay its own, but it sees its parent's later writes to the other
          pages. Pages that the parent frees meanwhile return after the child has ended.
        - Once a call has raised, no peer writes to the buffer any more. A mismatch leaves its
          values untouched; any other failure may leave some reduced.
        - The buffers that DDP and instep's own sums get come from a pool, which holds at most twice
          what has been in use at once, and falls back to ordinary memory. `federated.rounds` uses
          it for up to 4 million values.
    """
    extents = size[0] if len(size) == 1 and isinstance(size[0], (tuple, list)) else size
    shape = [checks.integer("size", extent, 0) for extent in extents]
    checks.instance("dtype", dtype, torch.dtype, "a torch.dtype")
    if 0 in shape:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    if (nbytes := math.prod(shape) * dtype.itemsize) > sys.maxsize:
        raise MemoryError(f"instep could not allocate {nbytes} bytes of shared memory")
    return torch.frombuffer(_core.SharedBytes(nbytes), dtype=dtype).view(shape).detach()
