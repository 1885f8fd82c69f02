"""The room that a model's gradients and buffers take in a sum."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from instep._torch.autograd import gradient_type

Term = list[Tensor | None]
"""A tensor for each slot; None adds nothing."""

ALIGNMENT = 16  # Elements. A GPU's reductions round differently at another alignment.


class Slot:
    """What a sum is for. It gets the shape, strides and device of `like`."""

    __slots__ = ("device", "dtype", "room", "shape", "strides")

    def __init__(self, like: Tensor, dtype: torch.dtype | None = None) -> None:
        self.shape, self.device, self.dtype = like.shape, like.device, _wide(dtype or like.dtype)
        if like.layout is not torch.strided:
            like = torch.empty(self.shape, device="meta")
        elif not like.is_contiguous():
            like = torch.empty_like(like, device="meta")  # The same order, without gaps.
        self.strides = like.stride()
        self.room = (-(-like.numel() // ALIGNMENT) or 1) * ALIGNMENT


@functools.cache
def _wide(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return dtype if dtype == torch.complex128 else torch.complex64
    if dtype.is_floating_point:
        return dtype if dtype == torch.float64 else torch.float32
    return torch.int64


def gradient_slots(parameters: Sequence[Tensor]) -> list[Slot]:
    return [Slot(each, gradient_type(each)) for each in parameters]
