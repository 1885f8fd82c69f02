"""Plain values as Flower's records: JSON, and the tensors' raw bytes. Reading runs no code."""

import math
from typing import Any, NamedTuple

import numpy
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from torch import Tensor

from instep._support import files, limits
from instep.federated._frozen import bytes_of

_VERSION = 1
_TEXT = limits.Limit("a site's message without its tensors", 64 * limits.MIB)
_DTYPES = {  # Without the quantised ones, which are more than their bytes.
    str(each): each
    for each in vars(torch).values()
    if isinstance(each, torch.dtype) and not str(each).startswith("torch.q")
}


class Packed(NamedTuple):
    text: bytes
    data: Array


def pack(value: Any, name: str) -> Packed:
    """A copy, which any number of messages may share."""
    writer = _Writer(name)
    text, data = _TEXT.dumps(writer.plain(value, 0), name), b"".join(writer.chunks)
    return Packed(text, Array("uint8", (len(data),), "instep", data))


def content_of(**parts: Packed) -> RecordDict:
    texts = ConfigRecord({"version": _VERSION, **{key: each.text for key, each in parts.items()}})
    arrays = ArrayRecord({key: each.data for key, each in parts.items()})
    return RecordDict({"instep": texts, "instep-tensors": arrays})


def unpack(content: RecordDict, key: str) -> Any:
    """Whatever is wrong with `content` is a ValueError. No tensor is larger than what came."""
    try:
        texts = content.config_records["instep"]
        files.require_version("the message", _typed(texts["version"], int), _VERSION)
        reader = _Reader(content.array_records["instep-tensors"][key].data)
        value = reader.value(_TEXT.loads(_typed(texts[key], bytes), "the message"), 0)
    except (KeyError, TypeError, RuntimeError, OverflowError) as error:
        raise ValueError(f"it is not laid out as instep's messages are: {error!r}") from None
    if reader.rest:
        raise ValueError(f"it has {len(reader.rest)} bytes more than its tensors take")
    return value


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"{type(value).__name__} in place of {kind.__name__}")
    return value


class _Writer:
    def __init__(self, name: str) -> None:
        self._name = name
        self.chunks: list[memoryview] = []

    def plain(self, part: Any, depth: int) -> Any:
        limits.check_part(part, depth, self._name)
        if isinstance(part, numpy.generic):
            part = part.item()
        if part is None or isinstance(part, (bool, int, float, str)):
            return part
        if isinstance(part, (list, tuple)):
            kind = "list" if isinstance(part, list) else "tuple"
            return [kind, *(self.plain(each, depth + 1) for each in part)]
        if isinstance(part, dict):
            return ["dict", *(self.plain(x, depth + 1) for pair in part.items() for x in pair)]
        if isinstance(part, numpy.ndarray):
            return ["array", self.plain(torch.from_numpy(part.copy()), depth)]
        if isinstance(part, Tensor) and part.layout is torch.strided:
            self.chunks.append(bytes_of(part.resolve_conj()).numpy().data)
            return ["tensor", str(part.dtype), *part.shape]
        raise TypeError(
            f"{self._name} holds a {type(part).__name__}, but only dense tensors, arrays, numbers "
            "and strings, in lists, tuples and dicts, can travel between sites"
        )


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.rest = memoryview(data)

    def value(self, plain: Any, depth: int) -> Any:
        limits.check_part(plain, depth, "the message")
        match plain:
            case None | bool() | int() | float() | str():
                return plain
            case ["list" | "tuple" | "dict" as kind, *items]:
                values = [self.value(each, depth + 1) for each in items]
                if kind == "dict":
                    return dict(zip(values[::2], values[1::2], strict=True))
                return values if kind == "list" else tuple(values)
            case ["tensor", str(dtype), *shape]:
                return self._tensor(_DTYPES[dtype], shape)
            case ["array", ["tensor", str(dtype), *shape]]:
                return self._tensor(_DTYPES[dtype], shape).numpy()
        raise TypeError("an unknown kind of value")

    def _tensor(self, dtype: torch.dtype, shape: list[Any]) -> Tensor:
        if len(shape) > limits.DEPTH or any(_typed(extent, int) < 0 for extent in shape):
            raise TypeError("an impossible shape")
        if (size := math.prod(shape) * dtype.itemsize) > len(self.rest):
            raise ValueError("it has fewer bytes than its tensors take")
        raw = torch.empty(size, dtype=torch.uint8, device="cpu")
        raw.numpy()[:], self.rest = numpy.frombuffer(self.rest[:size], "uint8"), self.rest[size:]
        if not size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return (raw != 0 if dtype is torch.bool else raw.view(dtype)).reshape(shape)
