"""One rank's model, on which the clients take turns."""

import contextlib
import fnmatch
import io
import pickle
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from instep import _core
from instep._comm.communicator import Communicator
from instep._model.snapshot import Snapshot
from instep._support import checks, limits, rng
from instep.federated._frozen import Frozen
from instep.federated._state import State, independent_state


def _matching(model: nn.Module, patterns: str | Iterable[str]) -> set[str]:
    """A tied tensor matches by any of its names."""
    if not isinstance(patterns, Iterable):
        raise TypeError(f"local must be a list of patterns, not {type(patterns).__name__}")
    named = {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }
    matched: set[Tensor] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        checks.instance("a pattern in local", pattern, str, "a string")
        if not (names := fnmatch.filter(named, pattern)):
            raise ValueError(
                f"the pattern {pattern!r} in local matches no parameter or buffer; their names "
                f"are like {', '.join(map(repr, list(named)[-3:]))}"
            )
        matched.update(named[name] for name in names)
    return {name for name, tensor in named.items() if tensor in matched}


class Replica:
    """Each tensor is `shared`, `local` to the clients, or `frozen`.

    What a client keeps, which is its `state` and its local tensors, is stored as bytes. So it holds
    no reference to the model, and is the same on whichever rank the client trains next.
    """

    shared: State
    frozen: Frozen
    current: Tensor
    """The global model's shared tensors, as a vector."""

    def __init__(self, model: nn.Module, local: str | Iterable[str], checkpointed: bool) -> None:
        self.whole = independent_state(model, summed=False)
        self.model = model
        self.local = State(model, _matching(model, local))
        self.touched: list[str] = []
        """The frozen parameters that the last visitor changed."""
        self._checkpointed = checkpointed
        self._modes = [(module, module.training) for module in model.modules()]

    def start(self, comm: Communicator, call: str, frozen: Collection[str] | None) -> None:
        """Collective. Gives every rank rank 0's values. `frozen` is a checkpoint's list, if any."""
        if frozen is None:
            own = {name for name, each in self.model.named_parameters() if not each.requires_grad}
            frozen = set.intersection(*comm.all_gather(call, own)) - set(self.local.names)
        with comm.agree(call):
            self.frozen = Frozen(self.model, frozen)
            self._find_shared()
        self.frozen.match_root(comm, call)
        self.shared.copy_from_root(comm, call)
        self.local.copy_from_root(comm, call)
        with comm.agree(call):
            self.shared.read(self.current)
            self._first_local = self.local.read()

    def _find_shared(self) -> None:
        apart = {*self.local.names, *self.frozen.originals}
        self.shared = State(self.model, set(self.whole.names) - apart)
        self.current = self.shared.pooled()

    def thaw(self, names: Collection[str]) -> None:
        """Shares these frozen parameters from now on. The model must be the global one."""
        self.frozen.release(names)
        self._find_shared()
        self.shared.read(self.current)

    def show_global(self) -> None:
        self.shared.write(self.current)
        self.local.write(self._first_local)

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Around visits. Then the model is the global one, and the generators are put back."""
        self.model.zero_grad()
        self.frozen.restore(self.frozen.changed())
        self._snapshot = Snapshot(self.model)
        try:
            with rng.kept():
                yield
        finally:
            del self._snapshot
            self.show_global()

    @contextlib.contextmanager
    def visit(self, stored: bytes, seed: int, *, training: bool) -> Iterator[dict[str, Any]]:
        """Makes the model that of the client who `stored` this, and yields its state."""
        rng.seed_all(seed)
        self.show_global()
        state = {}
        if stored:
            kept = self._load(stored, "cpu")
            state = kept["state"]
            self.local.assign([kept["local"][name] for name in self.local.names])
        for module, mode in self._modes:
            if module.training != (training and mode):
                module.training = training and mode
        try:
            yield state
        finally:
            self.touched = self.frozen.changed()
            self._snapshot.restore()
            self.frozen.restore(self.touched)

    def has_diverged(self, shared: list[Tensor]) -> bool:
        if _core.find_diverged(shared, self.current) is not None:
            return True
        local = self.local.readable()
        return bool(local) and _core.find_diverged(local, self._first_local) is not None

    def store(self, state: dict[str, Any]) -> bytes:
        """During a visit."""
        local = {name: each.detach().cpu().clone() for name, each in self.local.named().items()}
        if self._checkpointed:
            limits.check_nesting(state, "client.state")
        torch.save({"state": state, "local": local}, file := io.BytesIO())
        if self._checkpointed:  # So that it shows now, and not after a crash.
            limits.CLIENT_STATE.check_archive(file, "client.state")
            try:
                self._load(file.getvalue(), "meta")
            except pickle.UnpicklingError as error:
                raise TypeError(
                    "with a checkpoint, client.state may hold only tensors, numbers and strings, "
                    "in lists and dicts"
                ) from error
        return file.getvalue()

    def _load(self, stored: bytes, device: str) -> Any:
        """Bytes that may have come from a file can run no code."""
        return torch.load(io.BytesIO(stored), device, weights_only=self._checkpointed, mmap=False)
