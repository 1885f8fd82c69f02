"""A sample as bytes: a JSON description, then its arrays. Reading one runs no code from it."""

import collections
import ctypes
import dataclasses
import enum
import hashlib
import inspect
import pathlib
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import cloudpickle
import torch

from instep._support import limits
from instep._torch import metadata

_LENGTH_BYTES = 8
_ALIGNMENT = 16
_PICKLE_PROTOCOL = 4
_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)
}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, collections.OrderedDict)}
_SPANS: dict[str, Any] = {kind.__name__: kind for kind in (range, slice)}
_BYTES: dict[str, Any] = {kind.__name__: kind for kind in (bytes, bytearray)}
_PATHS: dict[str, Any] = {
    kind.__name__: kind for kind in (pathlib.PosixPath, pathlib.PurePosixPath)
}
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


def digest(chunks: Iterable[Any]) -> str:
    hasher = hashlib.blake2b(digest_size=16)
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()


def _padding(length: int) -> bytes:
    return bytes(-length % _ALIGNMENT)


def _kind_of(cls: type) -> str | None:
    """The classes whose instances can be made without calling anything of theirs."""
    if issubclass(cls, enum.Enum):
        return "enum"
    if issubclass(cls, tuple):
        return "namedtuple" if hasattr(cls, "_fields") else None
    is_plain = cls.__new__ is object.__new__ and not hasattr(cls, "__del__")
    return "dataclass" if dataclasses.is_dataclass(cls) and is_plain else None


