"""The two ways to run an encoder: on the micro-batches of a step, or on a rank's own batches."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from instep._model import rules
from instep._model.buffers import copy_buffers_from
from instep._model.snapshot import Attributes
from instep._model.state import Contents, State, name_of
from instep._ops.row_plan import Dealt, Offer, check_ids
from instep._support.rng import RandomState
from instep._train import totals
from instep._train.encoding import NAME, Encoder, Encoding, Outputs, Rows, tensors_in
from instep._train.micro_batches import MicroBatch
from instep._train.step import Step
from instep._train.work import Work, in_order


class _Passes:
    """Making one is local, and takes the memory of its sums. Its methods are collective."""

    initial: State | None = None

    def __init__(self, work: Work, encoder: Encoder, recompute: bool, root: int) -> None:
        self.work, self._encoder, self._root, self._comm = work, encoder, root, work.share.comm
        self.encoding = Encoding(work, recompute)
        self.sum = work.new_sum("gradients")
        # Apart, because the root's place among the terms would depend on the number of ranks.
        self.head_sum = work.new_sum("head", root)
        self.added: list[totals.Added] = []

    def dealt(self, offers: Sequence[Offer | None]) -> Dealt | None:
        """Local."""
        return None

    def settle(self) -> None:
        """Local. Applies what the forward passes have changed in the modules."""

    def seed_head(self) -> None:
        """Local."""

    def undo(self) -> None:
        """Local."""
        if self.initial:
            self.initial.restore()

    @contextlib.contextmanager
    def _replaying(self) -> Iterator[None]:
        """What the block changes in the modules is dropped."""
        with contextlib.ExitStack() as stack:
            if self.initial:
                stack.callback(State(self.initial.contents).restore)
                stack.callback(Attributes(list(self.work.plan.scope.modules.values())).restore)
            yield


class OnStep(_Passes):
    """Each micro-batch starts from the step's modules, so the bits depend on no rank's share."""

    is_strict = True

    def __init__(
        self, work: Work, encoder: Encoder, recompute: bool, root: int, step: Step
    ) -> None:
        super().__init__(work, encoder, recompute, root)
        self._changes, self._step = work.new_sum("changes"), step

    def forward(self, advance: Callable[[], None]) -> list[Outputs]:
        work, encoding = self.work, self.encoding

        def run(each: MicroBatch) -> None:
            if not encoding.recomputes and torch.is_grad_enabled():
                work.merging.lend_copies()
            encoder, inputs = functools.partial(work.call, self._encoder, each), each.batch.content
            if work.is_repeating:
                encoding.run(encoder, inputs)
            else:
                ids = self._step._ids_at(each.places)
                encoding.add(encoder, ids, inputs, lasts=True, counts=not each.is_filler)
                advance()
            work.take_changes(self._changes, each, None, restores=True)

        def report() -> Any:
            note = self._changes.note()
            work.require_no_other_change()
            first = self._step._loaded.span.start
            own = (each.places for each in work.share.micro_batches if not each.is_filler)
            runs = [(each[0] - first, each[-1] + 1 - first) for each in own]
            return note, work.outcomes, encoding.join(), runs

        with work.running(self._changes, "the encoder"):
            work.each_micro_batch(self._changes, run)
        notes, outcomes, outputs, self._runs = zip(*self._comm.report(NAME, report), strict=True)
        self._sums, self._everyones = self._changes.finish(notes), in_order(outcomes)
        self.initial, self.added = work.changes.state, [each.added for each in self._everyones]
        return list(outputs)

    def dealt(self, offers: Sequence[Offer | None]) -> Dealt:
        return Dealt(offers, self._runs, lambda: self._step.ids)

    def settle(self) -> None:
        self.work.plan.scope.sharding.reset()
        self.work.settle(self._sums, self._everyones)
        self._sums.clear()

    def seed_head(self) -> None:
        self.work.seed(self.work.share.head_seed)

    def backward(self, gradients: Rows) -> None:
        work = self.work

        def run(each: MicroBatch) -> None:
            number, part = next(parts, (0, None))
            if not part:
                return
            work.changes.state.restore()  # A checkpointed layer runs again in any case.
            if each is work.share.micro_batches[-1]:
                self.sum.expect_last()
            # Copies, since a kernel may round differently at another alignment.
            own = {path: rows.clone() for path, rows in part.items()}
            self.encoding.backward_one(
                functools.partial(work.call, self._encoder, each), number, own
            )
            work.take_gradients(self.sum)

        with work.running(self.sum, "the encoder"), self._replaying():
            parts = enumerate(self.encoding.by_batch(gradients))
            work.each_micro_batch(self.sum, run)


class OnBatches(_Passes):
    """Each batch meets what the one before has left. A rank's gradient is one term."""

    def __init__(
        self, work: Work, encoder: Encoder, recompute: bool, root: int, batches: Iterable[Any]
    ) -> None:
        super().__init__(work, encoder, recompute, root)
        self._batches, self.is_strict = batches, self._comm.size > 1
        self._devices = set(work.plan.scope.devices)
        self._draws: list[tuple[RandomState, list[Any]]] = []

    def forward(self, advance: Callable[[], None]) -> list[Outputs]:
        outputs: list[Outputs] = self._comm.report(NAME, lambda: self._encode_all(advance))
        givers = [rank for rank, each in enumerate(outputs) if each.offers] or [self._root]
        modules = list(self.work.plan.scope.modules.items())
        own = [each for name, each in modules if name.startswith("encoder")]
        copy_buffers_from(self._comm, NAME, own, self._root if self._root in givers else givers[0])
        rest = [each for name, each in modules if not name.startswith("encoder")]
        copy_buffers_from(self._comm, NAME, rest, self._root)
        return outputs

    def backward(self, gradients: Rows) -> None:
        with self.work.running(self.sum, "the encoder"), self._replaying():
            parts = self.encoding.by_batch(gradients) if gradients else []
            if parts and self.encoding.recomputes:
                self._replay(parts)
            elif parts:
                self.encoding.backward_all(parts)
                self.work.take_gradients(self.sum)
            self.sum.advance(ends_term=True)

    def _encode_all(self, advance: Callable[[], None]) -> Outputs:
        work, lasts = self.work, isinstance(self._batches, Sequence)
        self.initial = State(Contents(work.plan.scope.modules, copies_all=True))
        encoder = functools.partial(work.changes.forward, self._encoder)
        for batch in self._batches:
            if not isinstance(batch, (tuple, list)) or len(batch) != 2 or batch[0] is None:
                raise TypeError("each item of batches must be a pair (ids, inputs)")
            if len(ids := check_ids(batch[0])):
                self._note_draws(batch[1])
                fn = encoder if self.is_strict else self._encoder
                self.encoding.add(fn, ids, batch[1], lasts=lasts, counts=True)
            advance()
        if self.is_strict:  # One rank's counts and queues cannot stand for all.
            for key, rule in work.changes.replaced().items():
                if rule in (rules.ONCE, rules.UNRULED):
                    raise rules.needs_rule(name_of(key))
            work.require_no_other_change()
        return self.encoding.join()

    def _note_draws(self, inputs: Any) -> None:
        if self.encoding.recomputes:
            self._devices |= {tensor.device for tensor in tensors_in(inputs)}
            self._draws.append(self._present_draws())
            if any(device.type != "cpu" for device in self._devices):
                # cuDNN's RNN dropout has a state of its own, which only this seeds anew.
                self._draws[-1][0].restore()

    def _present_draws(self) -> tuple[RandomState, list[Any]]:
        return RandomState(self._devices), self.work.plan.scope.generators.states()

    def _replay(self, parts: list[Rows]) -> None:
        """From the same state and in the same order, each batch meets what it met before."""
        assert self.initial is not None
        generators, (now, objects_now) = self.work.plan.scope.generators, self._present_draws()
        self.initial.restore()
        try:
            for number, (part, (draws, objects)) in enumerate(zip(parts, self._draws, strict=True)):
                draws.restore()
                generators.restore(objects)
                self.encoding.backward_one(self._encoder, number, part)
                self.work.take_gradients(self.sum)
                self.sum.advance(ends_term=False)
        finally:
            now.restore()
            generators.restore(objects_now)
