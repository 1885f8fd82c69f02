"""One call on a step: runs a callback on this rank's micro-batches, and takes what each leaves."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from instep._comm.pool import Pool
from instep._job.callbacks import without_collectives
from instep._model.changes import Changes
from instep._model.ddp import without_ddp
from instep._model.merging import Merging, Values
from instep._model.snapshot import Attributes
from instep._model.state import State, name_of
from instep._support import rng
from instep._torch import reducer
from instep._torch.determinism import deterministic
from instep._train import totals
from instep._train.gradients import NewGradients, take_gradients
from instep._train.micro_batches import MicroBatch, Share
from instep._train.pairwise_sum import Found, PairwiseSum, Sum
from instep._train.plan import Plan
from instep._train.rerun import Log
from instep._train.sharded_sum import ShardedSum
from instep._train.strangers import Strangers

_ALTERNATIVE = (
    "For a metric, call step.add(...) there and read step.totals afterwards; for a buffer, use "
    "merge=; for a loss over all ranks' embeddings, use instep.global_step"
)


class Settings(NamedTuple):
    threads: int | None
    """None without `deterministic`."""
    check: bool
    pool: Pool


class Outcome(NamedTuple):
    """Of one micro-batch, beside its terms of the sum."""

    number: int
    loss: Any
    values: Values
    added: totals.Added


class Work:
    """An exception in its block leaves the modules and `.grad` as they were."""

    def __init__(
        self, name: str, share: Share, plan: Plan, settings: Settings, is_thorough: bool
    ) -> None:
        self.name, self.share, self.plan, self.is_thorough = name, share, plan, is_thorough
        self._settings, self.is_deterministic = settings, settings.threads is not None
        self.gradients = NewGradients(plan.parameters)
        self.strangers = Strangers(plan.scope, share.comm.size == 1) if is_thorough else None
        self.outcomes: list[Outcome] = []
        self.added: totals.Added | None = None
        """While the callback runs."""
        self._log = Log() if settings.check else None
        self._number, self._drops, self.is_repeating = 0, False, False

    def __enter__(self) -> "Work":
        scope, threads = self.plan.scope, self._settings.threads
        for each in self.plan.wrappers:
            reducer.release(each)
        with contextlib.ExitStack() as stack:
            stack.enter_context(without_ddp(self.plan.wrappers))
            stack.enter_context(self.gradients)
            stack.push(self._undo)
            stack.callback(scope.sharding.reset)
            stack.enter_context(deterministic(threads) if threads else contextlib.nullcontext())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    @functools.cached_property
    def changes(self) -> Changes:
        return Changes(self.plan.scope, self.plan.contents, self.plan.merge, self.is_thorough)

    @functools.cached_property
    def merging(self) -> Merging:
        return Merging(self.changes)

    def new_sum(self, purpose: str, root: int | None = None) -> Sum:
        """With a term for each chain, or only the `root`'s."""
        plan, share = self.plan, self.share
        counts = [int(rank == root) for rank in range(share.comm.size)]
        forecast, pool = plan.forecasts[purpose], self._settings.pool
        if plan.pieces and root is None:
            parts = plan.scope.sharding, plan.pieces, plan.buckets
            return ShardedSum(share, self.name, *parts, self._accepted, pool)
        counts = share.counts if root is None else counts
        return PairwiseSum(share.comm, self.name, counts, plan.buckets, forecast, pool)

    @contextlib.contextmanager
    def running(self, total: Sum, callback: str) -> Iterator[None]:
        """Collective. Around all micro-batches."""
        with total.running(), contextlib.ExitStack() as stack:
            stack.enter_context(without_collectives(callback, _ALTERNATIVE))
            if self.strangers:
                stack.enter_context(self.plan.scope.strangers(self.strangers.meet))
            for at in total.hooked if torch.is_grad_enabled() else ():
                if (leaf := self.plan.whole.get(at)) is not None:
                    hook = functools.partial(self._take_one, total, at)
                    stack.enter_context(leaf.register_post_accumulate_grad_hook(hook))
            yield

    def seed(self, seed: int) -> None:
        rng.seed_all(seed, self.plan.scope.devices)
        self.plan.scope.generators.seed(seed)

    def call(self, fn: Callable[[Any], Any], each: MicroBatch, batch: Any) -> Any:
        self._number, self.added = each.number, {}
        self.seed(each.seed)
        return self.changes.forward(fn, batch)

    def note(self, what: str, value: Any) -> None:
        if self._log:
            self._log.note(self._number, what, value)

    def take_gradients(self, total: Sum) -> None:
        if found := self._accepted(take_gradients(self.plan.whole)):
            total.put(found)

    def take_changes(self, total: Sum, each: MicroBatch, loss: Any, restores: bool) -> None:
        """Unless it `restores`, the next thing must be `settle`."""
        weight = len(each.places) / self.share.samples
        terms, values = self.merging.take(weight, each.number == 0, restores or bool(self._log))
        added, self.added = self.added or {}, None
        if self._log:
            self.note("what it passes to step.add", added)
            self.note("its change of the buffers", terms)
            for key, value in values.items():
                self.note(name_of(key) if isinstance(key, tuple) else "a buffer", value.value)
        if not self._drops:
            total.put(dict(zip(self.plan.change_places, terms, strict=True)))
            self.outcomes.append(Outcome(each.number, loss, values, added))

    def each_micro_batch(self, total: Sum, run: Callable[[MicroBatch], None]) -> None:
        """Calls `run` for each; with `check`, then once more, backwards, for nothing."""
        self.merging = self.merging  # An idle rank makes it here too, where a failure is shared.
        for each in self.share.micro_batches:
            with self._dropping() if each.is_filler else contextlib.nullcontext():
                each.announce(True)
                run(each)
                each.announce(False)
            total.advance(each.ends_chain)
        if first := self._log:
            self.require_no_other_change()  # Which names its cause.
            self._log, self.is_repeating = Log(), True
            with self._dropping():
                for each in reversed(self.share.micro_batches):
                    run(each)
            first.require_same(self._log)
            self._log, self.is_repeating = None, False

    def require_no_other_change(self) -> None:
        """On a GPU it makes the CPU wait."""
        self.changes.require_same_weights()
        self.changes.require_same_buffers()

    def settle(self, sums: Found, everyones: Sequence[Outcome]) -> None:
        """Applies the changes. `everyones` are in order."""
        changes = [sums.pop(at, None) for at in self.plan.change_places]
        self.merging.apply(changes, (each.values for each in everyones))

    @contextlib.contextmanager
    def _dropping(self) -> Iterator[None]:
        state = State(self.plan.contents)
        attributes = Attributes(list(self.plan.scope.modules.values()))
        self._drops = True
        try:
            yield
        finally:
            self._drops = False
            attributes.restore()
            state.restore()

    def _accepted(self, found: Found) -> Found:
        for at, value in found.items() if self._log else ():
            self.note(f"the gradient of {self.plan.names[at]}", value)
        return {} if self._drops else found

    def _take_one(self, total: Sum, at: int, leaf: Tensor) -> None:
        if found := self._accepted(take_gradients({at: leaf})):
            total.put(found)

    def _undo(self, failure: type[BaseException] | None, *_: Any) -> None:
        if failure and "changes" in vars(self):
            self.changes.state.restore()


def in_order(everyones: Sequence[Sequence[Outcome]]) -> list[Outcome]:
    return sorted((each for own in everyones for each in own), key=lambda each: each.number)
