"""The pieces that make up volumes: their checks, and memory for them."""

import contextlib
import math
import mmap
import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from instep._loading import sampling
from instep._support import checks
from instep._torch import metadata

_MAPPED_FROM_BYTES = 1 << 20
_HIGHEST_INDEX = 1 << 62


class Label(NamedTuple):
    key: Hashable
    position: int
    dtype: torch.dtype
    shape: tuple[int, ...]


def checked_piece(piece: Any) -> tuple[Label, Tensor]:
    if not isinstance(piece, (tuple, list)) or len(piece) != 3:
        found = f"has {len(piece)} items" if isinstance(piece, (tuple, list)) else "is not a tuple"
        raise TypeError(f"a piece must be (key, index, tensor or array), but one {found}")
    key, index, data = sampling.plain_key(piece[0]), piece[1], piece[2]
    if type(index) is not int:
        index = checks.integer(f"an index of {key!r}", index)
    if not 0 <= index < _HIGHEST_INDEX:
        raise ValueError(f"{key!r} has a piece with index {index}; indices count up from 0")
    data = dense_tensor(f"piece {index} of {key!r}", data)
    return Label(key, index, data.dtype, tuple(data.shape)), data


def dense_tensor(name: str, data: Any) -> Tensor:
    """Without gradients or metadata."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(data, (numpy.ndarray, numpy.generic)):
        # torch takes no foreign byte order, which NIfTI files have, and no negative strides.
        return torch.from_numpy(numpy.array(data, data.dtype.newbyteorder("="), order="C"))
    if not isinstance(data, Tensor) or data.layout != torch.strided or data.is_quantized:
        raise TypeError(
            f"{name} must be a dense tensor or an array, "
            f"not {data.type() if isinstance(data, Tensor) else type(data).__name__}"
        )
    return metadata.stripped(data).detach()


def room_for(dtype: torch.dtype, *shape: int) -> Tensor:
    """Zeros. A large room is mapped, since the heap fragments and would grow with the volumes."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MAPPED_FROM_BYTES:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Spares most page faults, where the kernel can.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
