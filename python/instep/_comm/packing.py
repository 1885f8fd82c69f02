"""Splits a value into a small pickle and the arrays inside it, which travel as they are."""

import io
import pickle
import sys
from typing import Any, NamedTuple

import torch


class Packed(NamedTuple):
    header: bytes
    """The pickle, then that of the arrays' types and shapes, then the second one's length."""
    memory: list[Any]
    """The arrays' contiguous bytes."""
    arrays: list[Any]
    converted: bool
    """Whether a tensor had to leave its device or its graph."""


def _array_at(index: int) -> Any:
    raise pickle.UnpicklingError(f"array {index} of this pickle travels beside it")


def _bytes_of(array: Any) -> Any:
    return array if isinstance(array, torch.Tensor) else array.reshape(-1).view("uint8")


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.arrays: list[Any] = []
        self.converted = False

    def reducer_override(self, value: Any) -> Any:
        # Subclasses and sparse tensors pickle as plain tensors plus more, and so come back here.
        numpy = sys.modules.get("numpy")
        if type(value) is torch.Tensor:
            if (
                value.layout != torch.strided
                or value.is_quantized
                or value.is_meta
                or value.is_nested
            ):
                return NotImplemented
            self.converted |= value.requires_grad or not value.is_cpu
            array = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
        elif numpy and type(value) in (numpy.ndarray, numpy.memmap):
            if value.dtype.hasobject or value.dtype.itemsize == 0:
                return NotImplemented
            array = numpy.asarray(value, order="C")
        else:
            return NotImplemented
        self.arrays.append(array)
        return _array_at, (len(self.arrays) - 1,)


class _Unpickler(pickle.Unpickler):
    arrays: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _array_at.__name__):
            return self.arrays.__getitem__
        return super().find_class(module, name)


_LENGTH_BYTES = 8


def pack(value: Any) -> Packed:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    arrays = pickler.arrays
    layout = pickle.dumps([(a.dtype, tuple(a.shape)) for a in arrays]) if arrays else b""
    file.write(layout + len(layout).to_bytes(_LENGTH_BYTES, "little"))
    return Packed(
        file.getvalue(), [_bytes_of(array) for array in arrays], arrays, pickler.converted
    )


def allocate(header: bytes) -> tuple[list[Any], list[Any]]:
    """Empty arrays like those of the packed value, and their bytes."""
    length = int.from_bytes(header[-_LENGTH_BYTES:], "little")
    layout = pickle.loads(header[-_LENGTH_BYTES - length :]) if length else []
    arrays = [
        torch.empty(shape, dtype=dtype, device="cpu")
        if isinstance(dtype, torch.dtype)
        else sys.modules["numpy"].empty(shape, dtype)
        for dtype, shape in layout
    ]
    return arrays, [_bytes_of(array) for array in arrays]


def unpack(header: bytes, arrays: list[Any]) -> Any:
    if not arrays:
        return pickle.loads(header)
    unpickler = _Unpickler(io.BytesIO(header))
    unpickler.arrays = arrays
    return unpickler.load()
