"""Sorts what a forward pass changes in its modules: by a rule, as a cache, or as a fault."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from instep._model import rules
from instep._model.original import digest_of, is_identical
from instep._model.rules import is_number
from instep._model.scope import Scope
from instep._model.state import ABSENT, Contents, Key, State, name_of
from instep._torch import objects
from instep._torch.autograd import versions_of
from instep._torch.pytree import tree_leaves

_PLAIN = (type(None), int, float, str, torch.dtype, torch.device, type(ABSENT))


class Changes:
    """Watches a scope from now on. All of it is local.

    With `is_thorough` it also finds large tensors that are written through `.data`.
    """

    def __init__(
        self, scope: Scope, contents: Contents, merge: Mapping[str, str], is_thorough: bool
    ) -> None:
        self.state, self._contents, self._merge = State(contents), contents, merge
        plain = ((key, contents.now(key)) for key in contents.plain)
        self._plain = {key: each for key, each in plain if isinstance(each, Tensor)}
        self._small = [x for pack in contents.packs if not pack.rule for x in pack.tensors]
        self._small_versions = versions_of(self._small)
        self._scope = scope
        self._large = [*scope.parameters.values(), *contents.large.values()]
        self._versions = versions_of(self._large)
        self._gathered_versions = self._versions_of_gathered()
        self._digests = _digests_of(self._large) if is_thorough else []

    def forward(self, fn: Callable[[Any], Any], batch: Any) -> Any:
        """Calls `fn`. A backward pass may write plain tensors, as that of a CUDA graph does."""
        before = versions_of(self._plain.values())
        result = fn(batch)
        for key, now, then in zip(
            self._plain, versions_of(self._plain.values()), before, strict=True
        ):
            if now != then:
                raise rules.needs_rule(name_of(key))
        return result

    def replaced(self, *, refuses: bool = True) -> dict[Key, str]:
        """The attributes and buffers that are other objects now, with their rules.

        Those that are left to their rank count as unchanged from here on.
        """
        by_module = itertools.groupby(self.state.replaced().items(), lambda each: each[0][0])
        return {
            (name, attribute): rule
            for name, found in by_module
            for attribute, rule in self._sorted(name, {key[1]: new for key, new in found}, refuses)
        }

    def require_ruled(self, replaced: Mapping[Key, str]) -> None:
        """After each batch."""
        for key, rule in replaced.items():
            if rule == rules.UNRULED:
                raise rules.needs_rule(name_of(key))
        if self.has_written():
            self.require_same_buffers()

    def has_written(self) -> bool:
        """Since it was last asked, to a small buffer without a rule, and not through `.data`."""
        before, self._small_versions = self._small_versions, versions_of(self._small)
        return before != self._small_versions

    def require_same_buffers(self) -> None:
        """Of the small ones without a rule. On a GPU it makes the CPU wait."""
        for key in self.state.written(with_ruled=False):
            raise rules.needs_rule(name_of(key))

    def require_same_weights(self) -> None:
        """Of the parameters, and of the large buffers without a rule."""
        versions, parameters = versions_of(self._large), self._scope.parameters
        digests = _digests_of(self._large) if self._digests else []
        gathered = self._versions_of_gathered()
        if (versions, digests, gathered) == (
            self._versions,
            self._digests,
            self._gathered_versions,
        ):
            return
        names = [*parameters, *map(name_of, self._contents.large)]
        for at, (name, each) in enumerate(zip(names, self._large, strict=True)):
            if (
                (versions[at] != self._versions[at] and not self._is_flattened(each))
                or digests[at : at + 1] != self._digests[at : at + 1]
                or gathered.get(id(each)) != self._gathered_versions.get(id(each))
            ):
                raise _written(name) if at < len(parameters) else rules.needs_rule(name)

    def _versions_of_gathered(self) -> dict[int, int]:
        shards = (each for unit in self._scope.sharding.units for each in unit.shards)
        return {
            id(x.parameter): 0 if x.gathered is None else versions_of([x.gathered])[0]
            for x in shards
        }

    def _is_flattened(self, parameter: Tensor) -> bool:
        """flatten_parameters() moves an RNN's weights, and changes none."""
        layers = (each for each in self._contents.modules.values() if isinstance(each, nn.RNNBase))
        return any(parameter is each for layer in layers for each in layer.parameters())

    def _sorted(self, name: str, new: dict[str, Any], refuses: bool) -> Iterator[tuple[str, str]]:
        module = self._contents.modules[name]
        old = {each: self.state.before((name, each)) for each in new}
        buffers = objects.buffer_table(module)
        for each in old:
            if each in objects.parameter_table(module) or isinstance(old[each], nn.Parameter):
                if refuses:
                    raise _written(name_of((name, each)))
                self.state.keep((name, each))
                del new[each]
                continue
            rule = rules.rule_of(self._merge, module, (name, each))
            if (
                not rule
                and each in buffers
                and not _may_be_cache(module, each, old[each], new[each])
            ):
                rule = rules.UNRULED
            if rule or each == "training":
                yield each, rule or "first"
                del new[each]
        # A cache is its tables together with the numbers and flags that describe them.
        values = [(old[each], new[each]) for each in new if not is_number(old[each])]
        tables = [each for each in tree_leaves(values) if isinstance(each, Tensor)]
        has_buffer = any(each in buffers for each in new)
        has_rule = any(
            rules.rule_of(self._merge, module, (name, each)) for each in dict(buffers.items())
        )
        can_travel = all(_can_travel(module, each, value) for each, value in new.items())
        for each, value in new.items():
            is_result = isinstance(value, Tensor) and value.requires_grad
            is_extent = is_number(value) and any(value in table.shape for table in tables)
            is_amount = is_number(value) or isinstance(value, Tensor)
            if is_number(old[each]) and is_amount and not (is_result or has_buffer or is_extent):
                yield each, rules.ONCE
            elif can_travel and (tables or has_rule or is_amount):
                yield each, "first"
            else:  # Such as the flag of a set-up that has run here, and would run again.
                self.state.keep((name, each))


def _written(name: str) -> ValueError:
    return ValueError(
        f"a forward or backward pass writes the parameter {name}, so the ranks' models would drift "
        "apart. Make that change on every rank after the optimiser's step; start a layer from data "
        "by calling it once before training, with the same batch on every rank"
    )


def _may_be_cache(module: nn.Module, name: str, old: Any, new: Any) -> bool:
    is_alike = isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape
    if is_alike and is_identical(old.to(new), new):
        return True
    may_count = is_alike and not (new.is_floating_point() or new.is_complex())
    return not (objects.is_persistent(module, name) or (may_count and new.dtype != torch.bool))


def _can_travel(module: nn.Module, name: str, value: Any) -> bool:
    """Whether it is worth sending to other ranks. A pruned or normalised weight is made anew."""
    parameters = objects.parameter_table(module)
    return not (f"{name}_orig" in parameters or f"{name}_v" in parameters) and all(
        isinstance(each, _PLAIN) or type(each) is Tensor for each in tree_leaves(value)
    )


def _digests_of(tensors: list[Tensor]) -> list[int]:
    sums = [digest_of(each) if objects.is_plain_and_dense(each) else 0 for each in tensors]
    return list(map(int, sums))
