"""Frozen parameters, which stay where they are while the rest of the model travels."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from instep._comm.communicator import Communicator
from instep._torch.objects import checksum, overwrite
from instep.federated._state import State


def frozen_on_all(comm: Communicator, call: str, model: nn.Module) -> set[str]:
    """Collective."""
    own = {name for name, each in model.named_parameters() if not each.requires_grad}
    return set.intersection(*comm.all_gather(call, own))


def unlike_on_some(comm: Communicator, call: str, state: State) -> set[str]:
    """Collective. The tensors in which a rank differs from rank 0."""
    if not state.names:
        return set()
    with comm.agree(call):
        own = {name: checksum(tensor) for name, tensor in state.named().items()}
    roots, *others = comm.all_gather(call, own)
    return {name for name in own if any(theirs[name] != roots[name] for theirs in others)}


def match_root(comm: Communicator, call: str, state: State) -> None:
    """Collective. Sends only the tensors in which a rank differs from rank 0."""
    if comm.size > 1 and (names := unlike_on_some(comm, call, state)):
        with State(state.model, names, summed=False).writable_together(comm, call) as tensors:
            for tensor in tensors:
                comm.core.broadcast(bytes_of(tensor), 0, f"{call}()")


def bytes_of(tensor: Tensor) -> Tensor:
    """A view, if the tensor is contiguous and on the CPU."""
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)


def _have_same_bits(one: Tensor, other: Tensor) -> bool:
    one, other = bytes_of(one), bytes_of(other)
    if len(one) % 8 == 0 == one.storage_offset() % 8:  # Words compare several times as fast.
        one, other = one.view(torch.int64), other.view(torch.int64)
    return torch.equal(one, other)


class Frozen:
    """A copy of their values. A write through `.data` leaves no mark, so all are compared."""

    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        self._state = State(model, names, summed=False)
        self.originals = {
            name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in self._state.named().items()
        }
        self._checksums = {name: checksum(each) for name, each in self.originals.items()}

    def checksums(self) -> dict[str, int]:
        return {name: self._checksums[name] for name in self.originals}

    def changed(self) -> list[str]:
        try:
            named = self._state.named()
        except (TypeError, ValueError):  # The architecture has changed.
            return list(self.originals)
        return [
            name for name, old in self.originals.items() if not _have_same_bits(named[name], old)
        ]

    def restore(self, names: Collection[str]) -> None:
        named = self._state.named() if names else {}
        for name in names:
            overwrite(named[name].detach(), self.originals[name])

    def release(self, names: Collection[str]) -> None:
        self.originals = {name: each for name, each in self.originals.items() if name not in names}
        self._state = State(self._state.model, self.originals, summed=False)
