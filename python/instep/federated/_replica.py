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
from instep._model.generators import Generators
from instep._model.snapshot import Snapshot
from instep._support import checks, limits, rng
from instep.federated._frozen import Frozen, frozen_on_all, match_root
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


def _leave_inference_mode(model: nn.Module) -> None:
    """A loop's body may convert the model under inference_mode, after which it cannot train."""
    copies: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.is_inference():
                parameter.data = parameter.data.clone()
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer.is_inference():
                setattr(module, name, copies.setdefault(buffer, buffer.clone()))


class Replica:
    """Each tensor is `shared`, `local` to the clients, or `frozen`.

    What a client keeps, which is its `state`, its local tensors and its strategy's part, is stored
    as bytes. So it holds no reference to the model, and is the same wherever that trains next.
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
        self.remainders: dict[str, Tensor] = {}
        """Of the global model's 16-bit floats: what rounding has cut off. Only rank 0 has them."""
        self.checkpointed = checkpointed
        self.modes = [(module, module.training) for module in model.modules()]

    def start(self, comm: Communicator, call: str, frozen: Collection[str] | None) -> None:
        """Collective. Gives every rank rank 0's values. `frozen` is a checkpoint's list, if any."""
        if frozen is None:
            frozen = frozen_on_all(comm, call, self.model) - set(self.local.names)
        with comm.agree(call):
            base = State(self.model, frozen, summed=False)
            rest = State(self.model, set(self.whole.names) - set(frozen))
        match_root(comm, call, base)
        rest.copy_from_root(comm, call)
        with comm.agree(call):
            self.adopt(frozen)

    def adopt(self, frozen: Collection[str]) -> None:
        """Takes the model's values as the global ones."""
        self.frozen = Frozen(self.model, frozen)
        self._find_shared()
        self.first_local = self.local.read()

    def _find_shared(self) -> None:
        apart = {*self.local.names, *self.frozen.originals}
        self.shared = State(self.model, set(self.whole.names) - apart)
        self.current = self.shared.read(self.shared.pooled())

    def thaw(self, names: Collection[str]) -> None:
        """Shares these frozen parameters from now on. The model must be the global one."""
        self.frozen.release(names)
        self._find_shared()

    def show_global(self) -> None:
        self.shared.write(self.current)
        self.local.write(self.first_local)

    def remainders_of(self, vector: Tensor) -> dict[str, Tensor]:
        """What was cut off when `vector` was written to the model.

        Carried on, they let changes add up that are each too small for a 16-bit float.
        """
        parts = self.shared.coarse_parts(vector)
        named = self.shared.named() if parts else {}
        return {
            name: (part - named[name].detach().cpu()).float().nan_to_num_(0, 0, 0)
            for name, part in parts.items()
        }

    def add_remainders(self, vector: Tensor, remainders: dict[str, Tensor]) -> None:
        for name, part in self.shared.coarse_parts(vector).items() if remainders else ():
            if name in remainders:
                part.add_(remainders[name])

    @contextlib.contextmanager
    def lent(self, generators: Generators) -> Iterator[None]:
        """Around visits. Then the model is the global one, and the generators are put back."""
        _leave_inference_mode(self.model)
        self.model.zero_grad()
        self.frozen.restore(self.frozen.changed())
        self._snapshot, self._generators = Snapshot(self.model), generators
        try:
            with rng.kept(), generators.kept():
                yield
        finally:
            del self._snapshot, self._generators
            self.show_global()

    @contextlib.contextmanager
    def visit(self, stored: bytes, seed: int, *, training: bool) -> Iterator[dict[str, Any]]:
        """Makes the model that of the client who `stored` this, and yields what else it keeps."""
        self._generators.seed(seed)
        rng.seed_all(seed)
        self.show_global()
        kept: dict[str, Any] = {"state": {}}
        if stored:
            kept = self._load(stored, "cpu")
            local = kept.pop("local")
            self.local.assign([local[name] for name in self.local.names])
        for module, mode in self.modes:
            if module.training != (training and mode):
                module.training = training and mode
        try:
            yield kept
        finally:
            self.touched = self.frozen.changed()
            self._snapshot.restore()
            self.frozen.restore(self.touched)

    def has_diverged(self, shared: list[Tensor]) -> bool:
        if _core.find_diverged(shared, self.current) is not None:
            return True
        local = self.local.readable()
        return bool(local) and _core.find_diverged(local, self.first_local) is not None

    def store(self, kept: dict[str, Any]) -> bytes:
        """During a visit."""
        local = {name: each.detach().cpu().clone() for name, each in self.local.named().items()}
        if self.checkpointed:
            limits.check_nesting(kept["state"], "client.state")
        torch.save({**kept, "local": local}, file := io.BytesIO())
        if self.checkpointed:  # So that it shows now, and not after a crash.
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
        return torch.load(io.BytesIO(stored), device, weights_only=self.checkpointed, mmap=False)
