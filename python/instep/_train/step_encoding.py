"""The encoder's passes over the micro-batches of a step, whose bits depend on no rank's share."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from instep._comm.communicator import Communicator
from instep._model.buffer_changes import BufferChanges
from instep._model.buffers import SavedBuffers
from instep._model.slots import gradient_slots
from instep._support import rng
from instep._train.encoding import NAME, Encoding, Rows
from instep._train.gradients import NewGradients, set_gradients, take_gradients
from instep._train.micro_batches import Share
from instep._train.pairwise_sum import add_terms


class StepEncoding(Encoding):
    def __init__(
        self,
        encoder: nn.Module,
        gradients: NewGradients,
        recompute: bool,
        share: Share,
        parameters: list[Tensor],
        root: int,
    ) -> None:
        super().__init__(encoder, gradients, recompute)
        self._share, self._parameters = share, parameters
        slots, comm = gradient_slots(parameters), share.comm
        self._sum = share.new_sum(NAME, slots)
        # Apart, because the root's place among the terms would depend on the number of ranks.
        counts = [int(rank == root) for rank in range(comm.size)]
        self._head_sum = share.new_sum(NAME, slots, counts)

    def forward(
        self, batches: Iterable[Any], advance: Callable[[], None]
    ) -> tuple[Rows, Tensor | None]:
        self._buffers = BufferChanges(self._encoder)
        self._buffer_sum = self._share.new_sum(NAME, self._buffers.slots)
        with self._buffers, rng.kept(self._devices):
            return super().forward(list(batches), advance)

    def settle_buffers(self) -> None:
        sums, comm = self._buffer_sum.finish(), self._share.comm
        replaced = comm.broadcast(NAME, self._buffers.replaced)
        with comm.agree(NAME):
            self._buffers.apply(sums, replaced)

    @contextlib.contextmanager
    def around_head(self) -> Iterator[None]:
        with rng.kept(self._devices):
            rng.seed_all(self._share.head_seed, self._devices)
            yield
        self._head_sum.add(take_gradients(self._parameters))

    def backward(self, gradients: Rows, initial: SavedBuffers) -> None:
        settled = SavedBuffers(self._encoder) if self._recompute else None
        with rng.kept(self._devices):
            for number, part in enumerate(self._by_batch(gradients)):
                if settled:
                    self._buffers.restore()
                # Copies, since a kernel may round differently at another alignment.
                self._backward_one(number, {path: each.clone() for path, each in part.items()})
                self._sum.add(take_gradients(self._parameters))
        if settled:
            settled.restore()

    def sum_gradients(self, comm: Communicator, parameters: list[Tensor]) -> None:
        sums, of_head = self._sum.finish(), self._head_sum.finish()
        with comm.agree(NAME), torch.no_grad():
            add_terms(sums, of_head)
            set_gradients(parameters, sums)

    def _encode(self, inputs: Any, count: int, inputs_last: bool) -> Rows:
        micro_batch = self._share.micro_batches[len(self._outputs)]
        rng.seed_all(micro_batch.seed, self._devices)
        if not self._recompute and torch.is_grad_enabled():
            self._buffers.lend_copies()
        outputs = super()._encode(inputs, count, inputs_last)
        changes = self._buffers.take(self._share.weight(micro_batch), micro_batch.is_first)
        self._buffer_sum.add(changes)
        return outputs
