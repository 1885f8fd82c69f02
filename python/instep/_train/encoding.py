"""One rank's passes of the encoder over its batches: forward first, backward much later."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from instep._ops.row_plan import Offer, RowType, check_rows
from instep._torch import pytree
from instep._torch.pytree import Path, tree_leaves, tree_map_only
from instep._train.gradients import backward
from instep._train.heap import HeapTrimmer
from instep._train.work import Work

NAME = "global_step"

# Of the norm of a batch's embeddings. Far above what the order of a GPU's atomic additions causes.
_LOOSE_TOLERANCE = 0.05

Rows = dict[Path, Tensor]
"""Each of the encoder's outputs, or its gradient, by its place in the tuple or dict."""


Encoder = Callable[[Any], Any]


class Outputs(NamedTuple):
    """What a rank's encoder has returned."""

    offers: dict[Path, Offer | None]
    live: set[Path]
    """Those that require grad."""


class Encoding:
    """With `recompute` it keeps each batch's inputs, and otherwise its graph."""

    def __init__(self, work: Work, recompute: bool) -> None:
        self._work = work
        self.recomputes = recompute and torch.is_grad_enabled()
        self._outputs: list[Rows] = []
        self._inputs: list[Any] = []
        self._ids: list[Tensor] = []
        self._live: set[Path] = set()
        self._trim_heap = HeapTrimmer()
        self.build: Callable[[Mapping[Path, Any]], Any] | None = None
        """Puts Rows into the encoder's own structure."""
        self.rows: Rows = {}
        """After `join`: this rank's embeddings, cut off from the encoder."""
        self.ids: Tensor | None = None

    def add(self, encoder: Encoder, ids: Tensor, inputs: Any, *, lasts: bool, counts: bool) -> None:
        """`inputs` that `lasts` stay as they are. Batches that do not `count` come last."""
        self._work.gradients.watch(tensors_in(inputs))
        if self.recomputes:
            # The encoder may change its inputs in place, and an iterator may reuse their memory.
            # If they last anyway, as in a list, the copy need not.
            copy = tree_map_only(Tensor, Tensor.clone, inputs)
            inputs, kept = (copy, inputs) if lasts else (inputs, copy)
            self._inputs.append(kept)
        # Even a pass that is repeated records its graph: under no_grad some layers take other
        # kernels, and autocast caches weights that have no gradient.
        outputs = self.run(encoder, inputs)
        for each in outputs.values():
            if len(each) != len(ids):
                raise ValueError(
                    f"the encoder returned {len(each)} rows for a batch of {len(ids)} ids"
                )
        if self._outputs and _types_of(outputs) != _types_of(self._outputs[0]):
            raise ValueError(
                f"the encoder returned {_types_of(self._outputs[0])} for one batch, "
                f"but {_types_of(outputs)} for another"
            )
        if self._work.strangers:
            self._work.strangers.search(list(outputs.values()), inputs)
        self._live |= {path for path, each in outputs.items() if each.requires_grad}
        # A copy, because a view such as hidden[:, 0] would keep all of `hidden` alive.
        self._outputs.append(
            {path: (x.detach() if self.recomputes else x).clone() for path, x in outputs.items()}
        )
        self._ids += [ids.clone()] if counts else []  # An iterator may fill the same tensor again.
        outputs.clear()
        self._trim_heap()

    def join(self) -> Outputs:
        if counted := self._outputs[: len(self._ids)]:
            self.ids = torch.cat(self._ids)
            joined = ((key, torch.cat([x[key].detach() for x in counted])) for key in counted[0])
            self.rows = {key: rows.contiguous() for key, rows in joined}
            if self.recomputes:
                self._outputs[: len(counted)] = self.by_batch(self.rows)[: len(counted)]
        return Outputs({key: Offer.of(rows) for key, rows in self.rows.items()}, self._live)

    def by_batch(self, rows: Rows) -> list[Rows]:
        """Zeros for the batches that do not count."""
        split = {
            path: each.split(list(map(len, self._ids))) for path, each in rows.items() if self._ids
        }
        parts = [{path: split[path][at] for path in rows} for at in range(len(self._ids))]
        rest = self._outputs[len(parts) :]
        return parts + [{path: torch.zeros_like(each[path]) for path in rows} for each in rest]

    def run(self, encoder: Encoder, inputs: Any) -> Rows:
        leaves, self.build = pytree.flatten(encoder(inputs), subclasses=False)
        if not leaves:
            raise TypeError("the encoder's output must be a tensor, or hold one")
        self._work.note("its output", list(leaves.values()))
        return {
            path: check_rows(leaf, f"the encoder's output{pytree.subscripts(path)}")
            for path, leaf in leaves.items()
        }

    def backward_all(self, parts: Sequence[Rows]) -> None:
        """Through the graphs that were kept."""
        _backward(list(zip(self._outputs, parts, strict=True)))

    def backward_one(self, encoder: Encoder, number: int, gradients: Rows) -> None:
        outputs, shared = self._outputs[number], False
        if self.recomputes:
            first, outputs = outputs, self.run(encoder, inputs := self._inputs[number])
            if outputs.keys() != first.keys() or not all(
                _is_close(outputs[path].detach(), first[path], self._work.is_deterministic)
                for path in first
            ):
                raise ValueError(
                    "the encoder returned other embeddings when a batch was recomputed, so its "
                    "gradient would be wrong. It may depend on something outside its modules, such "
                    "as a counter; if so, pass recompute=False"
                )
            # Inputs that were computed from parameters may share that graph with later batches.
            shared = any(tensor.requires_grad for tensor in tensors_in(inputs))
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


def tensors_in(inputs: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]


def _is_close(again: Tensor, first: Tensor, is_deterministic: bool) -> bool:
    """NaN and infinity pass: they are for the user's own checks, such as a GradScaler's."""
    if again.shape != first.shape or not (first.is_floating_point() or first.is_complex()):
        return torch.equal(again, first)
    rounding = torch.finfo(first.dtype).eps ** 0.5 / 32  # 1e-5 for float32.
    tolerance = rounding if first.is_cpu or is_deterministic else _LOOSE_TOLERANCE
    return not (again - first).norm() > tolerance * first.norm()
