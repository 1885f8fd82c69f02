"""Undoes what a callback does to the model object, apart from the values of its tensors."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from instep._torch.autograd import hooks_of, version_of
from instep._torch.objects import buffer_table, parameter_table

_DEEPEST = 4  # Of containers within a module's attributes.


class Attributes:
    """The modules' attributes, with the lists, dicts, sets and plain tensors in them.

    That covers hooks, modes and submodules, and not the values of parameters and buffers.
    """

    def __init__(self, modules: Sequence[nn.Module], *, with_parameters: bool = False) -> None:
        tables = (own(each) for each in modules for own in (parameter_table, buffer_table))
        self._seen = {id(tensor) for table in tables for tensor in table.values()}
        # FSDP swaps the parameters of its modules.
        self._seen.update(id(parameter_table(each)) for each in modules if not with_parameters)
        self._containers: list[tuple[Any, Any]] = []
        self._empty: list[Any] = []
        self._plain: list[tuple[Tensor, Tensor, int]] = []
        for module in modules:
            self._record(vars(module), _DEEPEST)

    def _record(self, value: Any, depth: int) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self._plain.append((value, value.detach().clone(), version_of(value)))
        elif not value:
            self._empty.append(value)
        else:
            self._containers.append(
                (value, dict(value) if isinstance(value, dict) else list(value))
            )
            for item in (value.values() if isinstance(value, dict) else value) if depth else ():
                if isinstance(item, (dict, list, set, Tensor)):
                    self._record(item, depth - 1)

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, contents in self._containers:
            _refill(container, contents)
        for tensor, values, version in self._plain:
            if version_of(tensor) != version:
                tensor.detach().copy_(values)


class Snapshot:
    """With the modules' classes too. A tensor that has moved to another device stays there."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._classes = [(module, type(module)) for module in modules]
        self._slots = [
            _Slot(module, name, tensor)
            for module in modules
            for own in (module.named_parameters, module.named_buffers)
            for name, tensor in own(recurse=False, remove_duplicate=False)
        ]
        self._attributes = Attributes(modules, with_parameters=True)

    def restore(self) -> None:
        present = [getattr(slot.module, slot.name, None) for slot in self._slots]
        for module, kind in self._classes:
            if type(module) is not kind:  # As after register_parametrization.
                module.__class__ = kind
        self._attributes.restore()
        for slot, occupant in zip(self._slots, present, strict=True):
            slot.restore(occupant)


class _Slot:
    """A parameter or buffer in its module."""

    def __init__(self, module: nn.Module, name: str, tensor: Tensor) -> None:
        self.module, self.name, self.tensor = module, name, tensor
        self._data, self._trains = tensor.data, tensor.requires_grad
        self._hooks = [dict(table or {}) for table in hooks_of(tensor)]

    def restore(self, present: Tensor | None) -> None:
        tensor, data = self.tensor, self._data
        if present is not None and present.device != data.device and _alike(present, data):
            setattr(self.module, self.name, present)
            tensor, self.tensor, self._data = present, present, present.data
        elif tensor.data_ptr() != data.data_ptr() or not _alike(tensor, data):
            tensor.data = data  # Or the next model would be written into the client's tensor.
        if tensor.is_leaf:
            tensor.grad = None
            tensor.requires_grad_(self._trains)
        for table, hooks in zip(hooks_of(tensor), self._hooks, strict=True):
            if table is not None:
                _refill(table, hooks)


def _refill(container: Any, contents: Any) -> None:
    """Leaves an unchanged one alone, since it may be of a class that forbids changes."""
    is_same = len(container) == len(contents) and all(map(operator.is_, container, contents))
    if is_same and isinstance(container, dict):
        is_same = all(map(operator.is_, container.values(), contents.values()))
    if not is_same:
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(contents)


def _alike(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and one.shape == other.shape
