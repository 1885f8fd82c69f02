"""The first values of a tensor that is not meant to change."""

import torch
from torch import Tensor

from instep._torch import objects
from instep._torch.autograd import version_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PROBES = 256


def bits_of(tensor: Tensor) -> Tensor:
    """Integers compare where NaN and 8-bit floats do not."""
    real = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return real.view(_INTEGERS[real.itemsize])


def is_identical(one: Tensor, other: Tensor) -> bool:
    """On a GPU it makes the CPU wait."""
    return objects.is_like(one, other) and torch.equal(bits_of(one), bits_of(other))


def digest_of(tensor: Tensor) -> Tensor:
    """The sum of its bits. In their own type it wraps around, and needs no wider copy."""
    return (bits := bits_of(tensor)).sum(dtype=bits.dtype)


class Original:
    """A copy of one tensor, which notices a change without reading all of it."""

    def __init__(self, tensor: Tensor) -> None:
        self.values = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        self.checksum = objects.checksum(self.values)
        count = bits_of(self.values).numel()
        self._places = torch.arange(0, count, count // _PROBES | 1, device="cpu")
        self._probes = bits_of(self.values).take(self._places)
        self._mark = _mark_of(tensor)

    def differs_from(self, tensor: Tensor) -> bool:
        if self._mark == _mark_of(tensor):  # But a write through `.data` leaves no mark.
            probes = bits_of(tensor).take(self._places.to(tensor.device))
            return not torch.equal(probes.cpu(), self._probes)
        return not torch.equal(bits_of(tensor).cpu(), bits_of(self.values))

    def accept(self, tensor: Tensor) -> None:
        """`tensor` is known to hold the original values."""
        self._mark = _mark_of(tensor)


def _mark_of(tensor: Tensor) -> tuple[int, int] | object:
    """A tensor that may train has a mark like no other."""
    return object() if tensor.requires_grad else (tensor.data_ptr(), version_of(tensor))
