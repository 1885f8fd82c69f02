"""Refuses the modules and leaves that a callback uses, and that the walk has not found."""

import gc
import weakref
from typing import Any

from torch import Tensor, nn

from instep._model.scope import Scope
from instep._model.state import Contents, State
from instep._torch.autograd import leaves_of
from instep._torch.objects import buffer_table
from instep._torch.pytree import tree_leaves

_REMEDY = "Pass a ModuleList or ParameterList that holds it too"


class Strangers:
    """Those that are made for one call, such as a loss module or a noisy input, are harmless."""

    def __init__(self, scope: Scope, is_alone: bool) -> None:
        self._scope, self._is_alone = scope, is_alone
        self._modules: list[tuple[nn.Module, State]] = []
        self._leaves: list[weakref.ref[Tensor]] = []

    def meet(self, module: nn.Module) -> None:
        if next(module.buffers(recurse=False), None) is not None:
            self._modules.append((module, State(Contents({"": module}, copies_all=True))))

    def search(self, outputs: list[Tensor], batch: Any) -> None:
        shards = (each for unit in self._scope.sharding.units for each in unit.shards)
        known = [*self._scope.parameters.values(), *(each.gathered for each in shards)]
        inputs = leaves_of(each for each in tree_leaves(batch) if isinstance(each, Tensor))
        known += [each for each in inputs if self._is_alone or not isinstance(each, nn.Parameter)]
        ids = set(map(id, known))
        self._leaves += [weakref.ref(each) for each in leaves_of(outputs) if id(each) not in ids]

    def refuse(self) -> None:
        """Once the graphs are gone."""
        while self._modules:
            module, state = self._modules.pop()
            for _, name in (*state.written(with_ruled=True), *state.replaced()):
                if name in buffer_table(module):
                    state.restore()
                    raise ValueError(
                        f"a forward pass changes the {name} of a {type(module).__name__} that is "
                        f"not in the model, so it would differ between the ranks. {_REMEDY}"
                    )
        if any(each() is not None for each in self._leaves):
            gc.collect()
        for leaf in (each() for each in self._leaves):
            if leaf is not None:
                raise ValueError(
                    f"the loss depends on a tensor of shape {list(leaf.shape)} that requires grad "
                    f"and is not in the model, so its gradient could not be summed. {_REMEDY}, or "
                    "detach it"
                )
