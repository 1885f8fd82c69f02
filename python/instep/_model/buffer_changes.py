"""Lets each micro-batch start from the step's buffers, and then applies what they all did."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from instep._model.buffers import load_buffers
from instep._model.slots import Slot, Term
from instep._torch import objects

# A buffer of more elements, such as a mask, is compared before it is summed. Comparing a small one
# would cost more, since it makes the CPU wait for a GPU.
_LARGE = 1 << 14

Replaced = dict[tuple[int, str], Tensor | None]
"""By the module's number and the name: what took a buffer's place and has another shape or type."""


class _Buffer(NamedTuple):
    key: tuple[int, str]
    tensor: Tensor
    start: Tensor
    base: Tensor | None
    """Of a float buffer, what its changes count from: `start`, or 0 where that is not finite."""


class BufferChanges:
    """An exception in its block leaves the buffers as they were."""

    @torch.no_grad()
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tables = [objects.buffer_table(module) for module in model.modules()]
        self._originals = [dict(table.items()) for table in self._tables]
        self._buffers: list[_Buffer] = []
        self.slots: list[Slot] = []
        for number, table in enumerate(self._originals):
            for name, tensor in table.items():
                if tensor is not None and _is_writable(tensor):
                    start = tensor.detach().clone()
                    self.slots.append(slot := Slot(start))
                    is_float = slot.dtype != torch.int64
                    base = start.to(slot.dtype).nan_to_num(0, 0, 0) if is_float else None
                    self._buffers.append(_Buffer((number, name), tensor, start, base))
        self._summed = {each.key: each.start for each in self._buffers}
        self.replaced: Replaced = {}
        """By the step's first micro-batch."""

    def __enter__(self) -> "BufferChanges":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            self.restore()

    @torch.no_grad()
    def lend_copies(self) -> None:
        """For a forward pass whose graph stays, and may hold the buffers as that pass left them."""
        copies = {id(each.tensor): each.start.clone() for each in self._buffers}
        for (number, name), tensor, *_ in self._buffers:
            self._tables[number][name] = copies[id(tensor)]

    @torch.no_grad()
    def take(self, weight: float, is_first: bool) -> Term:
        """One micro-batch's term of the sum. The buffers are then the step's again."""
        if is_first:
            self.replaced = self._find_replaced()
        term: Term = [None] * len(self._buffers)
        floats, values, bases, constant = [], [], [], set()
        for at, ((number, name), tensor, start, base) in enumerate(self._buffers):
            now = self._tables[number][name]
            if now is None or not _is_like(now, start):
                continue
            if now.numel() > _LARGE and torch.equal(now, start):
                constant.update([at] * (now is tensor))
            elif base is not None:
                floats.append(at)
                values.append(now if now.dtype is base.dtype else now.to(base.dtype))
                bases.append(base)
            elif is_first:
                term[at] = now.to(torch.int64, copy=True)
        for at, change in zip(
            floats, objects.scaled_differences(values, bases, weight), strict=True
        ):
            term[at] = change
        self.restore(constant)
        return term

    @torch.no_grad()
    def restore(self, constant: Collection[int] = ()) -> None:
        for table, original in zip(self._tables, self._originals, strict=True):
            if len(table) > len(original):
                for name in table.keys() - original.keys():
                    del table[name]
            for name, tensor in original.items():
                table[name] = tensor
        changed = [each for at, each in enumerate(self._buffers) if at not in constant]
        for each in changed:
            if not _is_like(each.tensor, each.start):
                each.tensor.data = each.start.clone()
        # Through .data, as BatchNorm writes them: a graph that has saved one stays usable.
        objects.copy_each([each.tensor.data for each in changed], [each.start for each in changed])

    @torch.no_grad()
    def apply(self, sums: Sequence[Tensor | None], replaced: Replaced) -> None:
        moved = [
            (each, total)
            for each, total in zip(self._buffers, sums, strict=True)
            if total is not None
        ]
        objects.add_each(
            [total for each, total in moved if each.base is not None],
            [each.base for each, _ in moved if each.base is not None],
        )
        objects.copy_each([each.tensor.data for each, _ in moved], [total for _, total in moved])
        if replaced:
            by_module: list[dict[str, Tensor | None]] = [{} for _ in self._tables]
            for (number, name), value in replaced.items():
                by_module[number][name] = value
            load_buffers(self._model, by_module)

    def _find_replaced(self) -> Replaced:
        found: Replaced = {}
        for number, (table, original) in enumerate(zip(self._tables, self._originals, strict=True)):
            for name, now in table.items():
                if (start := self._summed.get((number, name))) is None:
                    is_replaced = now is not original.get(name)
                else:
                    is_replaced = now is None or not _is_like(now, start)
                if is_replaced:
                    found[number, name] = None if now is None else now.detach().to("cpu", copy=True)
        return found


def _is_writable(tensor: Tensor) -> bool:
    """Unlike one that is sparse or expanded, which a forward pass can only replace."""
    return (
        objects.is_plain_and_dense(tensor)
        and not tensor.is_inference()
        and (tensor.is_contiguous() or 0 not in tensor.stride())
    )


def _is_like(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.dtype is other.dtype and one.layout is other.layout
