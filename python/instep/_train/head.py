"""The loss over all ranks' embeddings, which one rank computes."""

import contextlib
from typing import Any

import torch

from instep._model import merging
from instep._model.changes import Changes
from instep._model.state import Contents
from instep._torch import fsdp
from instep._torch.autograd import leaves_of
from instep._train import gradients
from instep._train.encoder_passes import OnBatches, OnStep
from instep._train.encoding import NAME
from instep._train.gradients import Scale
from instep._train.junction import Junction
from instep._train.pairwise_sum import Found


class HeadRun:
    """The root computes the loss. The others then get its result, gradients and changes."""

    _changes: Changes

    def __init__(
        self, passes: OnStep | OnBatches, junction: Junction, undo: contextlib.ExitStack
    ) -> None:
        self._passes, self._work, self._junction, self._undo = passes, passes.work, junction, undo

    def share(self, root: int, head_loss: Any, scale: Scale) -> tuple[Any, list[Any], Found]:
        """Collective. The result, the outputs that have a gradient, and the head's gradients."""
        work, total, result = self._work, self._passes.head_sum, None
        comm, scope = work.share.comm, work.plan.scope

        def report() -> tuple[Any, Any]:
            note = total.note()
            if comm.rank != root:
                return note, None
            changed = merging.differences(self._changes) if comm.size > 1 else {}
            return note, (result, self._junction.reached, changed, work.added or {})

        with total.running(), contextlib.ExitStack() as stack:
            self._passes.settle()  # Here its failure is shared without an agreement of its own.
            contents = Contents(scope.modules, copies_all=True)
            self._changes = Changes(scope, contents, work.plan.merge, work.is_thorough)
            self._undo.callback(self._changes.state.restore)
            if comm.rank == root:
                for unit in scope.sharding.units:
                    stack.enter_context(unit.before_gathering(_refuse_shards))
                self._passes.seed_head()
                work.added = {}
                result = self._backward(head_loss(self._junction.take_embeddings()), scale)
                total.put(gradients.take_gradients(work.plan.whole))
                total.advance(ends_term=True)
        notes, reports = zip(*comm.report(NAME, report), strict=True)
        (result, reached, changed, added), sums = reports[root], total.finish(notes)
        self._passes.added.append(added)
        if changed:
            with comm.agree(NAME):
                for key, value in changed.items() if comm.rank != root else ():
                    merging.adopt(contents, key, value)
        return result, reached, sums

    def last_note(self) -> Any:
        note = self._passes.sum.note()
        if self._passes.is_strict:
            self._changes.require_same_weights()
        if self._work.strangers:
            self._work.strangers.refuse()
        return note

    def _backward(self, result: Any, scale: Scale) -> Any:
        has_extras = isinstance(result, (tuple, list)) and len(result) == 2
        wanted = "a scalar tensor or (scalar, extras)"
        loss = gradients.check_loss("head_loss", wanted, result[0] if has_extras else result)
        if torch.is_grad_enabled():
            if not loss.requires_grad:
                raise gradients.nothing_to_train(NAME)
            if any(map(fsdp.is_sharded, leaves_of([loss]))):
                _refuse_shards()
            self._work.gradients.watch([loss])  # A head on the root alone is undone on failure too.
            gradients.backward([scale(loss)])
        value = float(loss.item())
        return (value, result[1]) if has_extras else value


def _refuse_shards() -> None:
    raise ValueError(
        "head_loss runs on one rank, so it cannot use what FSDP has sharded. Keep the head out of "
        "fully_shard, as with its ignored_params"
    )
