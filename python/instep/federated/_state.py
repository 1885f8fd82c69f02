"""A model's parameters and buffers, as the C++ arithmetic sees them."""

import bisect
import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from instep import _core
from instep._comm.communicator import Communicator
from instep._comm.pool import Pool
from instep._model.layout import Outline, difference, require_same_outline, type_of
from instep._support import checks
from instep._torch.objects import overwrite

_TYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128, torch.bool),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
}
# The root maps every rank's shared sum whole, and each would count as its resident memory.
_LONGEST_SHARED = 4 << 20


class Slot(NamedTuple):
    name: str
    kind: str
    dtype: torch.dtype
    shape: tuple[int, ...]


Layout = Sequence[Slot]


def outline_of(layout: Layout) -> Outline:
    return {name: f"a {kind} of {type_of(dtype, shape)}" for name, kind, dtype, shape in layout}


def _contents(model: nn.Module) -> tuple[list[Slot], list[Tensor]]:
    layout: list[Slot] = []
    tensors: list[Tensor] = []
    for kind, named in (("parameter", model.named_parameters()), ("buffer", model.named_buffers())):
        for name, tensor in named:
            if reason := _obstacle(tensor):
                raise TypeError(f"the {kind} {name!r} cannot be averaged: it {reason}")
            layout.append(Slot(name, kind, tensor.dtype, tuple(tensor.shape)))
            tensors.append(tensor)
    return layout, tensors


def _obstacle(tensor: Tensor) -> str | None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "has no values yet"
    is_whole = tensor.layout == torch.strided and not hasattr(tensor, "device_mesh")
    return None if is_whole else "is sparse or sharded"


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous()


def _staged(tensors: list[Tensor]) -> list[Tensor]:
    return [each if _is_plain(each) else each.detach().cpu().contiguous() for each in tensors]


class State:
    """As a vector it is float64, with the parameters first. A tied tensor is in it once.

    With `names` it is only that part of the model. Unless it is `summed`, any dtype will do.
    """

    def __init__(
        self, model: nn.Module, names: Collection[str] | None = None, *, summed: bool = True
    ) -> None:
        self.model = checks.instance("model", model, nn.Module, "a torch.nn.Module")
        self._whole, tensors = _contents(model)
        if not any(tensor.numel() for tensor in tensors):
            raise ValueError("model has neither parameters nor buffers")
        self._places = [
            index for index, slot in enumerate(self._whole) if names is None or slot.name in names
        ]
        self.layout = [self._whole[index] for index in self._places]
        self.names = [slot.name for slot in self.layout]
        for name, kind, dtype, _ in self.layout:
            if summed and dtype not in _TYPES:
                raise TypeError(f"the {kind} {name!r} cannot be averaged: it is of {dtype}")
        self._lengths = [math.prod(s.shape) * (1 + s.dtype.is_complex) for s in self.layout]
        self.parameter_count = sum(slot.kind == "parameter" for slot in self.layout)
        self.parameter_length = sum(self._lengths[: self.parameter_count])
        self.length = sum(self._lengths)

    def tensors(self) -> list[Tensor]:
        """Looked up each time, since a module may replace a buffer instead of writing to it."""
        if not self._places:
            return []
        layout, tensors = _contents(self.model)
        if layout != self._whole:
            change = difference(outline_of(self._whole), "at the start", outline_of(layout), "now")
            raise ValueError(f"the model's architecture has changed: {change}")
        return [tensors[index] for index in self._places]

    def named(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.tensors(), strict=True))

    def mask(self, without: Collection[str]) -> Tensor:
        """For each number of the vector, whether its tensor is none of those."""
        kept = torch.tensor([name not in without for name in self.names], device="cpu")
        lengths = torch.tensor(self._lengths, device="cpu")
        return kept.repeat_interleave(lengths)

    def name_at(self, place: int) -> str:
        """Of the tensor that has this number of the vector."""
        return self.names[bisect.bisect(list(itertools.accumulate(self._lengths)), place)]

    def coarse_parts(self, vector: Tensor) -> dict[str, Tensor]:
        """Views of the vector, in their tensors' shapes, for the floats of 16 bits."""
        return (
            {
                slot.name: part.view(slot.shape)
                for slot, part in zip(self.layout, vector.split(self._lengths), strict=True)
                if slot.dtype in (torch.float16, torch.bfloat16)
            }
            if self.layout
            else {}
        )

    def readable(self) -> list[Tensor]:
        """The tensors, contiguous and on the CPU."""
        return _staged(self.tensors())

    @contextlib.contextmanager
    def writable(self) -> Iterator[list[Tensor]]:
        """Like readable(), and what the block writes to them reaches the model."""
        tensors = self.tensors()
        staged = _staged(tensors)
        yield staged
        for tensor, copy in zip(tensors, staged, strict=True):
            if copy is not tensor:
                overwrite(tensor.detach(), copy)
        torch.autograd.graph.increment_version(tensors)  # Autograd cannot see what C++ wrote.

    @contextlib.contextmanager
    def writable_together(self, comm: Communicator, name: str) -> Iterator[list[Tensor]]:
        """writable() around collective calls: a rank that has no room for the copies tells all."""
        with contextlib.ExitStack() as stack:
            with comm.agree(name):
                staged = stack.enter_context(self.writable())
            yield staged
            with comm.agree(name):
                stack.close()

    def empty(self) -> Tensor:
        return torch.empty(self.length, dtype=torch.float64, device="cpu")

    def pooled(self, copies: int = 1) -> Tensor:
        """An empty vector that collectives use in place, unless it is very long."""
        if self.length > _LONGEST_SHARED:
            return torch.empty(copies * self.length, dtype=torch.float64, device="cpu")
        return Pool().empty(copies * self.length, torch.float64, torch.device("cpu"))

    def read(self, into: Tensor | None = None) -> Tensor:
        vector = self.empty() if into is None else into
        _core.read_flat(self.readable(), vector)
        return vector

    def write(self, vector: Tensor) -> None:
        if self.layout:
            with self.writable() as tensors:
                _core.write_flat(vector, tensors)

    def assign(self, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self.tensors(), values, strict=True):
            overwrite(tensor.detach(), value)

    def require_same(self, comm: Communicator, name: str) -> None:
        """Collective."""
        require_same_outline(comm, name, outline_of(self.layout))

    def copy_from_root(self, comm: Communicator, name: str) -> None:
        """Collective."""
        with self.writable_together(comm, name) as tensors:
            for tensor in tensors:
                comm.core.broadcast(tensor, 0, f"{name}()")


def independent_state(model: nn.Module, *, summed: bool = True) -> State:
    """For a model that each rank trains at its own pace."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("model is wrapped in DDP, which ties the ranks together; pass model.module")
    return State(model, summed=summed)
