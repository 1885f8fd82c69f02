"""Frozen parameters, which stay where they are while the rest of the model travels."""

from collections.abc import Collection

from torch import nn

from instep._comm.communicator import Communicator
from instep._model.original import Original, bits_of
from instep._torch.objects import overwrite
from instep.federated._state import State


class Frozen:
    """Making one is local; `match_root` is the only collective."""

    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        self._state = State(model, names, summed=False)
        self.originals = {name: Original(tensor) for name, tensor in self._state.named().items()}

    def checksums(self) -> dict[str, int]:
        return {name: each.checksum for name, each in self.originals.items()}

    def match_root(self, comm: Communicator, call: str) -> None:
        """Sends only the tensors in which a rank differs from rank 0."""
        roots, *others = comm.all_gather(call, self.checksums())
        for name, original in self.originals.items():
            if any(theirs[name] != roots[name] for theirs in others):
                comm.core.broadcast(bits_of(original.values), 0, f"{call}()")
                with comm.agree(call):
                    self.restore([name])
                    self.originals[name] = Original(self._state.named()[name])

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
