"""A model's buffers, which a forward pass may change."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from instep._comm.communicator import Communicator
from instep._torch.objects import buffer_table


def buffers_of(model: nn.Module) -> list[dict[str, Tensor | None]]:
    """By module, and with those that are None: a forward pass may assign a buffer anew."""
    return [dict(buffer_table(module)) for module in model.modules()]


@torch.no_grad()
def load_buffers(model: nn.Module, values: Sequence[dict[str, Tensor | None]]) -> None:
    """In place where the shapes allow it, since others may hold the same tensors."""
    for module, buffers in zip(model.modules(), values, strict=True):
        for name, value in buffers.items():
            own = buffer_table(module).get(name)
            if value is None:
                buffer_table(module)[name] = None
            elif own is None:
                buffer_table(module)[name] = value.to(next(model.parameters(), value).device)
            elif (own.shape, own.dtype, own.layout) != (value.shape, value.dtype, torch.strided):
                buffer_table(module)[name] = value.to(own.device, copy=True)
            elif not torch.equal(own, value := value.to(own.device)):
                own.copy_(value)


def copy_buffers_from(comm: Communicator, name: str, model: nn.Module, root: int) -> None:
    """Collective. Gives every rank the root's."""
    if comm.size > 1:
        buffers = comm.broadcast(name, buffers_of(model), root)
        with comm.agree(name):
            if comm.rank != root:
                load_buffers(model, buffers)


class SavedBuffers:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tensors = buffers_of(model)
        self._values = [
            {name: None if own is None else own.detach().clone() for name, own in buffers.items()}
            for buffers in self._tensors
        ]

    def restore(self) -> None:
        for module, tensors in zip(self._model.modules(), self._tensors, strict=True):
            buffer_table(module).update(tensors)
        load_buffers(self._model, self._values)
