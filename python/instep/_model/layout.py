"""What a step asks of a model: that it is alike on all ranks, and that it does not communicate."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import PackedSequence

from instep._comm.communicator import Communicator
from instep._ops.row_plan import require_alike
from instep._torch import objects
from instep._torch.pytree import tree_map_only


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


def _forward_locally(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids:
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        # A PackedSequence moves itself, and keeps its batch_sizes on the CPU.
        args, kwargs = tree_map_only(
            (Tensor, PackedSequence),
            lambda each: each.to(device),
            (args, kwargs),
            is_leaf=lambda each: isinstance(each, PackedSequence),
        )
    return wrapper.module(*args, **kwargs)


@contextlib.contextmanager
def without_ddp(model: nn.Module) -> Iterator[None]:
    """Even under no_sync, a DDP wrapper's forward pass may communicate; so it is bypassed."""
    wrappers = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
    earlier = [vars(wrapper).get("forward") for wrapper in wrappers]
    for wrapper in wrappers:
        vars(wrapper)["forward"] = functools.partial(_forward_locally, wrapper)
    try:
        yield
    finally:
        for wrapper, forward in zip(wrappers, earlier, strict=True):
            del vars(wrapper)["forward"]
            if forward is not None:
                vars(wrapper)["forward"] = forward
