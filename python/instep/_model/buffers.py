"""A model's buffers, which a forward pass may change."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from instep._comm.communicator import Communicator
from instep._torch.objects import buffer_table


def _buffers_of(modules: Sequence[nn.Module]) -> list[dict[str, Tensor | None]]:
    """By module, and with those that are None: a forward pass may assign a buffer anew."""
    return [dict(buffer_table(module)) for module in modules]


@torch.no_grad()
def _load(modules: Sequence[nn.Module], values: Sequence[dict[str, Tensor | None]]) -> None:
    """In place where the shapes allow it, since others may hold the same tensors."""
    for module, buffers in zip(modules, values, strict=True):
        for name, value in buffers.items():
            own = buffer_table(module).get(name)
            if value is None:
                buffer_table(module)[name] = None
            elif own is None:
                buffer_table(module)[name] = value.to(device_near(module, modules))
            elif (own.shape, own.dtype, own.layout) != (value.shape, value.dtype, torch.strided):
                buffer_table(module)[name] = value.to(own.device, copy=True)
            elif not torch.equal(own, value := value.to(own.device)):
                own.copy_(value)


def copy_buffers_from(
    comm: Communicator, name: str, modules: Sequence[nn.Module], root: int
) -> None:
    """Collective. Gives every rank the root's."""
    if comm.size > 1:
        buffers = comm.broadcast(name, _buffers_of(modules), root)
        with comm.agree(name):
            if comm.rank != root:
                _load(modules, buffers)


def device_near(module: nn.Module, others: Iterable[nn.Module]) -> torch.device:
    """Where a tensor that is new to it most likely belongs."""
    modules = itertools.chain([module], others)
    tensors = (x for each in modules for own in (each.parameters, each.buffers) for x in own())
    return next((each.device for each in tensors), torch.device("cpu"))
