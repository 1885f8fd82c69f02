"""What a step asks of a model: that it is alike on all ranks, and that it does not communicate."""

import functools
import itertools

import torch
from torch import nn

from instep._comm.communicator import Communicator
from instep._torch import objects

Outline = dict[str, str]
"""What each tensor is, in words, by its name."""


def refuse_communicating(name: str, model: nn.Module) -> None:
    """Ranks run different numbers of batches, so a layer's own collectives would not pair up."""
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm) and module.training:
            raise ValueError(
                f"{name}() cannot train SyncBatchNorm, which communicates in each forward pass. "
                "Use plain BatchNorm, which sees one batch at a time, or GroupNorm"
            )
        if objects.is_fsdp(module):
            raise ValueError(
                f"{name}() cannot train a model that FSDP has sharded: each rank needs the whole "
                "model, plain or in DDP"
            )


def outline_of(model: nn.Module, *, in_full: bool) -> Outline:
    """Of the parameters; `in_full`, also of their layout in memory, and of the buffers."""
    outline = {}
    buffers = model.named_buffers() if in_full else ()
    for name, each in itertools.chain(model.named_parameters(), buffers):
        if nn.parameter.is_lazy(each):
            raise ValueError(f"the model's {name} is lazy; call the model once before training")
        kind = type_of(each.dtype, each.shape)
        if in_full and each.layout is torch.strided and not each.is_contiguous():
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


def devices_of(model: nn.Module) -> set[torch.device]:
    return {each.device for each in (*model.parameters(), *model.buffers())}