def _loaded_class(module: str, name: str) -> type | None:
    """Imports nothing."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _is_plain_tensor(value: Any) -> bool:
    if type(value) is not torch.Tensor or value.layout != torch.strided:
        return False
    return not (value.is_quantized or value.is_meta or value.is_nested)


class _Encoder:
    def __init__(
        self, name: str, allow_pickle: bool, visit: Callable[[Any], object] | None
    ) -> None:
        self._name, self._allow_pickle, self._visit = name, allow_pickle, visit
        self.chunks: list[Any] = []
        self.length = self._depth = 0

    def node(self, value: Any) -> Any:
        limits.check_part(value, self._depth, self._name)
        self._depth += 1
        node = self._node(value)
        self._depth -= 1
        return node

    def _node(self, value: Any) -> Any:
        cls, numpy = type(value), sys.modules.get("numpy")
        name = cls.__name__
        if self._visit:
            self._visit(value)
        if cls in _SCALARS:
            return value
        if _COLLECTIONS.get(name) is cls:
            items = sorted(value, key=repr) if cls in (set, frozenset) else value
            return [name, *map(self.node, items)]
        if _MAPPINGS.get(name) is cls:
            return [name, *([self.node(key), self.node(item)] for key, item in value.items())]
        if _is_plain_tensor(value):
            return ["tensor", str(value.dtype), list(value.shape), self._tensor(value)]
        if numpy and _is_plain_array(numpy, value):
            limits.SAMPLE.check(self.length + value.nbytes, self._name)
            array = numpy.asarray(value, order="C")
            dtype = self.node(numpy.lib.format.dtype_to_descr(array.dtype))
            place = self._chunk(array.reshape(-1).view("uint8") if array.nbytes else b"")
            kind = "number" if isinstance(value, numpy.generic) else "array"
            return [kind, dtype, list(array.shape), place]
        if _SPANS.get(name) is cls:
            return [name, *map(self.node, (value.start, value.stop, value.step))]
        if _BYTES.get(name) is cls:
            return [name, self._chunk(value)]
        if _PATHS.get(name) is cls:
            return [name, str(value)]
        if cls is complex:
            return [name, value.real, value.imag]
        if metadata.is_meta_tensor(value):
            parts = metadata.stripped(value), metadata.portable_state_of(value)
            return [name, *map(self.node, parts)]
        return self._instance(value)

    def _instance(self, value: Any) -> list[Any]:
        cls = type(value)
        kind = _kind_of(cls)
        module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
        if kind is not None and _loaded_class(module, cls.__qualname__) is cls:
            head = [kind, module, cls.__qualname__]
            if kind == "namedtuple":
                return [*head, self.node(tuple(value))]
            if kind == "dataclass":
                fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(cls)}
                return [*head, self.node({**getattr(value, "__dict__", {}), **fields})]
            if value.name in vars(cls)["_member_map_"]:
                return [*head, value.name]
        if not self._allow_pickle and isinstance(value, Mapping):
            return ["dict", *([self.node(key), self.node(item)] for key, item in value.items())]
        if not self._allow_pickle:
            raise TypeError(
                f"a sample holds a {cls.__qualname__}, which only pickle can store. Yield dense "
                "tensors, arrays and plain containers, or pass allow_pickle=True if you trust "
                "everyone who can write to the cache"
            )
        try:
            pickled = pickle.dumps(value, _PICKLE_PROTOCOL)
        except (pickle.PicklingError, AttributeError):
            # Second choice: its bytes for a class differ from one process to the next.
            pickled = cloudpickle.dumps(value)
        return ["pickle", self._chunk(pickled)]

    def _tensor(self, value: torch.Tensor) -> list[int]:
        limits.SAMPLE.check(self.length + value.nbytes, self._name)  # Before a view is filled in.
        value = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
        memory: Any = (ctypes.c_char * value.nbytes).from_address(value.data_ptr())
        memory.owner = value
        return self._chunk(memory if value.nbytes else b"")

    def _chunk(self, data: Any) -> list[int]:
        start, length = self.length, len(data)
        self.chunks += [data, _padding(length)]
        self.length += length + len(self.chunks[-1])
        return [start, length]


def _is_plain_array(numpy: Any, value: Any) -> bool:
    is_array = type(value) in (numpy.ndarray, numpy.memmap) or isinstance(value, numpy.generic)
    return is_array and not value.dtype.hasobject


def encode(
    sample: Any, name: str, allow_pickle: bool, visit: Callable[[Any], object] | None = None
) -> list[Any]:
    """Buffers that make up the record. They may be the sample's own memory.

    `visit` sees every value inside the sample.
    """
    encoder = _Encoder(name, allow_pickle, visit)
    with limits.SAMPLE.guard(name):
        text = limits.SAMPLE_TEXT.dumps(encoder.node(sample), name, separators=(",", ":"))
    head = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    head += _padding(len(head))
    limits.SAMPLE.check(len(head) + encoder.length, name)
    return [head, *encoder.chunks]


class _Decoder:
    def __init__(self, data: memoryview, allow_pickle: bool) -> None:
        self._data, self._allow_pickle = data, allow_pickle
        self._unread = len(data)

    def value(self, node: Any) -> Any:
        if type(node) is not list:
            return node
        kind, *parts = node
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind]([self.value(part) for part in parts])
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]((self.value(key), self.value(item)) for key, item in parts)
        if kind == "tensor":
            dtype, shape = _DTYPES[parts[0]], parts[1]
            if not torch.Size(shape).numel():
                return torch.empty(shape, dtype=dtype, device="cpu")
            return torch.frombuffer(self._chunk(parts[2]), dtype=dtype).view(shape)
        if kind in ("array", "number"):
            array = self._array(*parts)
            return array if kind == "array" else array[()]
        if kind in _SPANS:
            return _SPANS[kind](*map(self.value, parts))
        if kind in _BYTES:
            return _BYTES[kind](self._chunk(parts[0]))
        if kind in _PATHS:
            return _PATHS[kind](parts[0])
        if kind == "complex":
            return complex(*parts)
        if kind == "MetaTensor":
            metadata.meta_tensor_class()  # Importing it defines the enums in its metadata.
            return metadata.with_state(*map(self.value, parts))
        if kind != "pickle":
            return self._instance(kind, *parts)
        if not self._allow_pickle:
            raise ValueError("it holds a pickle, which is loaded only with allow_pickle=True")
        return pickle.loads(self._chunk(parts[0]))

    def _chunk(self, place: list[int]) -> memoryview:
        self._unread -= place[1]
        if min(*place, self._unread) < 0:  # Or a few bytes could be copied any number of times.
            raise ValueError("it describes more bytes than it has")
        return self._data[place[0] : place[0] + place[1]]

    def _array(self, description: Any, shape: list[int], place: list[int]) -> Any:
        import numpy

        dtype = numpy.lib.format.descr_to_dtype(self.value(description))
        if not dtype.itemsize or 0 in shape:
            return numpy.zeros(shape, dtype)
        return numpy.frombuffer(self._chunk(place), dtype).reshape(shape)  # Refuses objects.

    def _instance(self, kind: str, module: str, name: str, content: Any) -> Any:
        cls: Any = _loaded_class(module, name)
        if cls is None or _kind_of(cls) != kind:
            raise ValueError(f"it holds the {kind} {module}.{name}; import or define that first")
        if kind == "enum":
            return vars(cls)["_member_map_"][content]
        if kind == "namedtuple":
            return tuple.__new__(cls, self.value(content))
        instance = object.__new__(cls)
        for field, value in self.value(content).items():
            if inspect.ismemberdescriptor(getattr(cls, field, None)):
                object.__setattr__(instance, field, value)
            else:
                vars(instance)[field] = value
        return instance


def decode(record: bytearray, allow_pickle: bool) -> Any:
    """Its arrays use the memory of `record`."""
    end = _LENGTH_BYTES + int.from_bytes(record[:_LENGTH_BYTES], "little")
    limits.SAMPLE_TEXT.check(end - _LENGTH_BYTES, "it")
    description = limits.SAMPLE_TEXT.loads(record[_LENGTH_BYTES:end], "it")
    data = memoryview(record)[end + len(_padding(end)) :]
    return _Decoder(data, allow_pickle).value(description)
