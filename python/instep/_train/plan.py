"""What the ranks have found out about a model and its callback, and keep from step to step."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from instep._comm.communicator import Communicator
from instep._model import layout, merging, rules
from instep._model.comparison import require_same_values
from instep._model.ddp import wrappers_among
from instep._model.scope import Owners, Scope
from instep._model.slots import Slot
from instep._model.state import Contents
from instep._support import files
from instep._torch import fsdp
from instep._torch.autograd import gradient_type
from instep._train.buckets import Bucket, buckets_of
from instep._train.losses import models_with_own_loss
from instep._train.pairwise_sum import Forecast, Found
from instep._train.sharded_sum import ShardedPiece


class Plan:
    """Making one is local. The ranks then `settle` on it."""

    def __init__(
        self, comm: Communicator, name: str, scope: Scope, merge: Mapping[str, str]
    ) -> None:
        layout.refuse_communicating(name, scope.modules)
        self.outline = layout.outline_of(scope.parameters)
        scope.sharding.require_group(comm, name)
        _refuse_other_shards(name, scope)
        self.scope, self.merge, self.threads = scope, merge, torch.get_num_threads()
        self.names = [key for key, each in scope.parameters.items() if each.requires_grad]
        self.parameters = [scope.parameters[key] for key in self.names]
        self.contents = Contents(scope.modules, functools.partial(rules.rule_of, merge))
        self.wrappers = wrappers_among(scope.modules.values())
        self.with_own_loss = models_with_own_loss(scope.modules)
        self.whole = {at: x for at, x in enumerate(self.parameters) if not fsdp.is_sharded(x)}
        slots = {at: Slot(each, gradient_type(each)) for at, each in self.whole.items()}
        self._narrow = {at for at, x in self.whole.items() if gradient_type(x) != slots[at].dtype}
        changes = dict(enumerate(merging.slots_of(self.contents), len(self.parameters)))
        self.change_places = list(changes)
        self.buckets = buckets_of(changes | slots, comm.size)
        places = {id(each): at for at, each in enumerate(self.parameters)}
        self.pieces = [ShardedPiece(comm, each, places) for each in scope.sharding.units]
        self.forecasts = {purpose: Forecast() for purpose in ("gradients", "changes", "head")}
        self.digest = 0

    def settle(self, comm: Communicator, name: str, earlier: "Plan | None" = None) -> None:
        """Collective."""
        layout.require_same_outline(comm, name, self.outline)
        travelling: list[Bucket | ShardedPiece] = [*self.buckets, *self.pieces]
        first = next((x.device for x in travelling if x.device.type != "cpu"), None)
        staged = [x.device != first or comm.device_group(x.device) is None for x in travelling]
        spread = [each.places for each in self.buckets]
        if odd := comm.differing(name, spread):
            comm.mismatch(f"the ranks' models lie on different devices in {name}()", odd)
        everyone = comm.report(name, lambda: staged)
        for each, flags in zip(travelling, zip(*everyone, strict=True), strict=True):
            each.is_staged = any(flags)
        self.digest = 1 + files.json_checksum(self.outline)
        with comm.agree(name) as changed:
            changed.flag = earlier is None or spread != [each.places for each in earlier.buckets]
        if earlier and not changed.flag:
            self.forecasts = earlier.forecasts

    def outline_in_full(self, prefix: str) -> None:
        """Adds the buffers, and the modes of the modules under `prefix`."""
        self.outline.update(layout.outline_of(self.scope.buffers))
        for key, each in self.scope.modules.items():
            if key.startswith(prefix):
                self.outline[key or "the model"] = f"in {'train' if each.training else 'eval'} mode"

    def fits(self, owners: Owners) -> bool:
        scope, is_alike = self.scope, self.threads == torch.get_num_threads()
        return is_alike and scope.is_current() and self.contents.is_current() and scope.fits(owners)

    @torch.no_grad()
    def set_gradients(self, sums: Found) -> None:
        """Each `.grad` is None before."""
        for at, parameter in self.whole.items():
            if (value := sums.get(at)) is not None:
                is_narrow = at in self._narrow
                parameter.grad = (
                    value.to(gradient_type(parameter) or value.dtype) if is_narrow else value
                )
        for at, shard in (each for piece in self.pieces for each in piece.shards.items()):
            if at in sums:
                shard.parameter.grad = shard.as_sharded(sums[at])


def compare_values(
    comm: Communicator, name: str, tensors: Mapping[str, Tensor], prefix: str, tolerance: float
) -> None:
    """Collective. Only those under `prefix`: a head's replicas off the root do not matter."""
    chosen = (each for each in tensors.items() if each[0].startswith(prefix))
    require_same_values(comm, name, chosen, tolerance)


def _refuse_other_shards(name: str, scope: Scope) -> None:
    shards = (each for unit in scope.sharding.units for each in unit.shards)
    known = {id(each.parameter) for each in shards if not each.is_nested}
    for key, each in scope.parameters.items():
        if fsdp.is_sharded(each) and id(each) not in known:
            raise ValueError(
                f"{name}() cannot train {key}, which is a DTensor, as under tensor parallelism: "
                "each rank runs micro-batches of its own. Shard the model with fully_shard alone"
            )
