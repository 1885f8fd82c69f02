"""One rank's passes of the encoder over its batches: forward first, backward much later."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from instep import _core
from instep._comm.communicator import Communicator
from instep._comm.pool import Pool
from instep._model.buffers import SavedBuffers
from instep._model.layout import devices_of
from instep._model.slots import gradient_slots
from instep._ops.row_plan import RowType, check_ids, check_rows
from instep._support.rng import RandomState
from instep._torch import pytree
from instep._torch.pytree import Path, tree_leaves, tree_map_only
from instep._train.gradients import NewGradients, backward, set_gradients, take_gradients
from instep._train.heap import HeapTrimmer
from instep._train.pairwise_sum import PairwiseSum

NAME = "global_step"

# Of the norm of a batch's embeddings. Far above what the order of a GPU's atomic additions causes.
_REPLAY_TOLERANCE = 0.05

Rows = dict[Path, Tensor]
"""Each of the encoder's outputs, or its gradient, by its place in the tuple or dict."""


class _Recording(NamedTuple):
    inputs: Any
    random_state: RandomState


class Encoding:
    """With `recompute` it keeps each batch's inputs and random state, and otherwise its graph."""

    def __init__(self, encoder: nn.Module, gradients: NewGradients, recompute: bool) -> None:
        self._encoder, self._gradients = encoder, gradients
        self._recompute = recompute and torch.is_grad_enabled()
        self._devices = devices_of(encoder)
        self._outputs: list[Rows] = []
        self._recordings: list[_Recording] = []
        self._lengths: list[int] = []
        self._trim_heap = HeapTrimmer()
        self.live: set[Path] = set()
        """The outputs that require grad."""
        self.build: Callable[[Mapping[Path, Any]], Any] | None = None
        """Puts Rows into the encoder's own structure."""

    def forward(
        self, batches: Iterable[Any], advance: Callable[[], None]
    ) -> tuple[Rows, Tensor | None]:
        """This rank's embeddings, cut off from the encoder, and their ids."""
        all_ids: list[Tensor] = []
        for batch in batches:
            if not isinstance(batch, (tuple, list)) or len(batch) != 2 or batch[0] is None:
                raise TypeError("each item of batches must be a pair (ids, inputs)")
            ids = check_ids(batch[0])
            if len(ids):
                self._outputs.append(
                    self._encode(batch[1], len(ids), isinstance(batches, Sequence))
                )
                all_ids.append(ids.clone())  # An iterator may fill the same tensor again.
            self._trim_heap()
            advance()
        if not all_ids:
            return {}, None
        self._lengths = [len(ids) for ids in all_ids]
        rows = {
            path: torch.cat([output[path].detach() for output in self._outputs])
            for path in self._outputs[0]
        }
        if self._recompute:
            self._outputs = self._by_batch(rows)
        return rows, torch.cat(all_ids)

    def settle_buffers(self) -> None:
        """Collective, after `forward`. Here there is nothing to do: the root's will count."""

    def around_head(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def backward(self, gradients: Rows, initial: SavedBuffers) -> None:
        """`gradients` are those of this rank's embeddings; `initial` is from before `forward`."""
        if not self.live:
            return
        parts = self._by_batch(gradients)
        if not self._recompute:
            _backward(list(zip(self._outputs, parts, strict=True)))
            return
        random_state, buffers = RandomState(self._devices), SavedBuffers(self._encoder)
        # From the same buffers and in the same order, each batch meets what it met the first time.
        initial.restore()
        try:
            for number, part in enumerate(parts):
                self._backward_one(number, part)
        finally:
            random_state.restore()
        buffers.restore()

    def sum_gradients(self, comm: Communicator, parameters: list[Tensor]) -> None:
        """Collective. Each rank's gradient is one term."""
        if comm.size == 1:
            return
        with comm.agree(NAME):
            slots, pool = gradient_slots(parameters), Pool(_core.pool_of(comm.core))
            total = PairwiseSum(comm, NAME, [1] * comm.size, slots, pool)
            total.add(take_gradients(parameters))
        sums = total.finish()
        with comm.agree(NAME):
            set_gradients(parameters, sums)

    def _by_batch(self, rows: Rows) -> list[Rows]:
        split = {path: each.split(self._lengths) for path, each in rows.items()}
        return [{path: split[path][at] for path in rows} for at in range(len(self._lengths))]

    def _encode(self, inputs: Any, count: int, inputs_last: bool) -> Rows:
        tensors = _tensors_in(inputs)
        self._gradients.watch(tensors)
        if self._recompute:
            # The encoder may change its inputs in place, and an iterator may reuse their memory.
            # If they last anyway, as in a list, the copy need not.
            copy = tree_map_only(Tensor, Tensor.clone, inputs)
            inputs, kept = (copy, inputs) if inputs_last else (inputs, copy)
            self._devices |= {tensor.device for tensor in tensors}
            self._recordings.append(_Recording(kept, random_state := RandomState(self._devices)))
            if any(device.type != "cpu" for device in self._devices):
                # cuDNN's RNN dropout has a state of its own, which only this seeds anew.
                random_state.restore()
        # Even a pass that is repeated records its graph: under no_grad some layers take other
        # kernels, and autocast caches weights that have no gradient.
        outputs = self._run(inputs)
        for each in outputs.values():
            if len(each) != count:
                raise ValueError(
                    f"the encoder returned {len(each)} rows for a batch of {count} ids"
                )
        if self._outputs and _types_of(outputs) != _types_of(self._outputs[0]):
            raise ValueError(
                f"the encoder returned {_types_of(self._outputs[0])} for one batch, "
                f"but {_types_of(outputs)} for another"
            )
        self.live |= {path for path, each in outputs.items() if each.requires_grad}
        # A copy, because a view such as hidden[:, 0] would keep all of `hidden` alive.
        return {path: (x.detach() if self._recompute else x).clone() for path, x in outputs.items()}

    def _run(self, inputs: Any) -> Rows:
        leaves, self.build = pytree.flatten(self._encoder(inputs), subclasses=False)
        if not leaves:
            raise TypeError("the encoder's output must be a tensor, or hold one")
        return {
            path: check_rows(leaf, f"the encoder's output{pytree.subscripts(path)}")
            for path, leaf in leaves.items()
        }

    def _backward_one(self, number: int, gradients: Rows) -> None:
        outputs, shared = self._outputs[number], False
        if self._recompute:
            inputs, random_state = self._recordings[number]
            random_state.restore()
            first, outputs = outputs, self._run(inputs)
            if outputs.keys() != first.keys() or not all(
                _is_close(outputs[path].detach(), first[path]) for path in first
            ):
                raise ValueError(
                    "the encoder returned other embeddings when a batch was recomputed, so its "
                    "gradient would be wrong. It may use a random generator of its own, or state "
                    "that is no buffer; if so, pass recompute=False"
                )
            # Inputs that were computed from parameters may share that graph with later batches.
            shared = any(tensor.requires_grad for tensor in _tensors_in(inputs))
        _backward([(outputs, gradients)], retain=shared)
        del outputs
        self._trim_heap()


def _backward(pairs: list[tuple[Rows, Rows]], *, retain: bool = False) -> None:
    live = [
        (outputs[path], gradient)
        for outputs, gradients in pairs
        for path, gradient in gradients.items()
        if outputs[path].requires_grad
    ]
    if live:
        backward([output for output, _ in live], [gradient for _, gradient in live], retain=retain)


def _types_of(outputs: Rows) -> str:
    named = (f"{pytree.subscripts(path)} {RowType.of(each)}" for path, each in outputs.items())
    return ", ".join(named).strip()


def _tensors_in(inputs: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]


def _is_close(again: Tensor, first: Tensor) -> bool:
    """NaN and infinity pass: they are for the user's own checks, such as a GradScaler's."""
    if again.shape != first.shape or not (first.is_floating_point() or first.is_complex()):
        return torch.equal(again, first)
    return not (again - first).norm() > _REPLAY_TOLERANCE * first.norm()
