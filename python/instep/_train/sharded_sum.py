"""The sum of a sharded model's gradients, by the same tree as a whole model's.

Micro-batch j runs on rank j mod W, and W of them make a *wave*. Each unit's gradient goes in slices
to the ranks that own them, which add the slices in the micro-batches' order.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from instep._comm.communicator import Communicator
from instep._comm.pool import Pool
from instep._model.sharding import Sharding, ranks_of
from instep._model.slots import nothing, wide
from instep._torch import c10d, fsdp
from instep._train.buckets import Bucket
from instep._train.micro_batches import Share
from instep._train.pairwise_sum import Found, push, tree_of


class ShardedPiece:
    """A unit's trained parameters, as a row for each rank."""

    def __init__(self, comm: Communicator, unit: fsdp.Unit, places: dict[int, int]) -> None:
        self.unit, self.name, self.device, self.is_staged = unit, unit.name, unit.device, True
        self.shards = {places[id(x.parameter)]: x for x in unit.shards if id(x.parameter) in places}
        self.places = list(self.shards)
        mesh = unit.shards[0].parameter.device_mesh.mesh
        self._count: int = mesh.shape[-1]
        column = {rank: at % self._count for at, rank in enumerate(mesh.flatten().tolist())}
        self._columns = [column[rank] for rank in ranks_of(comm)]
        self._widths = [self._width_of(each) for each in self.shards.values()]
        self._offsets = list(itertools.accumulate(self._widths, initial=0))
        self.width = self._offsets.pop()

    @property
    def dtype(self) -> torch.dtype:
        return functools.reduce(
            torch.promote_types, (x.gathered_type for x in self.shards.values())
        )

    def write(self, rows: Tensor, found: Found) -> None:
        for (at, shard), offset, width in zip(
            self.shards.items(), self._offsets, self._widths, strict=True
        ):
            target = rows[: self._count, offset : offset + width]
            if at not in found or not width:
                target.fill_(nothing(rows.dtype))
                continue
            value = found[at].to_dense()
            if shard.dimension:
                value = value.unflatten(shard.dimension, (self._count, -1)).movedim(
                    shard.dimension, 0
                )
            value = value.reshape(-1)
            whole, rest = divmod(len(value), width)
            target[:whole].copy_(value[: whole * width].view(whole, width))
            target[whole : whole + 1, :rest].copy_(value[whole * width :])
        if self._columns != list(range(len(rows))):  # Several ranks own each slice.
            rows.copy_(rows[self._columns])

    def views(self, total: Tensor) -> Found:
        parts = (fsdp.local_part(each.parameter) for each in self.shards.values())
        return {
            at: total[offset : offset + part.numel()].view(part.shape)
            for at, offset, part in zip(self.places, self._offsets, parts, strict=True)
        }

    def _width_of(self, shard: fsdp.Shard) -> int:
        extent: int = shard.parameter.shape[shard.dimension]
        return -(-extent // self._count) * int(shard.parameter.numel()) // (extent or 1)


class _WholePiece:
    """A bucket of what is not sharded. Its slices are gathered in the end."""

    name = "what is not sharded"

    def __init__(self, bucket: Bucket, ranks: int) -> None:
        self.places, self.dtype, self.device = bucket.places, bucket.dtype, bucket.device
        self.width, self.views, self.is_staged = (
            bucket.length // ranks,
            bucket.views,
            bucket.is_staged,
        )

    def write(self, rows: Tensor, found: Found) -> None:
        for at, view in self.views(rows.view(-1)).items():
            view.copy_(found[at].to_dense()) if at in found else view.fill_(nothing(view.dtype))


_Piece = ShardedPiece | _WholePiece


class _Slice:
    """This rank's slice of one piece's sum."""

    def __init__(self, micro_batches: int, chain: int) -> None:
        self._count, self._length = micro_batches, chain
        self._tree = tree_of((-(-micro_batches // chain),))
        self._chain: Tensor | None = None
        self.parts: list[Tensor | None] = []
        self.next = 0

    def add(self, first: int, rows: Sequence[Tensor]) -> None:
        """The micro-batches before `first` that have not come had nothing."""
        for row in [*[None] * (first - self.next), *rows][: self._count - self.next]:
            if row is not None and self._chain is None:
                self._chain = row.to(wide(row.dtype), copy=True)
            elif row is not None and self._chain is not None:
                self._chain.add_(row)
            self.next += 1
            if self.next % self._length == 0 or self.next == self._count:
                additions = self._tree.additions_after((self.next - 1) // self._length)
                push(self.parts, self._chain, additions, Tensor.add_)
                self._chain = None


class ShardedSum:
    """`accept` sees each unit's gradients, and returns those that count."""

    hooked: Sequence[int] = ()

    def __init__(
        self,
        share: Share,
        name: str,
        sharding: Sharding,
        pieces: list[ShardedPiece],
        buckets: list[Bucket],
        accept: Callable[[Found], Found],
        pool: Pool,
    ) -> None:
        self._comm, self._name, self._share, self._pool = share.comm, name, share, pool
        self._sharding, self._accept, self._sharded = sharding, accept, pieces
        self._whole = [_WholePiece(each, share.comm.size) for each in buckets]
        every: list[_Piece] = [*pieces, *self._whole]
        self._slices = {each: _Slice(share.length, share.chain) for each in every}
        self._first = 0  # The wave's first micro-batch.
        self._pending: Found = {}
        self._used: set[int] = set()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for each in self._sharded:
                stack.enter_context(each.unit.after_backward(functools.partial(self._take, each)))
            try:
                with self._sharding.lockstep(self._comm, self._name):
                    yield
            finally:
                for shard in (x for each in self._sharded for x in each.shards.values()):
                    shard.take_gradient()

    def put(self, found: Found) -> None:
        self._pending.update(found)

    def expect_last(self) -> None:
        pass

    def advance(self, ends_term: bool) -> None:
        pending, self._pending = self._pending, {}
        for each in self._whole:
            self._exchange(each, {at: pending[at] for at in each.places if at in pending})
        self._first += self._comm.size

    def note(self) -> list[int] | None:
        places = (at for each in self._slices for at in each.places)
        return [at for at in places if at not in self._used] if self._used else None

    @torch.no_grad()
    def finish(self, notes: Sequence[list[int] | None]) -> Found:
        """Of a sharded parameter, this rank's part."""
        comm, sums, gathers = self._comm, {}, []
        with comm.agree(self._name):
            for piece, own in self._slices.items():
                own.add(self._share.length, ())
                if (total := own.parts.pop()) is None:
                    continue
                if isinstance(piece, _WholePiece):
                    gathers.append((piece, total, total := total.new_empty(comm.size * len(total))))
                sums.update(piece.views(total))
        for piece, part, whole in gathers:
            self._move(piece, "all_gather", part, whole)
        unused = set(sums).intersection(*(each for each in notes if each is not None))
        return {at: each for at, each in sums.items() if at not in unused}

    def _take(self, piece: ShardedPiece) -> None:
        taken = ((at, each.take_gradient()) for at, each in piece.shards.items())
        if piece.shards:
            self._exchange(piece, self._accept({at: x for at, x in taken if x is not None}))

    @torch.no_grad()
    def _exchange(self, piece: _Piece, found: Found) -> None:
        comm, own = self._comm, self._slices[piece]
        with self._sharding.meeting(comm, self._name, f"the gradient of {piece.name}") as call:
            if found and own.next > self._first:
                raise ValueError(
                    f"the gradient of {piece.name} comes in several parts, which a sharded model "
                    "cannot sum exactly. Pass use_reentrant=False to checkpoint, and shard layers "
                    "that are called apart on their own"
                )
            call.flag, length = bool(found), comm.size * piece.width
            sent = self._pool.empty(length, piece.dtype, piece.device).view(comm.size, -1)
            piece.write(sent, found)
            self._used.update(found)
            found.clear()
            received = torch.empty_like(sent) if comm.size > 1 else sent
        if call.flag:
            self._move(piece, "all_to_all", sent, received)
            del sent
            own.add(self._first, received.unbind())

    def _move(self, piece: _Piece, operation: str, sent: Tensor, received: Tensor) -> None:
        comm = self._comm
        if comm.size == 1:
            received.copy_(sent)
        elif piece.is_staged:
            room = received if received.is_cpu else torch.empty_like(received, device="cpu")
            getattr(comm.core, operation)(sent.cpu(), room, f"{self._name}()")
            received.copy_(room)
        elif operation == "all_gather":
            gather = functools.partial(c10d.all_gather_into, received, sent)
            comm.on_device(self._name, piece.device, gather)
        else:
            trade = functools.partial(dist.all_to_all, list(received), list(sent))
            comm.on_device(self._name, piece.device, trade)
