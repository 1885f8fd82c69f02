"""One rank's passes of the encoder over its batches: forward first, backward much later."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from instep._comm.row_plan import RowType, Share, check_ids, check_rows
from instep._step.gradients import NewGradients, backward
from instep._step.heap import HeapTrimmer
from instep._step.snapshots import SavedBuffers
from instep._support.rng import RandomState
from instep._torch.pytree import tree_leaves, tree_map_only

# Of the norm of a batch's embeddings. Far above what the order of a GPU's atomic additions causes.
_REPLAY_TOLERANCE = 0.05


class _Recording(NamedTuple):
    inputs: Any
    random_state: RandomState


class Encoding:
    """With `recompute` it keeps each batch's inputs and random state, and otherwise its graph."""

    def __init__(self, encoder: nn.Module, gradients: NewGradients, recompute: bool) -> None:
        self._encoder, self._gradients = encoder, gradients
        self._recompute = recompute and torch.is_grad_enabled()
        self._devices = {each.device for each in (*encoder.parameters(), *encoder.buffers())}
        self._outputs: list[Tensor] = []
        self._recordings: list[_Recording] = []
        self._trim_heap = HeapTrimmer()
        self.requires_grad = False

    def forward(self, batches: Iterable[Any], advance: Callable[[], None]) -> Share:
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
            return Share(None, None)
        rows = torch.cat([output.detach() for output in self._outputs])
        if self._recompute:
            self._outputs = list(rows.split([len(ids) for ids in all_ids]))
        return Share(rows, torch.cat(all_ids))

    def backward(self, gradient: Tensor, initial: SavedBuffers) -> None:
        """`gradient` is that of this rank's embeddings; `initial` is from before `forward`."""
        if not self.requires_grad:
            return
        parts = gradient.split([len(output) for output in self._outputs])
        if not self._recompute:
            live = [i for i, output in enumerate(self._outputs) if output.requires_grad]
            backward([self._outputs[i] for i in live], [parts[i] for i in live])
            return
        random_state, buffers = RandomState(self._devices), SavedBuffers(self._encoder)
        # From the same buffers and in the same order, each batch meets what it met the first time.
        initial.restore()
        try:
            for recording, first, part in zip(self._recordings, self._outputs, parts, strict=True):
                self._replay(recording, first, part)
                self._trim_heap()
        finally:
            random_state.restore()
        buffers.restore()

    def _encode(self, inputs: Any, count: int, inputs_last: bool) -> Tensor:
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
        output = check_rows(self._encoder(inputs), "the encoder's output")
        if len(output) != count:
            raise ValueError(f"the encoder returned {len(output)} rows for a batch of {count} ids")
        if self._outputs and RowType.of(output) != RowType.of(self._outputs[0]):
            raise ValueError(
                f"the encoder returned {RowType.of(self._outputs[0])} for one batch, "
                f"but {RowType.of(output)} for another"
            )
        self.requires_grad |= output.requires_grad
        # A copy, because a view such as hidden[:, 0] would keep all of `hidden` alive.
        return output.detach().clone() if self._recompute else output.clone()

    def _replay(self, recording: _Recording, first: Tensor, gradient: Tensor) -> None:
        recording.random_state.restore()
        output = self._encoder(recording.inputs)
        if not _is_close(output.detach(), first):
            raise ValueError(
                "the encoder returned other embeddings when a batch was recomputed, so its "
                "gradient would be wrong. It may use a random generator of its own, or state that "
                "is no buffer; if so, pass recompute=False"
            )
        if output.requires_grad:
            # Inputs that were computed from parameters may share that graph with later batches.
            shared = any(tensor.requires_grad for tensor in _tensors_in(recording.inputs))
            backward([output], [gradient], retain=shared)


def _tensors_in(inputs: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]


def _is_close(again: Tensor, first: Tensor) -> bool:
    """NaN and infinity pass: they are for the user's own checks, such as a GradScaler's."""
    return (
        again.shape == first.shape and not (again - first).norm() > _REPLAY_TOLERANCE * first.norm()
    )
