"""Checks a rank's rows and ids, agrees on their type, and has the core put them in order."""

import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from instep import _core
from instep._comm.communicator import Agreement, Communicator
from instep._comm.mismatch import require_alike
from instep._ops.device_rows import DeviceRows
from instep._support import checks

_NO_IDS = torch.empty(0, dtype=torch.int64, device="cpu")


class OwnRows(NamedTuple):
    """One rank's checked rows, on their device, and their ids, as int64 on the CPU."""

    rows: Tensor | None
    ids: Tensor | None


class RowType(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    """Of one row."""

    @staticmethod
    def of(rows: Tensor) -> "RowType":
        return RowType(rows.dtype, tuple(rows.shape[1:]))

    def __str__(self) -> str:
        extents = ", ".join(["*", *map(str, self.shape)])
        return f"{str(self.dtype).removeprefix('torch.')}[{extents}]"


def check_expect(expect: Any) -> int | None:
    return None if expect is None else checks.count("expect", expect)


def check_own_rows(rows: Any, ids: Any, name: str = "rows") -> OwnRows:
    rows = None if rows is None else check_rows(rows, name)
    ids = None if ids is None else check_ids(ids)
    count = 0 if rows is None else len(rows)
    if ids is not None and len(ids) != count:
        raise ValueError(f"there are {count} {name}, but {len(ids)} ids")
    return OwnRows(rows, ids)


def _from_numpy(value: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray):
        # torch refuses negative strides, and warns of an array that is read-only.
        return torch.from_numpy(numpy.require(value, requirements="CW"))
    return value


def check_rows(value: Any, name: str) -> Tensor:
    rows = checks.instance(name, _from_numpy(value), Tensor, "a tensor")
    if rows.layout != torch.strided or rows.is_nested or rows.is_quantized or rows.is_meta:
        raise TypeError(f"{name} must be a dense tensor: not sparse, nested, quantized or meta")
    if rows.ndim == 0:
        raise ValueError(f"{name} must have a first dimension, but is a scalar")
    return rows


def check_ids(value: Any) -> Tensor:
    ids = _from_numpy(value)
    if not isinstance(ids, Tensor):
        try:
            ids = torch.tensor(ids, device="cpu")
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise TypeError(f"ids must be a tensor or a list of 64-bit integers: {error}") from None
    if ids.ndim != 1:
        raise ValueError(f"ids must have one dimension, but have shape {list(ids.shape)}")
    if len(ids) and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
        raise TypeError(f"ids must be integers, not {ids.dtype}")
    signed = staged(ids).long()
    if ids.dtype == torch.uint64 and (signed < 0).any():
        raise ValueError("ids must fit into int64")
    return signed


def staged(tensor: Tensor) -> Tensor:
    """As the core needs it. A plain CPU tensor is not copied."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


class Offer(NamedTuple):
    """What the other ranks must know of a rank's rows."""

    has_rows: bool
    row_type: RowType
    device: str

    @staticmethod
    def of(rows: Tensor | None) -> "Offer | None":
        return None if rows is None else Offer(len(rows) > 0, RowType.of(rows), rows.device.type)


class CommonType:
    """The type of all ranks' rows. Making one is collective, and ends the group if they differ.

    `devices` are those on which a rank without rows would have had them. `everyone` has the ranks'
    offers, if they have traded those already.
    """

    def __init__(
        self,
        comm: Communicator,
        name: str,
        rows: Tensor | None,
        devices: Sequence[torch.device] = (),
        everyone: Sequence[Offer | None] | None = None,
    ) -> None:
        if everyone is None:
            own = Offer.of(rows)
            everyone = comm.all_gather(name, own) if comm.differing(name, own) else [own]
        offers = {rank: offer for rank, offer in enumerate(everyone) if offer is not None}
        # An empty tensor, such as torch.tensor([]), has a say only if all are empty.
        filled = {rank: offer for rank, offer in offers.items() if offer.has_rows}
        require_alike(comm, name, {rank: offer.row_type for rank, offer in filled.items()})
        nothing = Offer(False, RowType(torch.float32, ()), "cpu")
        like = next(iter((filled or offers).values()), nothing)
        self.row_type: RowType = like.row_type
        self.device = _own_device(like.device, devices) if rows is None else rows.device
        self.has_rows = bool(filled)
        """Whether any rank has."""
        self.all_on_cpu = all(offer.device == "cpu" for offer in offers.values())

    def empty(self, count: int) -> Tensor:
        return torch.empty(count, *self.row_type.shape, dtype=self.row_type.dtype, device="cpu")


class Dealt(NamedTuple):
    """A batch of which all ranks know everything but the rows."""

    offers: Sequence[Offer | None]
    runs: Sequence[Sequence[tuple[int, int]]]
    """For each rank, where its runs of rows start and end in the batch."""
    ids: Callable[[], Tensor]


class RowPlan(CommonType):
    """The order of all ranks' rows. Making and using one is collective; `root=None` is every rank.

    The caller has checked the arguments, and that the ranks agree on `root` and `expect`. Rows that
    were `dealt` go to a root and back just once. On the CPU they must be `staged` already, since
    their plan's one agreement covers all their memory.
    """

    def __init__(
        self,
        comm: Communicator,
        name: str,
        given: OwnRows,
        root: int | None,
        expect: int | None,
        devices: Sequence[torch.device] = (),
        dealt: Dealt | None = None,
    ) -> None:
        super().__init__(comm, name, given.rows, devices, dealt.offers if dealt else None)
        self._comm, self._name, label = comm, name, f"{name}()"
        self._count = 0 if given.rows is None else len(given.rows)
        self._width = math.prod(self.row_type.shape)
        self._targets: list[Tensor] = []
        if dealt is None or root is None:
            self._core = _core.RowPlan(comm.core, self._count, given.ids, root, expect, label)
        else:
            with self.agree():
                ids = dealt.ids() if comm.rank == root or expect is not None else _NO_IDS
                self._core = _core.RowPlan.of_batch(comm.core, ids, dealt.runs, root, expect, label)
                if self.all_on_cpu:
                    self._targets = [self.empty(self._core.count), self.empty(self._count)]
        self._on_device: DeviceRows | None = None
        if not self.all_on_cpu and self.has_rows and self._width:
            with self.agree() as by_cpu:
                by_cpu.flag = comm.device_group(self.device) is None
                like = self.empty(0).to(self.device)
            if not by_cpu.flag:
                self._on_device = DeviceRows(comm, name, self._core, root, like)

    def agree(self) -> Agreement:
        return self._comm.agree(self._name)

    def gather(self, own: Tensor | None) -> Tensor:
        """The whole, from this rank's rows or others like them. Off the root it has no rows."""
        own = own if self._count else None
        if self._on_device is not None:
            return self._on_device.gather(own)
        return self._move(self._core.gather, own, self._core.count)

    def send_back(self, whole: Tensor | None) -> Tensor:
        """For each of this rank's rows, the sum of the receivers' gradients; 0 if dropped."""
        if self._on_device is not None:
            return self._on_device.send_back(whole)
        return self._move(self._core.pass_back, whole, self._count)

    def _move(
        self, move: Callable[[Tensor, Tensor, int], None], rows: Tensor | None, count: int
    ) -> Tensor:
        with contextlib.nullcontext() if self._targets else self.agree():
            source = self.empty(0) if rows is None else staged(rows)
            target = self._targets.pop(0) if self._targets else self.empty(count)
        move(source, target, self._width)
        if self.all_on_cpu:
            return target
        with self.agree():
            return target.to(self.device)


def _own_device(kind: str, devices: Sequence[torch.device]) -> torch.device:
    """Of the kind that the others use, if this rank has one; without `devices`, its current one."""
    if devices and kind != "cpu":
        return next((each for each in devices if each.type == kind), devices[0])
    return torch.device(kind if torch.get_device_module(kind).is_available() else "cpu")
