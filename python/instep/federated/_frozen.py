"""Frozen parameters, which stay where they are while the rest of the model travels."""

import ctypes
from collections.abc import Collection

import torch
from torch import Tensor, nn

from instep._comm.communicator import Communicator
from instep._support import files
from instep._torch.autograd import version_of
from instep.federated._state import State, overwrite

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PROBES = 256


def checksum_of(tensor: Tensor) -> int:
    plain = tensor.detach().cpu().contiguous()
    return files.checksum((ctypes.c_char * plain.nbytes).from_address(plain.data_ptr()))


def _bits(tensor: Tensor) -> Tensor:
    """Integers compare where NaN and 8-bit floats do not."""
    real = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return real.view(_INTEGERS[real.itemsize])


class _Original:
    """A copy of one tensor, which notices a change without reading all of it."""

    def __init__(self, tensor: Tensor) -> None:
        self.values = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        self.checksum = checksum_of(self.values)
        count = _bits(self.values).numel()
        self._places = torch.arange(0, count, count // _PROBES | 1, device="cpu")
        self._probes = _bits(self.values).take(self._places)
        self._mark = _mark_of(tensor)

    def differs_from(self, tensor: Tensor) -> bool:
        if self._mark == _mark_of(tensor):  # But a write through `.data` leaves no mark.
            probes = _bits(tensor).take(self._places.to(tensor.device))
            return not torch.equal(probes.cpu(), self._probes)
        return not torch.equal(_bits(tensor).cpu(), _bits(self.values))

    def accept(self, tensor: Tensor) -> None:
        """`tensor` is known to hold the original values."""
        self._mark = _mark_of(tensor)


def _mark_of(tensor: Tensor) -> tuple[int, int] | object:
    """A tensor that may train has a mark like no other."""
    return object() if tensor.requires_grad else (tensor.data_ptr(), version_of(tensor))


class Frozen:
    """Making one is local; `match_root` is the only collective."""

    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        self._state = State(model, names, summed=False)
        self.originals = {name: _Original(tensor) for name, tensor in self._state.named().items()}

    def checksums(self) -> dict[str, int]:
        return {name: each.checksum for name, each in self.originals.items()}

    def match_root(self, comm: Communicator, call: str) -> None:
        """Sends only the tensors in which a rank differs from rank 0."""
        roots, *others = comm.all_gather(call, self.checksums())
        for name, original in self.originals.items():
            if any(theirs[name] != roots[name] for theirs in others):
                comm.core.broadcast(_bits(original.values), 0, f"{call}()")
                with comm.agree(call):
                    self.restore([name])
                    self.originals[name] = _Original(self._state.named()[name])

    def changed(self) -> list[str]:
        try:
            named = self._state.named()
        except (TypeError, ValueError):  # The architecture has changed.
            return list(self.originals)
        names = []
        for name, original in self.originals.items():
            if original.differs_from(named[name]):
                names.append(name)
            else:
                original.accept(named[name])
        return names

    def restore(self, names: Collection[str]) -> None:
        named = self._state.named() if names else {}
        for name in names:
            overwrite(named[name].detach(), self.originals[name].values)
            self.originals[name].accept(named[name])

    def release(self, names: Collection[str]) -> None:
        self.originals = {name: each for name, each in self.originals.items() if name not in names}
        self._state = State(self._state.model, self.originals, summed=False)
