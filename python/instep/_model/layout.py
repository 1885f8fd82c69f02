"""What a step asks of a model: that it is alike on all ranks, and that it does not communicate."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from instep._comm.communicator import Communicator
from instep._torch import fsdp

Outline = dict[str, str]
"""What each tensor is, in words, by its name."""


def refuse_communicating(name: str, modules: Mapping[str, nn.Module]) -> None:
    """Ranks run different numbers of batches, so a layer's own collectives would not pair up."""
    for module in modules.values():
        if isinstance(module, nn.SyncBatchNorm) and module.training:
            raise ValueError(
                f"{name}() cannot train SyncBatchNorm, which communicates in each forward pass. "
                "Use plain BatchNorm, which sees one batch at a time, or GroupNorm"
            )
        if fsdp.is_fsdp1(module):
            raise ValueError(
                f"{name}() cannot train a model in FullyShardedDataParallel. Shard it with "
                "torch.distributed.fsdp.fully_shard, which is FSDP2"
            )


def outline_of(tensors: Mapping[str, Tensor]) -> Outline:
    outline = {}
    for name, each in tensors.items():
        if nn.parameter.is_lazy(each):
            raise ValueError(f"the model's {name} is lazy; call the model once before training")
        kind = type_of(each.dtype, each.shape)
        if each.layout is torch.strided and not each.is_contiguous():
            kind += f" with strides {list(each.stride())}"
        is_frozen = not each.requires_grad and isinstance(each, nn.Parameter)
        outline[name] = f"frozen {kind}" if is_frozen else kind
    return outline


@functools.lru_cache(1024)
def type_of(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def difference(first: Outline, first_place: str, second: Outline, second_place: str) -> str:
    """Names a tensor in which two unequal outlines differ."""
    for name in (*first, *second):
        one, other = first.get(name, "missing"), second.get(name, "missing")
        if one != other:
            return f"{name!r} is {one} {first_place}, but {other} {second_place}"
    moved = next(one for one, other in zip(first, second, strict=True) if one != other)
    return f"{moved!r} comes earlier {first_place} than {second_place}"


def require_same_outline(comm: Communicator, name: str, outline: Outline) -> None:
    """The order counts too, since gradients are summed by position."""
    if odd := comm.differing(name, outline):
        everyone = comm.all_gather(name, outline)
        change = difference(everyone[0], "on rank 0", everyone[odd[0]], f"on rank {odd[0]}")
        comm.mismatch(f"the ranks' models differ in {name}(): {change}", odd)
