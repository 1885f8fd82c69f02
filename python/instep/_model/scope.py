"""All that a callback touches: the model, and the other modules and leaves that it names."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from instep import _core
from instep._comm.communicator import Communicator
from instep._model.generators import Generators
from instep._model.reach import reach
from instep._model.sharding import Sharding
from instep._torch import objects

Owners = Sequence[tuple[str, Any]]
"""Models and callbacks, each after the prefix of the names in it."""

_TABLES = (objects.parameter_table, objects.buffer_table, objects.child_table)


class Scope:
    """Making one walks the owners, so it is kept from step to step.

    What the walk has missed shows while the callback runs, in `strangers` and in the loss's graph.
    """

    modules: dict[str, nn.Module]
    parameters: dict[str, Tensor]
    """With the leaves that belong to no module."""
    buffers: dict[str, Tensor]
    sharding: Sharding

    def __init__(self, owners: Owners) -> None:
        self._named = _named_by(owners)
        self.roots: dict[str, nn.Module] = {}
        self._leaves: dict[str, Tensor] = {}
        self.is_compiled = False
        known: set[int] = set()
        for prefix, (path, value) in ((x, each) for x, owner in owners for each in reach(owner)):
            self.is_compiled |= objects.is_compiled(value)
            if id(value) in known or not _may_train(value):
                continue
            name = ".".join(filter(None, (prefix, path)))
            while name in self.roots or name in self._leaves:
                name += "'"
            if isinstance(value, nn.Module):
                self.roots[name] = value
                known.update(map(id, (*value.modules(), *value.parameters())))
            else:
                self._leaves[name] = value
                known.add(id(value))
        self.generators = Generators(*(owner for _, owner in owners))
        self.renew()

    def fits(self, owners: Owners) -> bool:
        """Whether they name the modules and leaves that they named at first."""
        return list(map(id, _named_by(owners))) == list(map(id, self._named))

    def renew(self) -> None:
        """Lists what the roots hold now."""
        memo: set[nn.Module] = set()
        self.modules = {}
        for prefix, root in self.roots.items():
            for name, module in root.named_modules(memo, prefix):
                self.modules[name + "'" * (name in self.modules)] = module
        self.sharding = Sharding(self.modules)
        self.sharding.reset()  # Or its tables may hold gathered parameters.
        self.parameters = self._listed(objects.parameter_table)
        self.buffers = self._listed(objects.buffer_table)
        own = set(map(id, self.parameters.values()))
        for name, leaf in self._leaves.items():
            if id(leaf) not in own:
                self.parameters[name + "'" * (name in self.parameters)] = leaf
        self._tables = _core.Tables([get(x) for x in self.modules.values() for get in _TABLES])
        self._tensors = [*self.parameters.values(), *self.buffers.values()]
        self._strided = list(filter(objects.is_plain_and_dense, self._tensors))
        self.devices = {each.device for each in self._tensors}
        self._places: list[int] | None = None  # Where the tensors lay when last they had `_forms`.
        self._switches, self._forms = self._present_switches(), None
        if not any(map(nn.parameter.is_lazy, self._tensors)):
            self._forms = self._present_forms()

    def is_current(self) -> bool:
        """Whether `renew` would find the same, apart from the tensors' values."""
        if self._tables.changed() or self._switches != self._present_switches():
            return False
        if self._places != (places := list(map(Tensor.data_ptr, self._strided))):
            self._places = places if self._forms == self._present_forms() else None
        return self._places is not None

    def keep_common(self, comm: Communicator, name: str) -> None:
        """Collective. What only some ranks can reach, such as a logger's copy, is left out."""
        paths = [*self.roots, *self._leaves]
        if comm.differing(name, paths):
            common = set(paths).intersection(*comm.all_gather(name, paths))
            self.roots = {key: each for key, each in self.roots.items() if key in common}
            self._leaves = {key: each for key, each in self._leaves.items() if key in common}
            self.renew()

    @contextlib.contextmanager
    def strangers(self, meet: Callable[[nn.Module], object]) -> Iterator[None]:
        """Calls `meet` before this thread first calls any other module in the block.

        It sees nothing of a compiled callback, which the hook would have compiled once more.
        """
        known = {id(each): each for each in self.modules.values()}
        thread = threading.get_ident()

        def before_call(module: nn.Module, _: Any) -> None:
            if torch.compiler.is_compiling() or id(module) in known:
                return
            if threading.get_ident() == thread:
                known[id(module)] = module
                meet(module)

        with contextlib.ExitStack() as stack:
            if not self.is_compiled:
                stack.enter_context(register_module_forward_pre_hook(before_call))
            yield

    def _present_switches(self) -> list[bool]:
        modes = [each.training for each in self.modules.values()]
        return modes + [each.requires_grad for each in self.parameters.values()]

    def _present_forms(self) -> Any:
        kinds = [(each.dtype, each.shape, each.device) for each in self._tensors]
        return kinds, [each.stride() for each in self._strided]

    def _listed(self, table_of: Callable[[nn.Module], Any]) -> dict[str, Tensor]:
        """As `named_parameters` lists them: a tied tensor under its first name."""
        found: dict[int, tuple[str, Tensor]] = {}
        for name, module in self.modules.items():
            for key, tensor in table_of(module).items():
                if tensor is not None and id(tensor) not in found:
                    found[id(tensor)] = f"{name}.{key}" if name else key, tensor
        return dict(found.values())


def _may_train(value: Any) -> bool:
    if isinstance(value, Tensor):
        return isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf)
    return isinstance(value, nn.Module)


def _named_by(owners: Owners) -> list[Any]:
    return [x for _, each in owners for _, x in reach(each, _may_train, depth=3) if _may_train(x)]
