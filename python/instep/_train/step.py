"""One global batch, as this rank's micro-batches."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from instep._comm.communicator import Agreement, Communicator
from instep._job import surviving
from instep._job.lookup import communicator_of
from instep._loading import for_trainers
from instep._loading.fetching import Batch
from instep._loading.passes import Loaded
from instep._loading.shares import MicroBatches
from instep._model.scope import Owners, Scope
from instep._support import checks, rng
from instep._train import totals
from instep._train.backward import NAME, backward_over
from instep._train.gradients import check_scaler
from instep._train.micro_batches import MicroBatch, Share
from instep._train.plan import Plan, compare_values
from instep._train.work import Work

if TYPE_CHECKING:
    from instep._train.steps import Steps

T = TypeVar("T")

_STEPS_BETWEEN_CHECKS = 100
_MOST_PLANS = 8


class Step:
    """What `Steps` yields. Iterating it gives this rank's `(ids, batch)` pairs, if it has any.

    Attributes:
        totals: After `backward`, the sums over the global batch of what was passed to `add`:
            numbers, or tensors on the CPU. A second call adds its names, and replaces equal ones.
    """

    def __init__(self, steps: "Steps", loaded: Loaded[MicroBatches]) -> None:
        self._steps, self._loaded, self._is_seen = steps, loaded, False
        self._calls = 0  # That have succeeded.
        self._work: Work | None = None
        self.totals: dict[str, Any] = {}

    @functools.cached_property
    def ids(self) -> Tensor:
        """The global batch's indices in the dataset, or its places in a stream."""
        return self._ids_at(self._loaded.span)

    def __iter__(self) -> Iterator[tuple[Tensor, Any]]:
        """Local."""
        if for_trainers.asks_for_batch_size(sys._getframe(1)):
            return iter([self.ids])  # type: ignore[list-item]
        if not self._loaded.of.is_trained:
            self._loaded.of.counted = self._loaded.number + 1
        own = (each for each in self._micro_batches() if not each.is_filler)
        return ((self._ids_at(each.places), each.batch.content) for each in own)

    def add(self, **values: Any) -> None:
        """Inside `loss_fn`: adds numbers or tensors to `totals`, in which each sample counts once.

        Raises:
            TypeError, ValueError: A value is bad, or no `loss_fn` of this step is running.
        """
        if self._work is None or self._work.added is None:
            raise ValueError("step.add() must be called inside that step's loss_fn")
        totals.add_to(self._work.added, values)

    def backward(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any], Any],
        scaler: "torch.amp.GradScaler | None" = None,
    ) -> float:
        """Backpropagates the global batch's mean loss. Collective.

        On every rank `.grad` grows by its gradient, in `model` and in whatever else `loss_fn` calls
        or trains. Under torch.no_grad() it only evaluates.

        Args:
            model: A module with the same values on every rank: plain, in DDP, or sharded by FSDP2.
            loss_fn: `loss_fn(batch)` runs one micro-batch. It returns `(sum, count)` of its losses,
                or their mean if that is over its samples. A transformers model's own loss is
                weighted by its labels.
            scaler: A GradScaler, by whose scale the gradient is multiplied.

        Returns:
            The loss, unscaled.

        Raises:
            TypeError, ValueError: An argument or a loss is bad; `loss_fn` makes a collective call,
                writes a parameter, or changes a buffer that has no rule; or the model has
                SyncBatchNorm, FSDP1 or tensor parallelism.
            RemoteError: Another rank had such an error or too little memory, or its dataset or
                `loss_fn` raised. `.grad` and the buffers are as before, and the group stays usable.
            MismatchError: The ranks differ in their step, their data or their model, or in the
                sharded layers that they run.

        Notes:
            - `.grad` stays None for a parameter that is frozen or unused. Tied and sparse
              parameters work. A total count of 0 gives a loss and gradient of 0.
            - Enter autocast around the call or inside `loss_fn`. 16-bit gradients are summed in
              float32. With `scaler`, go on with `scaler.step(optimizer)` and `scaler.update()`.
            - Each micro-batch starts from the step's buffers and attributes. BatchNorm updates its
              statistics once a step, and a number that each forward pass counts up moves once. A
              cache takes the first micro-batch's value. A torchmetrics metric adds up on its rank.
            - A second call on one step has new random draws.
            - A DDP wrapper is bypassed, with its communication hooks, and frees its buckets until
              it is used again. Gradient hooks run for each micro-batch.
            - Names, shapes, types and modes are compared at each step. At the first step of a pass
              and every 100, so are the data, the scale and some elements of each tensor; and only
              then does a write through `.data` show in a parameter or a large buffer. A refused
              write to one of those is not undone.
            - CUDA gradients stay on their GPU if the group has NCCL. Otherwise they go through CPU
              memory, as sparse ones always do.
        """

        def owners(_: object) -> Owners:
            checks.instance("model", model, nn.Module, "a torch.nn.Module")
            return ("", model), ("", checks.function("loss_fn", loss_fn))

        def attempt() -> tuple[float, totals.Added]:
            with self._working(NAME, owners, scaler, lambda x: x.new_sum("gradients")) as ready:
                work, total, scale = ready
                return backward_over(work, total, loss_fn, scale, self._steps._pacing)

        loss, added = surviving.recorded(attempt, is_step=True)
        self.totals.update(added)
        return loss

    @contextlib.contextmanager
    def _working(
        self,
        name: str,
        checked_owners: Callable[[Agreement], Owners],
        scaler: Any,
        equip: Callable[[Work], T],
    ) -> Iterator[tuple[Work, T, Callable[[Tensor], Tensor]]]:
        """Collective. While all ranks' plans still fit, opening it takes one agreement.

        `checked_owners` may add to that agreement, and `equip` takes the memory of sums.
        """
        current, number = self._loaded.of, self._loaded.number

        def made(plan: Plan, is_thorough: bool) -> tuple[Work, T, Any]:
            scale = check_scaler(scaler, plan.parameters)
            share = self._share(comm, interleaves=bool(plan.pieces))
            work = Work(name, share, plan, self._steps._work_settings(), is_thorough)
            return work, equip(work), scale

        with current.transaction(number):
            comm, ready = communicator_of(self._steps._group), None
            with comm.agree(name, grad=torch.is_grad_enabled(), scaler=scaler is not None) as call:
                owners = checked_owners(call)
                call.terms.update(epoch=current.epoch, step=number, call=self._calls)
                call.terms["samples"] = len(self._loaded.span)
                self._own_batches()
                key = (
                    name,
                    surviving.view_number(),
                    torch.is_grad_enabled(),
                    *(_kind_of(each) for _, each in owners),
                )
                plan = current.plans.pop(key, None)
                if plan and number % _STEPS_BETWEEN_CHECKS and plan.fits(owners):
                    ready, call.count = made(plan, False), plan.digest
            if ready is None or call.count != plan.digest * comm.size:
                ready = None
                plan, is_thorough = self._renewed(comm, name, owners, plan, scaler)
                with comm.agree(name):
                    ready = made(plan, is_thorough)
            elif surviving.has_had_joins():  # What `state` lacks may show only many steps later.
                compare_values(comm, name, plan.scope.parameters, owners[0][0], tolerance=0)
            try:
                self._work = ready[0]
                with ready[0], rng.kept(plan.scope.devices), plan.scope.generators.kept():
                    yield ready
            finally:
                self._work = None
            self._calls += 1
            current.plans[key] = plan
            if len(current.plans) > _MOST_PLANS:
                del current.plans[next(iter(current.plans))]

    def _renewed(
        self, comm: Communicator, name: str, owners: Owners, earlier: Plan | None, scaler: Any
    ) -> tuple[Plan, bool]:
        """Collective. Now and then it is thorough: it walks anew, and compares data and values."""
        is_due = not self._loaded.number % _STEPS_BETWEEN_CHECKS
        with comm.agree(name) as thorough:
            thorough.flag = is_due or earlier is None or not earlier.scope.fits(owners)
        with comm.agree(name):
            if earlier is None or thorough.flag:
                scope = Scope(owners)
            else:
                (scope := earlier.scope).renew()
        scope.keep_common(comm, name)
        prefix = owners[0][0]
        with comm.agree(name):
            plan = Plan(comm, name, scope, self._steps._merge)
            plan.outline_in_full(prefix)
        plan.settle(comm, name, earlier)
        self._steps._agree_on_threads(comm, name)
        if thorough.flag:
            self._steps._check(self._loaded.of)
            compare_values(comm, name, scope.parameters | scope.buffers, prefix, tolerance=0)
            with comm.agree(name) as call:
                check_scaler(scaler, plan.parameters)
                call.terms["scale"] = scaler and scaler.get_scale()
        return plan, thorough.flag

    def _share(self, comm: Communicator, interleaves: bool) -> Share:
        self._steps._interleaves = interleaves
        self._loaded = loaded = self._steps._dealt_again(self._loaded)
        span, deal, own = loaded.span, loaded.deal, self._micro_batches()
        head_seed = self._seeds("head").at(loaded.of.epoch, span.start)
        counts = deal.chain_counts(span)
        return Share(comm, counts, deal.count(span), deal.chain, len(span), own, head_seed)

    def _seeds(self, purpose: str) -> rng.Seeds:
        return rng.Seeds(self._steps._seed, f"{purpose} {self._calls}" if self._calls else purpose)

    def _micro_batches(self) -> list[MicroBatch]:
        span, deal, epoch = self._loaded.span, self._loaded.deal, self._loaded.of.epoch
        seeds, count = self._seeds("model"), deal.count(span)
        return [
            MicroBatch(
                batch,
                places,
                seeds.at(epoch, places[0]),
                number,
                ends_chain=(number + 1) % deal.chain == 0 or number + 1 == count,
                is_filler=number >= count,
                announce=functools.partial(self._announce, places),
            )
            for batch, places, number in zip(
                self._own_batches(), deal(span), deal.numbers(span), strict=True
            )
        ]

    def _announce(self, places: Sequence[int], is_running: bool) -> None:
        ids = (lambda: self._ids_at(places).tolist()) if is_running else None
        surviving.at_work(self._loaded.of.epoch, ids)

    def _own_batches(self) -> list[Batch]:
        """An error of the dataset waits for a collective call, which tells the other ranks."""
        self._is_seen = True
        if isinstance(self._loaded.batches, Exception):
            raise self._loaded.batches
        return self._loaded.batches

    def _raise_unseen_error(self) -> None:
        if not self._is_seen:
            self._own_batches()

    def _ids_at(self, places: Sequence[int]) -> Tensor:
        whole = self._loaded.whole
        indices = list(places) if whole is None else whole.indices(places)
        return torch.tensor(indices, dtype=torch.int64, device="cpu")


def _kind_of(owner: Any) -> Any:
    """Alike for the functions that one line makes anew at each step."""
    if isinstance(owner, nn.Module):
        return id(owner)
    function = getattr(owner, "func", owner)
    return getattr(function, "__code__", type(function))
