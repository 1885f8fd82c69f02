"""Moves planned rows from device to device, by NCCL or its like."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from instep import _core
from instep._comm.communicator import Communicator, DeviceCalls
from instep._torch import c10d


class DeviceRows:
    """Rows travel as bytes, so every dtype does. All methods are collective.

    Each first takes all its memory, so that a rank that lacks it leaves nobody in the backend.
    """

    def __init__(
        self, comm: Communicator, name: str, plan: _core.RowPlan, root: int | None, like: Tensor
    ) -> None:
        """`like` has no rows, but their type and this rank's device."""
        self._comm, self._name, self._plan, self._root, self._like = comm, name, plan, root, like
        self._counts = plan.counts
        self._receives = root in (None, comm.rank)
        self._row_bytes = like.shape[1:].numel() * like.element_size()

    def gather(self, own: Tensor | None) -> Tensor:
        comm, root = self._comm, self._root
        with comm.agree(self._name):
            sent = self._bytes_of(self._like if own is None else own)
            joined = self._room(sum(self._counts) if self._receives else 0)
        if root is None and len(set(self._counts)) == 1:
            self._run(partial(c10d.all_gather_into, joined, sent))
        else:
            blocks = [sent if root in (None, rank) else sent[:0] for rank in range(comm.size)]
            self._run(partial(dist.all_to_all, self._by_rank(joined), blocks))
        with comm.agree(self._name):
            if self._receives and self._plan.is_by_id:
                return self._rows_of(joined).index_select(0, self._sources())
            return self._rows_of(joined)

    def send_back(self, whole: Tensor | None) -> Tensor:
        comm, root = self._comm, self._root
        with comm.agree(self._name):
            joined = self._in_rank_order(whole if self._receives and whole is not None else None)
            own, summands = self._room(self._counts[comm.rank]), self._rows_of(joined)
        if root is None:
            self._run(lambda group: dist.all_reduce(summands, group=group))
        else:
            blocks = [own if rank == root else own[:0] for rank in range(comm.size)]
            self._run(partial(dist.all_to_all, blocks, self._by_rank(joined)))
        with comm.agree(self._name):
            if root is None:
                own.copy_(self._by_rank(joined)[comm.rank])
            return self._rows_of(own)

    def _run(self, calls: DeviceCalls) -> None:
        self._comm.on_device(self._name, self._like.device, calls)

    def _in_rank_order(self, whole: Tensor | None) -> Tensor:
        """A copy, with zeros for the rows that were dropped."""
        joined = self._room(0 if whole is None else sum(self._counts))
        if whole is not None and self._plan.is_by_id:
            self._rows_of(joined.zero_()).index_copy_(0, self._sources(), whole.detach())
        elif whole is not None:
            self._rows_of(joined).copy_(whole.detach())
        return joined

    def _sources(self) -> Tensor:
        sources = torch.empty(self._plan.count, dtype=torch.int64, device="cpu")
        self._plan.sources(sources)
        return sources.to(self._like.device)

    def _by_rank(self, joined: Tensor) -> list[Tensor]:
        return list(joined.split(self._counts if self._receives else [0] * self._comm.size))

    def _room(self, count: int) -> Tensor:
        return self._like.new_empty(count, self._row_bytes, dtype=torch.uint8)

    def _bytes_of(self, rows: Tensor) -> Tensor:
        rows = rows.detach().resolve_conj().resolve_neg().contiguous()
        flat = rows.as_strided([rows.numel()], [1])  # A dimension of one may have any stride.
        return flat.view(torch.uint8).view(len(rows), self._row_bytes)

    def _rows_of(self, room: Tensor) -> Tensor:
        """No view, so that autograd lets the caller change it."""
        shape = (len(room), *self._like.shape[1:])
        return self._like.new_empty(0).set_(room.untyped_storage()).resize_(shape)
