"""The one sum of gradients. Its bits depend on the terms' order, and not on who has which.

The core fixes the tree, and finishes it on the CPU. A device adds by the same plan.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from instep import _core
from instep._comm.communicator import Communicator
from instep._comm.pool import Pool
from instep._model.slots import ALIGNMENT, Slot, Term
from instep._torch import objects

_BUCKET_BYTES = 16 << 20
_CPU = torch.device("cpu")
_UNUSED, _SPARSE, _DENSE = range(3)  # A sum is of the highest kind among its terms.


class PairwiseSum:
    """`counts` are the ranks' numbers of terms. Each adds its own, in order; then all finish."""

    def __init__(
        self,
        comm: Communicator,
        name: str,
        counts: list[int],
        slots: list[Slot],
        pool: Pool,
    ) -> None:
        self._comm, self._name, self._slots = comm, name, slots
        self._plan, self._empty = _core.PairwiseSum(counts), pool.empty
        self._next = sum(counts[: comm.rank])
        self._parts: list[Term] = []

    @torch.no_grad()
    def add(self, term: Term) -> None:
        """Local. The term's tensors are changed and kept."""
        self._parts.append([_as_term(x, slot) for x, slot in zip(term, self._slots, strict=True)])
        for _ in range(self._plan.additions_after(self._next)):
            right = self._parts.pop()
            add_terms(self._parts[-1], right)
        self._next += 1

    @torch.no_grad()
    def finish(self) -> Term:
        """Collective. Each slot's sum, on every rank; None if no term had any."""
        kinds, by_core = self._survey()
        sums: Term = [None] * len(self._slots)
        dense: dict[tuple[torch.dtype, bool], list[int]] = {}
        for at, slot in enumerate(self._slots):
            if kinds[at] == _DENSE:
                dense.setdefault((slot.dtype, by_core[at]), []).append(at)
        flats = [
            (bucket, self._sum_bucket(bucket, is_staged))
            for (_, is_staged), members in dense.items()
            for bucket in self._buckets_of(members)
        ]
        sparse = [at for at, kind in enumerate(kinds) if kind == _SPARSE]
        totals = self._sum_sparse(sparse) if sparse else []
        with self._comm.agree(self._name):
            for at, total in zip(sparse, totals, strict=True):
                sums[at] = None if total is None else total.to(self._slots[at].device)
            while flats:
                bucket, flat = flats.pop()
                slots = [self._slots[at] for at in bucket]
                views = _views(flat.to(slots[0].device), slots)
                for at, slot, view in zip(bucket, slots, views, strict=True):
                    sums[at] = view if slot.device == slots[0].device else view.to(slot.device)
        return sums

    def _buckets_of(self, members: list[int]) -> Iterator[list[int]]:
        bucket: list[int] = []
        filled = 0
        for at in members:
            nbytes = self._slots[at].room * self._slots[at].dtype.itemsize
            if bucket and filled + nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, filled = [], 0
            bucket.append(at)
            filled += nbytes
        yield bucket

    def _survey(self) -> tuple[list[int], list[bool]]:
        """Each slot's highest kind, and whether any rank would send it through the CPU."""
        count, comm = len(self._slots), self._comm
        if not count:
            return [], []
        kinds = [max(map(_kind_of, column)) for column in zip(*self._parts, strict=True)]
        devices = [slot.device for slot in self._slots]
        staged = {each: comm.device_group(each) is None for each in set(devices)}
        found = bytearray([*(kinds or [0] * count), *(staged[each] for each in devices)])
        comm.core.all_reduce(torch.frombuffer(found, dtype=torch.uint8), "max", f"{self._name}()")
        return list(found[:count]), [bool(each) for each in found[count:]]

    def _sum_bucket(self, bucket: list[int], is_staged: bool) -> Tensor:
        comm, slots = self._comm, [self._slots[at] for at in bucket]
        dtype, home = slots[0].dtype, slots[0].device
        device = _CPU if is_staged and comm.size > 1 else home
        each = -(-sum(slot.room for slot in slots) // (comm.size * ALIGNMENT)) * ALIGNMENT
        # All memory comes first, so that a rank that lacks it leaves nobody waiting in NCCL.
        with comm.agree(self._name):
            own = []
            for part in self._parts:
                flat = self._empty(each * comm.size, dtype, home)
                _move_into(_views(flat, slots), part, bucket)
                own.append(flat.to(device))
            if comm.size == 1:
                return own[0]
            output = own[0] if own else self._empty(each * comm.size, dtype, device)
            scratch = self._empty(sum(self._plan.part_counts) * each, dtype, device).view(-1, each)
        if is_staged:
            self._plan.finish(comm.core, own, scratch, output, f"{self._name}()")
        else:
            self._finish_on_device(own, scratch, output)
        return output

    def _finish_on_device(self, own: list[Tensor], scratch: Tensor, output: Tensor) -> None:
        nothing, size, group = output[:0], self._comm.size, self._comm.device_group(output.device)
        by_rank = scratch.split(self._plan.part_counts)
        for turn in range(max(self._plan.part_counts)):
            sent = list(own[turn].view(size, -1)) if turn < len(own) else [nothing] * size
            received = [slices[turn] if turn < len(slices) else nothing for slices in by_rank]
            dist.all_to_all(received, sent, group=group)
        for into, other in self._plan.last_additions:
            scratch[into].add_(scratch[other])
        dist.all_gather_into_tensor(output, scratch[0], group=group)

    def _sum_sparse(self, slots: list[int]) -> Term:
        with self._comm.agree(self._name):
            picked = ([part[at] for at in slots] for part in self._parts)
            own = [[None if each is None else each.cpu() for each in part] for part in picked]
        everyone = self._comm.all_gather(self._name, own)
        with self._comm.agree(self._name):
            parts: list[Term] = [part for theirs in everyone for part in theirs]
            for into, other in self._plan.last_additions:
                add_terms(parts[into], parts[other])
        return parts[0]


def _kind_of(value: Tensor | None) -> int:
    if value is None:
        return _UNUSED
    return _DENSE if value.layout == torch.strided else _SPARSE


def _as_term(value: Tensor | None, slot: Slot) -> Tensor | None:
    if value is None or (value.dtype is slot.dtype and value.layout is torch.strided):
        return value
    value = value.to(slot.dtype)
    return value.coalesce() if value.is_sparse else value.to_dense()


def add_terms(sums: Term, other: Term) -> None:
    targets, sources = [], []
    for at, (left, right) in enumerate(zip(sums, other, strict=True)):
        if left is None or right is None:
            sums[at] = right if left is None else left
        elif left.is_sparse and right.is_sparse:
            sums[at] = (left + right).coalesce()  # At most two values meet, in either order.
        else:
            sums[at] = left = _dense(left)
            targets.append(left)
            sources.append(_dense(right))
    objects.add_each(targets, sources)


def _nothing(dtype: torch.dtype) -> complex:
    """Minus zero is what leaves every number as it is: plus zero would change minus zero."""
    return complex(-0.0, -0.0) if dtype.is_complex else -0.0


def _dense(value: Tensor) -> Tensor:
    if not value.is_sparse:
        return value
    value = value.coalesce()
    whole = torch.full(value.shape, _nothing(value.dtype), dtype=value.dtype, device=value.device)
    return whole.index_put_(tuple(value.indices()), value.values())


def _views(flat: Tensor, slots: Sequence[Slot]) -> Iterator[Tensor]:
    offset = 0
    for slot in slots:
        yield flat.as_strided(slot.shape, slot.strides, offset)
        offset += slot.room


def _move_into(views: Iterator[Tensor], part: Term, bucket: list[int]) -> None:
    targets, sources = [], []
    for view, at in zip(views, bucket, strict=True):
        value, part[at] = part[at], None
        if value is None:
            view.fill_(_nothing(view.dtype))
        else:
            targets.append(view)
            sources.append(_dense(value))
    objects.copy_each(targets, sources)
