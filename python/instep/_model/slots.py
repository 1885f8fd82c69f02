"""The room that a model's gradients and buffers take in a sum."""

import functools

import torch
from torch import Tensor

ALIGNMENT = 16  # Elements. A GPU's reductions round differently at another alignment.


class Slot:
    """What a sum is for. It gets the shape, strides and device of `like`."""

    __slots__ = ("device", "dtype", "room", "shape", "strides")

    def __init__(self, like: Tensor, dtype: torch.dtype | None = None) -> None:
        self.shape, self.device, self.dtype = like.shape, like.device, wide(dtype or like.dtype)
        if like.layout is not torch.strided:
            like = torch.empty(self.shape, device="meta")
        elif not like.is_contiguous():
            like = torch.empty_like(like, device="meta")  # The same order, without gaps.
        self.strides = like.stride()
        self.room = (-(-like.numel() // ALIGNMENT) or 1) * ALIGNMENT


@functools.cache
def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which floats are summed."""
    if dtype.is_complex:
        return dtype if dtype == torch.complex128 else torch.complex64
    return dtype if dtype == torch.float64 else torch.float32


def nothing(dtype: torch.dtype) -> complex:
    """Minus zero is what leaves every number as it is: plus zero would change minus zero."""
    return complex(-0.0, -0.0) if dtype.is_complex else -0.0
