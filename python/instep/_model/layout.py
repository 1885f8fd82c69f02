"""What a step asks of a model: that it is alike on all ranks, and that it does not communicate."""

import functools
import itertools

import torch
from torch import nn

from instep._comm.communicator import Communicator
from instep._comm.mismatch import require_alike
from instep._torch import objects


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


def outline_of(model: nn.Module, *, in_full: bool) -> dict[str, str]:
    """Of the parameters; `in_full`, also of their layout in memory, and of the buffers."""
    outline = {}
    buffers = model.named_buffers() if in_full else ()
    for name, each in itertools.chain(model.named_parameters(), buffers):
        if nn.parameter.is_lazy(each):
            raise ValueError(f"the model's {name} is lazy; call the model once before training")
        kind = _kind(each.dtype, each.shape)
        if in_full and each.layout is torch.strided and not each.is_contiguous():
            kind += f" with strides {list(each.stride())}"
        is_frozen = not each.requires_grad and isinstance(each, nn.Parameter)
        outline[name] = f"frozen {kind}" if is_frozen else kind
    return outline


@functools.lru_cache(1024)
def _kind(dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def require_same_outline(comm: Communicator, name: str, outline: dict[str, str]) -> None:
    """The order counts too, since gradients are summed by position."""
    if comm.differing(name, outline):
        lines = comm.all_gather(name, [f"{key} is {kind}" for key, kind in outline.items()])
        for row in itertools.zip_longest(*lines, fillvalue="there is no further parameter"):
            require_alike(comm, name, dict(enumerate(row)))


def devices_of(model: nn.Module) -> set[torch.device]:
    return {each.device for each in (*model.parameters(), *model.buffers())}
