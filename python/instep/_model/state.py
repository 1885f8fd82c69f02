"""What modules hold at one moment, to tell what a forward pass has changed and to put it back."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from instep import _core
from instep._model.original import is_identical
from instep._torch import fsdp, objects

Key = tuple[str, str]
"""A module's name, and that of its attribute, buffer or parameter."""

_LARGE = 1 << 14  # Elements. A larger buffer without a rule, such as a mask, is not copied.


class Missing(Enum):
    ABSENT = 0


ABSENT = Missing.ABSENT


def name_of(key: Key) -> str:
    return ".".join(filter(None, key))


class Pack:
    """Tensors of one rule, type and device, which are copied as one."""

    def __init__(self, rule: str | None, tensors: Mapping[Key, Tensor]) -> None:
        self.rule, self.keys, self.tensors = rule, list(tensors), list(tensors.values())
        self.dtype, self.device = self.tensors[0].dtype, self.tensors[0].device
        self._shapes = [each.shape for each in self.tensors]
        self._forms = [torch.empty(()).expand(shape) for shape in self._shapes]
        self._sizes = [each.nbytes for each in self.tensors]
        self.length = sum(self._sizes) // self.dtype.itemsize
        self._is_on_cpu = self.device.type == "cpu" and not self.dtype.is_complex

    def has_its_shapes(self) -> bool:
        return [each.shape for each in self.tensors] == self._shapes

    def views(self, flat: Tensor) -> list[Tensor]:
        return objects.unflattened(flat, self._forms)

    def read(self) -> Tensor:
        if (addresses := self._addresses()) is None:
            return objects.flattened(self.tensors)
        flat = torch.empty(self.length, dtype=self.dtype, device=self.device)
        _core.gather_pieces(addresses, self._sizes, flat)
        return flat

    def write(self, flat: Tensor) -> None:
        """Leaves the versions, as BatchNorm does: a graph that has saved one stays usable."""
        if not self.has_its_shapes():
            for tensor, value in zip(self.tensors, self.views(flat), strict=True):
                if tensor.shape != value.shape:
                    tensor.data = value.to(self.dtype, copy=True)
        if (addresses := self._addresses()) is None:
            objects.copy_each([each.data for each in self.tensors], self.views(flat))
        else:
            _core.scatter_pieces(addresses, self._sizes, flat.to(self.dtype))

    def _addresses(self) -> list[int] | None:
        """If the core can copy them, which takes a tenth of torch's time."""
        if self._is_on_cpu and self._sizes == [
            each.nbytes for each in self.tensors if each.is_cpu and each.is_contiguous()
        ]:
            return list(map(Tensor.data_ptr, self.tensors))
        return None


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
        self.numbers = {name: 3 * at for at, name in enumerate(self.tables)}
        """Of each module's first table among all."""
        self.names = list(self.tables)
        self.large: dict[Key, Tensor] = {}
        self.plain: list[Key] = []
        """The tensors without a rule that are no buffers."""
        self._ruled_plain: dict[Key, Tensor] = {}
        packs: dict[tuple[Any, ...], dict[Key, Tensor]] = {}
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
                    packs.setdefault((rule, tensor.dtype, tensor.device), {})[key] = tensor
                    if attribute not in buffers:
                        self._ruled_plain[key] = tensor
        self.packs = [Pack(rule, tensors) for (rule, *_), tensors in packs.items()]

    def is_current(self) -> bool:
        """Beyond what the scope looks at."""
        is_same = all(self.now(key) is tensor for key, tensor in self._ruled_plain.items())
        return is_same and all(map(Pack.has_its_shapes, self.packs))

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
        self.starts = list(map(Pack.read, contents.packs))
        self._tables = _core.Tables(contents.all_tables)
        self._saved: dict[str, list[dict[str, Any]]] = {}

    def before(self, key: Key) -> Any:
        return _look_up(self._saved_of(key[0]), key[1])

    @functools.cached_property
    def values(self) -> dict[Key, Tensor]:
        """What the packs' tensors held."""
        return {
            key: value
            for pack, start in zip(self.contents.packs, self.starts, strict=True)
            for key, value in zip(pack.keys, pack.views(start), strict=True)
        }

    def replaced(self) -> dict[Key, Any]:
        """The attributes that are other objects now, with these."""
        found: dict[Key, Any] = {}
        changed = (self.contents.names[number // 3] for number in self._tables.changed())
        for name in dict.fromkeys((*changed, *self._saved)):
            tables = self.contents.tables[name]
            for table, saved in zip(tables, self._saved_of(name), strict=True):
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
            if not (pack.has_its_shapes() and is_identical(pack.read(), start))
            for key, tensor in zip(pack.keys, pack.tensors, strict=True)
            if not is_identical(tensor, self.values[key])
        ]

    def keep(self, key: Key) -> None:
        """What is there now counts as what was there."""
        _copy_entry(self.contents.tables[key[0]], self._saved_of(key[0]), key[1])

    def put_back(self, replaced: Iterable[Key]) -> None:
        for name, attribute in replaced:
            _copy_entry(self._saved_of(name), self.contents.tables[name], attribute)

    @torch.no_grad()
    def write_back(self, *, only_ruled: bool = False) -> None:
        for pack, start in zip(self.contents.packs, self.starts, strict=True):
            if pack.rule or not only_ruled:
                pack.write(start)

    def restore(self) -> None:
        self.put_back(self.replaced())
        self.write_back()

    def _saved_of(self, name: str) -> list[dict[str, Any]]:
        if name not in self._saved:
            first = self.contents.numbers[name]
            self._saved[name] = list(map(self._tables.before, range(first, first + 3)))
        return self._saved[name]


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
