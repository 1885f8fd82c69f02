"""The private parts of tensors, modules and loader workers."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._tensor import _rebuild_from_type_v2
from torch._utils import _get_obj_state
from torch.utils.data import get_worker_info

from instep._support import files


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table, which unlike named_buffers() has those that are None."""
    return module._buffers


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in getattr(module, "_non_persistent_buffers_set", ())


def is_compiled(value: Any) -> bool:
    """Whether torch.compile has made it, or has changed it in place."""
    if "torch._dynamo" not in sys.modules or not callable(value):
        return False
    attributes = getattr(value, "__dict__", {})
    return isinstance(value, torch._dynamo.OptimizedModule) or any(
        attributes.get(name) for name in ("_torchdynamo_orig_callable", "_compiled_call_impl")
    )


def unwrap_workers_dataset() -> None:
    """Makes get_worker_info().dataset, which is read-only, the dataset that its wrapper holds."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)


def pickles_its_storage(kind: type[Tensor]) -> bool:
    """Unlike a Parameter, or a subclass that wraps other tensors."""
    return (
        kind.__reduce_ex__ is Tensor.__reduce_ex__
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def add_each(sums: list[Tensor], terms: list[Tensor]) -> None:
    """In a few kernels on a GPU, as are the next ones."""
    if sums:
        torch._foreach_add_(sums, terms)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def scale_each(tensors: list[Tensor], factor: float) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def flattened(tensors: Sequence[Tensor]) -> Tensor:
    """A copy of all their elements."""
    flat: Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat


def unflattened(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    return list(torch._utils._unflatten_dense_tensors(flat, like))


def is_like(one: Any, other: Tensor) -> bool:
    return isinstance(one, Tensor) and _kind_of(one) == _kind_of(other)


def _kind_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.layout, tensor.device


def is_unwrapped(tensor: Tensor) -> bool:
    """Whether it holds its values itself, unlike a DTensor."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def as_plain(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor)


def is_plain_and_dense(tensor: Tensor) -> bool:
    """Whether indexing it gives numbers, and asks no other rank."""
    return (
        is_unwrapped(tensor)
        and not nn.parameter.is_lazy(tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and tensor.dtype not in (torch.uint16, torch.uint32, torch.uint64)
    )


def checksum(tensor: Tensor, total: int = 0) -> int:
    """Of its bytes in row-major order, going on from `total`."""
    plain = tensor.detach().cpu().contiguous()
    memory = (ctypes.c_char * plain.nbytes).from_address(plain.data_ptr())
    return files.checksum(memory, total) if plain.nbytes else total


def overwrite(tensor: Tensor, values: Tensor) -> None:
    for dimension, (extent, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if stride == 0 and extent > 1:  # copy_ refuses an expanded tensor.
            tensor, values = tensor.narrow(dimension, 0, 1), values.narrow(dimension, 0, 1)
    tensor.copy_(values)


def _same(tensor: Tensor) -> Tensor:
    return tensor


def reduce_to_plain(tensor: Tensor) -> tuple[Any, ...]:
    """For pickle: a subclass as a plain tensor, its type and its attributes."""
    return _rebuild_from_type_v2, (_same, type(tensor), (as_plain(tensor),), _get_obj_state(tensor))
