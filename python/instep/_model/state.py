"""What modules hold at one moment, to tell what a forward pass has changed and to put it back."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from instep._model.original import is_identical
from instep._model.scope import are_same, values_in
from instep._torch import fsdp, objects

Key = tuple[str, str]
"""A module's name, and that of its attribute, buffer or parameter."""

_LARGE = 1 << 14  # Elements. A larger buffer without a rule, such as a mask, is not copied.


class Missing(Enum):
    ABSENT = 0


ABSENT = Missing.ABSENT


def name_of(key: Key) -> str:
    return ".".join(filter(None, key))


class Pack(NamedTuple):
    """Tensors of one rule, type and device, which are copied as one."""

    rule: str | None
    keys: list[Key]
    tensors: list[Tensor]
    forms: list[Tensor]
    """Without values."""

    def has_its_shapes(self) -> bool:
        return [each.shape for each in self.tensors] == [each.shape for each in self.forms]

    def write(self, flat: Tensor) -> None:
        values = objects.unflattened(flat, self.forms)
        if not self.has_its_shapes():
            for tensor, value in zip(self.tensors, values, strict=True):
                tensor.data = tensor.data if tensor.shape == value.shape else value.clone()
        # Through .data, as BatchNorm writes them: a graph that has saved one stays usable.
        objects.copy_each([each.data for each in self.tensors], values)


class Contents:
    """Where modules keep their state. It holds until one gets another buffer.

    It leaves out torchmetrics' metrics, which go on adding up on their rank.
    """

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        rule_of: Callable[[nn.Module, Key], str | None] = lambda *_: None,
        *,
        copies_all: bool = False,
    ) -> None:
        metric = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        self.modules = {key: each for key, each in modules.items() if not isinstance(each, metric)}
        self.tables = {name: _tables_of(each) for name, each in self.modules.items()}
        self.all_tables = list(itertools.chain.from_iterable(self.tables.values()))
        self.large: dict[Key, Tensor] = {}
        self.plain: list[Key] = []
        """The tensors without a rule that are no buffers."""
        self._ruled_plain: dict[Key, Tensor] = {}
        packs: dict[tuple[Any, ...], Pack] = {}
        for name, (buffers, _, attributes) in self.tables.items():
            for attribute, tensor in (*buffers.items(), *attributes.items()):
                if not isinstance(tensor, Tensor) or not _is_writable(tensor):
                    continue
                key = name, attribute
                rule = rule_of(self.modules[name], key)
                if attribute not in buffers and not rule:
                    self.plain.append(key)
                elif not (rule or copies_all) and tensor.numel() > _LARGE:
                    self.large[key] = tensor
                else:
                    kind = rule, tensor.dtype, tensor.device
                    pack = packs.setdefault(kind, Pack(rule, [], [], []))
                    pack.keys.append(key)
                    pack.tensors.append(tensor)
                    pack.forms.append(torch.empty(()).expand(tensor.shape))
                    if attribute not in buffers:
                        self._ruled_plain[key] = tensor
        self.packs = list(packs.values())

    def is_current(self) -> bool:
        """Beyond what the scope looks at."""
        return all(self.now(key) is tensor for key, tensor in self._ruled_plain.items())

    def now(self, key: Key) -> Any:
        return _look_up(self.tables[key[0]], key[1])

    def set(self, key: Key, value: Any) -> None:
        module, attribute = self.modules[key[0]], key[1]
        buffers = objects.buffer_table(module)
        table: Any = buffers if attribute in buffers else vars(module)
        if value is ABSENT:
            table.pop(attribute, None)
        else:
            table[attribute] = value


class State:
    """Which object each attribute, buffer and parameter is, and the packs' values."""

    @torch.no_grad()
    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.starts = [objects.flattened(pack.tensors) for pack in contents.packs]
        self._saved = [
            x.copy() if type(x) is dict else dict(x.items()) for x in contents.all_tables
        ]
        self._objects = values_in(self._saved)

    def before(self, key: Key) -> Any:
        return _look_up(self._saved_of[key[0]], key[1])

    @functools.cached_property
    def values(self) -> dict[Key, Tensor]:
        """What the packs' tensors held."""
        return {
            key: value
            for pack, start in zip(self.contents.packs, self.starts, strict=True)
            for key, value in zip(pack.keys, objects.unflattened(start, pack.forms), strict=True)
        }

    def replaced(self) -> dict[Key, Any]:
        """The attributes that are other objects now, with these."""
        if are_same(values_in(self.contents.all_tables), self._objects):
            return {}
        found: dict[Key, Any] = {}
        for name, tables in self.contents.tables.items():
            for table, saved in zip(tables, self._saved_of[name], strict=True):
                if not are_same(list(table.values()), list(saved.values())):
                    present = dict(table.items())
                    for attribute in {**saved, **present}:
                        if present.get(attribute, ABSENT) is not saved.get(attribute, ABSENT):
                            found[name, attribute] = _look_up(tables, attribute)
        return found

    @torch.no_grad()
    def written(self, *, with_ruled: bool) -> list[Key]:
        """The packs' tensors whose values have changed. On a GPU it makes the CPU wait."""
        return [
            key
            for pack, start in zip(self.contents.packs, self.starts, strict=True)
            if with_ruled or not pack.rule
            if not (pack.has_its_shapes() and is_identical(objects.flattened(pack.tensors), start))
            for key, tensor in zip(pack.keys, pack.tensors, strict=True)
            if not is_identical(tensor, self.values[key])
        ]

    def keep(self, key: Key) -> None:
        """What is there now counts as what was there."""
        _copy_entry(self.contents.tables[key[0]], self._saved_of[key[0]], key[1])
        self._objects = values_in(self._saved)

    def put_back(self, replaced: Iterable[Key]) -> None:
        for name, attribute in replaced:
            _copy_entry(self._saved_of[name], self.contents.tables[name], attribute)

    @torch.no_grad()
    def write_back(self, *, only_ruled: bool = False) -> None:
        for pack, start in zip(self.contents.packs, self.starts, strict=True):
            if pack.rule or not only_ruled:
                pack.write(start)

    def restore(self) -> None:
        self.put_back(self.replaced())
        self.write_back()

    @functools.cached_property
    def _saved_of(self) -> dict[str, list[dict[str, Any]]]:
        return {name: self._saved[3 * n : 3 * n + 3] for n, name in enumerate(self.contents.tables)}


def _tables_of(module: nn.Module) -> tuple[Any, Any, Any]:
    """FSDP swaps a module's parameters, and a lazy module's first call ends its set-up."""
    parameters = objects.parameter_table(module)
    return (
        objects.buffer_table(module),
        {} if any(map(fsdp.is_sharded, parameters.values())) else parameters,
        {} if isinstance(module, LazyModuleMixin) else vars(module),
    )


def _look_up(tables: Iterable[Any], attribute: str) -> Any:
    return next((each[attribute] for each in tables if attribute in each), ABSENT)


def _copy_entry(sources: Iterable[Any], targets: Iterable[Any], attribute: str) -> None:
    for source, target in zip(sources, targets, strict=True):
        if attribute in source:
            target[attribute] = source[attribute]
        elif attribute in target:
            del target[attribute]


def _is_writable(tensor: Tensor) -> bool:
    """Unlike one that is sparse or expanded, which a forward pass can only replace."""
    return (
        objects.is_plain_and_dense(tensor)
        and not tensor.is_inference()
        and (tensor.is_contiguous() or 0 not in tensor.stride())
    )
