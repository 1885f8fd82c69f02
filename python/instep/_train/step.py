"""One global batch, as this rank's micro-batches."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from instep._comm.communicator import Communicator
from instep._comm.pool import Pool
from instep._job.lookup import Group, communicator_of
from instep._loading.fetching import Batch
from instep._loading.passes import Loaded
from instep._loading.position import Pass
from instep._loading.shares import MicroBatches
from instep._model import layout
from instep._model.comparison import require_same_values
from instep._support import checks, rng
from instep._train.backward import NAME, backward_over
from instep._train.gradients import check_scaler
from instep._train.micro_batches import MicroBatch, Share

_STEPS_BETWEEN_CHECKS = 100


class Step:
    """What `Steps` yields. Iterating it gives this rank's `(ids, batch)` pairs, if it has any."""

    def __init__(
        self,
        loaded: Loaded[MicroBatches],
        seed: int,
        group: Group,
        check: Callable[[Pass], None],
        pool: Pool,
    ) -> None:
        self._loaded, self._seed, self._group, self._check_pass = loaded, seed, group, check
        self._pool, self._is_seen = pool, False

    @functools.cached_property
    def ids(self) -> Tensor:
        """The global batch's indices in the dataset, or its places in a stream."""
        return self._ids_at(self._loaded.span)

    def __iter__(self) -> Iterator[tuple[Tensor, Any]]:
        """Local."""
        if not self._loaded.of.is_trained:
            self._loaded.of.counted = self._loaded.number + 1
        return ((self._ids_at(each.places), each.batch.content) for each in self._micro_batches())

    def backward(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any], Any],
        scaler: "torch.amp.GradScaler | None" = None,
    ) -> float:
        """Backpropagates the global batch's mean loss. Collective.

        On every rank `.grad` grows by its gradient. Each micro-batch starts from the same buffers;
        a float buffer then moves by the weighted mean of their changes, and any other takes the
        first one's value. Under torch.no_grad() it only evaluates.

        Args:
            model: A module, plain or in DDP, with the same values on every rank. It holds all
                parameters that are trained.
            loss_fn: `loss_fn(batch)` calls `model` on one micro-batch, and returns the mean of its
                samples' losses, or `(sum, count)`. It makes no collective calls.
            scaler: A GradScaler, by whose scale the gradient is multiplied.

        Returns:
            The loss, unscaled.

        Raises:
            TypeError, ValueError: An argument or a loss is bad, or the model has FSDP or
                SyncBatchNorm.
            RemoteError: Another rank had such an error or too little memory, or its dataset or
                `loss_fn` raised. `.grad` and the buffers are as before, and the group stays usable.
            MismatchError: The ranks differ in their step, their data or their model.

        Notes:
            - `.grad` stays None for a parameter that is frozen or unused. Tied and sparse
              parameters work. A total count of 0 gives a loss and gradient of 0.
            - Enter autocast around the call or inside `loss_fn`. 16-bit gradients are summed in
              float32. With `scaler`, go on with `scaler.step(optimizer)` and `scaler.update()`.
            - BatchNorm updates its statistics once a step. A buffer whose shape changes takes the
              first micro-batch's value.
            - A DDP wrapper is bypassed, with its communication hooks. Gradient hooks run for each
              micro-batch.
            - Plain attributes, and generators other than the global ones, follow the rank's own
              micro-batches. A trained parameter outside `model` is not summed, and gets a warning.
            - The tensors' names, shapes and types are compared at each step. The data, the scale,
              and some elements of each tensor are compared at the first step of a pass, and every
              100.
            - CUDA gradients stay on their GPU if the group has NCCL. Otherwise they go through CPU
              memory, as sparse ones always do.
        """
        with self._transaction():
            return self._backward(model, loss_fn, scaler)

    def _transaction(self) -> contextlib.AbstractContextManager[None]:
        return self._loaded.of.transaction(self._loaded.number)

    def _backward(self, model: nn.Module, loss_fn: Callable[[Any], Any], scaler: Any) -> float:
        comm = communicator_of(self._group)
        with comm.agree(NAME, grad=torch.is_grad_enabled(), scaler=scaler is not None):
            checks.instance("model", model, nn.Module, "a torch.nn.Module")
            checks.function("loss_fn", loss_fn)
            layout.refuse_communicating(NAME, model)
            outline = layout.outline_of(model, in_full=True)
            parameters: list[Tensor] = [each for each in model.parameters() if each.requires_grad]
            scale = check_scaler(scaler, parameters)
        layout.require_same_outline(comm, NAME, outline)
        is_thorough = self._compare(comm, NAME, model, scaler)
        return backward_over(self._share(comm), model, parameters, loss_fn, scale, is_thorough)

    def _compare(self, comm: Communicator, name: str, model: nn.Module, scaler: Any) -> bool:
        """Collective. Now and then it also compares data and replicas, and says whether it has."""
        current, number = self._loaded.of, self._loaded.number
        with comm.agree(
            name, epoch=current.epoch, step=number, samples=len(self._loaded.span)
        ) as due:
            self._own_batches()
            due.flag = id(model) not in current.checked_models or not number % _STEPS_BETWEEN_CHECKS
        if due.flag:
            self._check_pass(current)
            tensors = itertools.chain(model.named_parameters(), model.named_buffers())
            require_same_values(comm, name, tensors, tolerance=0)
            with comm.agree(name, scale=scaler and scaler.get_scale()):
                current.checked_models |= {id(model)}
        return due.flag

    def _share(self, comm: Communicator) -> Share:
        span, deal = self._loaded.span, self._loaded.deal
        counts = [len(deal.numbers(span, rank)) for rank in range(comm.size)]
        head_seed = rng.Seeds(self._seed, "head").at(self._loaded.of.epoch, span.start)
        return Share(comm, counts, len(span), self._micro_batches(), head_seed, self._pool)

    def _micro_batches(self) -> list[MicroBatch]:
        span, epoch = self._loaded.span, self._loaded.of.epoch
        seeds = rng.Seeds(self._seed, "model")
        return [
            MicroBatch(batch, places, seeds.at(epoch, places[0]), places[0] == span.start)
            for batch, places in zip(self._own_batches(), self._loaded.deal(span), strict=True)
        ]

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
