"""The modules that a prediction uses: alike on all ranks, and the same for every batch."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from instep._comm.communicator import Communicator
from instep._model.buffers import copy_buffers_from
from instep._model.changes import Changes
from instep._model.comparison import ROUNDING, require_same_values
from instep._model.ddp import without_ddp, wrappers_among
from instep._model.scope import Scope
from instep._model.state import Contents, State
from instep._support import checks, rng


class Replica:
    """Making one is local, and checks the arguments. The ranks must agree on its `terms`."""

    _changes: Changes

    def __init__(self, fn: Any, model: nn.Module | None, eval: bool) -> None:
        self._fn, self._eval = checks.function("fn", fn), bool(eval)
        if model is not None:
            checks.instance("model", model, nn.Module, "a torch.nn.Module")
        self._scope = Scope([("", model), ("", fn)])
        self.sharded = bool(self._scope.sharding)
        named = fn if model is None and isinstance(fn, nn.Module) else model
        buffers = [] if named is None else [name for name, _ in named.named_buffers()]
        self.terms = {
            "model": named is not None,
            "eval": self._eval,
            "buffers": len(buffers),
            "buffer_names": zlib.crc32(" ".join(buffers).encode()),
        }
        self._is_strict = False
        self._others: list[State] = []

    def align(self, comm: Communicator, name: str) -> None:
        """Collective. Compares the weights, and takes rank 0's buffers."""
        scope, self._is_strict = self._scope, comm.size > 1
        scope.keep_common(comm, name)
        with comm.agree(name) as call:
            scope.sharding.require_group(comm, name)
            call.terms["modules"], call.flag = len(scope.modules), bool(scope.buffers)
        if not scope.sharding.of_first_generation:
            require_same_values(comm, name, scope.parameters.items(), ROUNDING)
        if call.flag:
            copy_buffers_from(comm, name, list(scope.modules.values()), 0)

    @contextlib.contextmanager
    def predicting(self) -> Iterator[None]:
        """Eval mode and no gradients. DDP is silent, as ranks run different numbers of batches."""
        scope = self._scope
        with contextlib.ExitStack() as stack:

            def meet(module: nn.Module) -> None:
                stack.enter_context(without_ddp(wrappers_among(module.modules())))
                stack.enter_context(self._in_mode([module]))
                self._others.append(State(Contents({"": module}, copies_all=True)))

            stack.callback(scope.sharding.reset)
            stack.enter_context(without_ddp(wrappers_among(scope.modules.values())))
            stack.enter_context(self._in_mode(list(scope.roots.values())))
            for each in (torch.no_grad(), rng.kept(), scope.generators.kept()):
                stack.enter_context(each)
            stack.enter_context(scope.strangers(meet))
            self._changes = Changes(scope, Contents(scope.modules), {}, is_thorough=False)
            stack.callback(self._others.clear)
            try:
                yield
            finally:
                self._undo(in_full=True)

    def run(self, seed: int, batch: Any) -> Any:
        """Within `predicting`. What `fn` changes in its modules is undone before the next batch."""
        self._undo(in_full=False)
        rng.seed_all(seed)
        self._scope.generators.seed(seed)
        output = self._fn(batch)
        if self._is_strict:
            self._changes.require_same_weights()
        return output

    def lockstep(self, comm: Communicator, name: str) -> contextlib.AbstractContextManager[None]:
        """Around runs of a sharded model, of which all ranks make the same number."""
        return self._scope.sharding.lockstep(comm, name)

    def _undo(self, in_full: bool) -> None:
        state = self._changes.state
        state.put_back(self._changes.replaced(refuses=False))
        if self._changes.has_written() or in_full:
            state.write_back()
        for each in self._others:
            each.write_back()

    @contextlib.contextmanager
    def _in_mode(self, roots: list[nn.Module]) -> Iterator[None]:
        modes = {each: each.training for root in roots for each in root.modules()}
        changed = [root for root in roots if self._eval and any(x.training for x in root.modules())]
        try:
            for root in changed:
                root.eval()
            yield
        finally:
            for root in changed:
                root.train(modes[root])  # An override of train() may have more to undo.
            for module, mode in modes.items():
                module.training = mode
