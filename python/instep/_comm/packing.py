"""Splits a value into a small pickle and the arrays inside it, which travel as they are."""

import io
import pickle
import sys
from typing import Any, NamedTuple

import torch

from instep._torch import objects


class _Sent(NamedTuple):
    value: Any
    header: bytes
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
        # Parameters and sparse tensors pickle as plain tensors plus more, and so come back here.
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
        elif isinstance(value, torch.Tensor) and objects.pickles_its_storage(type(value)):
            return objects.reduce_to_plain(value)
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


class _SmallPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        is_plain = type(value) is torch.Tensor and objects.is_plain_and_dense(value)
        if not is_plain or value.numel() > _MOST_INLINE:
            raise OverflowError
        return _tensor_of, (value.tolist(), value.dtype, tuple(value.shape))


def _tensor_of(values: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").view(shape)


def pickled_within(room: int, value: Any) -> bytes:
    """With its tensors inside; empty if it does not fit."""
    file = io.BytesIO()
    try:
        _SmallPickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except OverflowError:
        return b""
    return file.getvalue() if file.tell() <= room else b""


_MOST_INLINE = 400
_LENGTH_BYTES = 8


class Codec:
    """The callbacks of one move of values by the core. What arrives is then in `values`.

    A header is the value's pickle, then that of its arrays' types and shapes, then the second
    one's length. With `keeps_own`, a rank that sends gets its own value, without a copy.
    """

    def __init__(self, keeps_own: bool) -> None:
        self._keeps_own = keeps_own
        self._sent: _Sent | None = None
        self._arrays: list[list[Any]] = []
        self.values: list[Any] = []

    def pack(self, value: Any) -> tuple[bytes, list[Any]]:
        """The header, and the arrays' contiguous bytes."""
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(value)
        arrays = pickler.arrays
        layout = pickle.dumps([(a.dtype, tuple(a.shape)) for a in arrays]) if arrays else b""
        file.write(layout + len(layout).to_bytes(_LENGTH_BYTES, "little"))
        header = file.getvalue()
        if self._keeps_own:
            self._sent = _Sent(value, header, arrays, pickler.converted)
        return header, [_bytes_of(array) for array in arrays]

    def allocate(self, headers: list[bytes]) -> list[list[Any]]:
        """The bytes of empty arrays like those that were packed."""
        self._arrays = [_empty_arrays(header) for header in headers]
        return [[_bytes_of(array) for array in arrays] for arrays in self._arrays]

    def unpack(self, headers: list[bytes]) -> None:
        if sent := self._sent:
            self.values = [_unpickled(sent.header, sent.arrays) if sent.converted else sent.value]
        elif self._arrays:
            self.values = list(map(_unpickled, headers, self._arrays))
        else:
            self.values = list(map(pickle.loads, headers))


def _empty_arrays(header: bytes) -> list[Any]:
    length = int.from_bytes(header[-_LENGTH_BYTES:], "little")
    layout = pickle.loads(header[-_LENGTH_BYTES - length :]) if length else []
    return [
        torch.empty(shape, dtype=dtype, device="cpu")
        if isinstance(dtype, torch.dtype)
        else sys.modules["numpy"].empty(shape, dtype)
        for dtype, shape in layout
    ]


def _unpickled(header: bytes, arrays: list[Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(header))
    unpickler.arrays = arrays
    return unpickler.load()
