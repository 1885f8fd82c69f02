"""Lets each micro-batch start from the step's modules, and then applies what they all did."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from instep._model import rules
from instep._model.buffers import device_near
from instep._model.changes import Changes
from instep._model.slots import Slot, wide
from instep._model.state import Contents, Key, Pack, State, name_of
from instep._torch import objects
from instep._torch.pytree import tree_leaves, tree_map_only


class Value(NamedTuple):
    """What one micro-batch has left in a pack, a buffer or an attribute."""

    rule: str
    weight: float
    value: Any
    is_buffer: bool = False
    is_persistent: bool = False
    is_on_cpu: bool = True


Values = dict[Key | int, Value]
"""A number stands for a whole pack."""


def _is_summed(pack: Pack) -> bool:
    return pack.rule in ("mean", "sum") and (pack.dtype.is_floating_point or pack.dtype.is_complex)


def slots_of(contents: Contents) -> list[Slot]:
    """Changes that add up go with the gradients' sum. The others are gathered."""
    return [
        Slot(pack.tensors[0].new_empty(()).expand(pack.length))
        for pack in filter(_is_summed, contents.packs)
    ]


class Merging:
    def __init__(self, changes: Changes) -> None:
        self._changes, self._state, self._contents = changes, changes.state, changes.state.contents
        # A change counts from 0 where the start is not finite.
        self._bases = {
            number: start.to(wide(start.dtype)).nan_to_num(0, 0, 0)
            for number, start in enumerate(self._state.starts)
            if _is_summed(self._contents.packs[number])
        }

    @torch.no_grad()
    def lend_copies(self) -> None:
        """For a forward pass whose graph stays, and may hold the buffers as that pass left them."""
        copies: dict[int, Tensor] = {}
        for pack in self._contents.packs:
            for key, tensor in zip(pack.keys, pack.tensors, strict=True) if pack.rule else ():
                self._contents.set(key, copies.setdefault(id(tensor), tensor.clone()))

    @torch.no_grad()
    def take(self, weight: float, is_first: bool, restores: bool) -> tuple[list[Tensor], Values]:
        """What one micro-batch has changed. If it `restores`, the modules are the step's again."""
        state, replaced = self._state, self._changes.replaced()
        self._changes.require_ruled(replaced)
        terms: list[Tensor] = []
        values: Values = {}
        singles = dict(replaced)
        for number, pack in enumerate(self._contents.packs):
            if not pack.rule or (pack.rule == "first" and not is_first):
                continue
            if replaced or not pack.has_its_shapes():
                flat = objects.flattened([self._in_pack(x, pack.rule, singles) for x in pack.keys])
            else:
                flat = pack.read()
            if (base := self._bases.get(number)) is None:
                values[number] = Value(pack.rule, weight, flat)
            else:
                change = flat.to(base.dtype).sub_(base)
                terms.append(change.mul_(weight) if pack.rule == "mean" else change)
        for key, rule in singles.items():
            if is_first or rule != "first":
                values[key] = value_of(self._contents, key, rule, weight)
        state.put_back(replaced)
        if restores:
            state.write_back(only_ruled=True)
        return terms, values

    @torch.no_grad()
    def apply(self, sums: Sequence[Tensor | None], everyones: Iterable[Values]) -> None:
        """`everyones` has all micro-batches' values in order, so all ranks raise or none does."""
        by_key: dict[Key | int, list[Value]] = {}
        for values in everyones:
            for key, value in values.items():
                by_key.setdefault(key, []).append(value)
        merged = {key: self._merged(key, values) for key, values in by_key.items()}
        for (number, base), total in zip(self._bases.items(), sums, strict=True):
            assert total is not None
            self._contents.packs[number].write(total.add_(base))
        for key, value in sorted(merged.items(), key=lambda each: isinstance(each[0], tuple)):
            if isinstance(key, int):
                pack = self._contents.packs[key]
                pack.write(value.to(pack.device))
            else:
                adopt(self._contents, key, by_key[key][0]._replace(value=value))

    def _in_pack(self, key: Key, rule: str, singles: dict[Key, str]) -> Tensor:
        """One that no longer fits its pack is left to `singles`."""
        now, start = self._contents.now(key), self._state.values[key]
        if objects.is_like(now, start):
            singles.pop(key, None)
            return objects.as_plain(now)
        singles[key] = rule
        return start

    def _merged(self, key: Key | int, values: list[Value]) -> Any:
        if isinstance(key, int):
            name, start = name_of(self._contents.packs[key].keys[0]), self._state.starts[key]
        else:
            name, start = name_of(key), self._state.values.get(key, self._state.before(key))
        weights, found = [each.weight for each in values], [each.value for each in values]
        return rules.merged(name, values[0].rule, start, weights, found)


def value_of(contents: Contents, key: Key, rule: str = "first", weight: float = 1) -> Value:
    module, attribute, now = contents.modules[key[0]], key[1], contents.now(key)
    return Value(
        rule,
        weight,
        tree_map_only(Tensor, lambda each: each.detach().clone(), now),
        attribute in objects.buffer_table(module),
        objects.is_persistent(module, attribute),
        all(each.is_cpu for each in tree_leaves(now) if isinstance(each, Tensor)),
    )


def differences(changes: Changes) -> dict[Key, Value]:
    """All that has changed, for other ranks to `adopt`."""
    state: State = changes.state
    keys = [*state.written(with_ruled=True), *changes.replaced()]
    return {key: value_of(state.contents, key) for key in keys}


@torch.no_grad()
def adopt(contents: Contents, key: Key, found: Value) -> None:
    module, value, before = contents.modules[key[0]], found.value, contents.now(key)
    if not found.is_on_cpu:
        is_placed = isinstance(before, Tensor) and not before.is_cpu
        device = before.device if is_placed else device_near(module, contents.modules.values())
        value = tree_map_only(Tensor, lambda each: each.to(device), value)
    if found.is_persistent and found.is_buffer and isinstance(before, Tensor):
        if objects.is_like(value, before) and before.is_contiguous():
            before.data.copy_(value)  # In place, since others may hold it.
            return
    elif found.is_buffer and key[1] not in objects.buffer_table(module):
        vars(module).pop(key[1], None)
        module.register_buffer(key[1], None, found.is_persistent)
    contents.set(key, value)
