"""The private parts of tensors, modules and loader workers."""

import ctypes
import sys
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


def is_fsdp(module: nn.Module) -> bool:
    """Of either generation."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel))


def end_fsdp_forward(module: Any) -> None:
    """After an exception in mid-pass, ranks may differ in what they hold unsharded.

    FSDP2's own reset_iter_state() is missing in older torch, and drops accumulated gradients.
    """
    if not hasattr(module, "_get_fsdp_state"):
        return
    state = module._get_fsdp_state()
    idle = type(state._training_state).IDLE
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    state._training_state, state._state_ctx.iter_forward_root = idle, None
    for group in filter(None, groups):
        group._training_state = idle
        group._post_forward_indices.clear()  # They steer the next backward pass's prefetching.
        getattr(group.comm_ctx, "post_forward_order", []).clear()
    module.reshard()


def add_each(sums: list[Tensor], terms: list[Tensor]) -> None:
    """In a few kernels on a GPU, as are the next two."""
    if sums:
        torch._foreach_add_(sums, terms)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def scaled_differences(these: list[Tensor], those: list[Tensor], factor: float) -> list[Tensor]:
    if not these:
        return []
    torch._foreach_mul_(differences := torch._foreach_sub(these, those), factor)
    return list(differences)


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
