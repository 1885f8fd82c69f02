"""The one sum of gradients. Its bits depend on the terms' order, and not on who has which."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from instep import _core
from instep._comm.communicator import FOLLOWED, Communicator
from instep._comm.pool import Pool
from instep._model.slots import nothing, wide
from instep._support.errors import Error
from instep._support.postponed import Postponed
from instep._torch import objects
from instep._train.buckets import Bucket, Flat, suits_streaming
from instep._train.finishing import Finisher

Found = dict[int, Tensor]
"""By their places in the sum."""

Part = TypeVar("Part")


class Sum(Protocol):
    """Each rank puts in its micro-batches' tensors while `running`, and all trade their notes."""

    hooked: Sequence[int]
    """The places whose gradients should be put as soon as they are there."""

    def running(self) -> contextlib.AbstractContextManager[None]: ...
    def put(self, found: Found) -> None: ...
    def expect_last(self) -> None: ...
    def advance(self, ends_term: bool) -> None: ...
    def note(self) -> Any: ...
    def finish(self, notes: Sequence[Any]) -> Found: ...


class Forecast:
    """What earlier sums have shown. All ranks have the same `buckets`."""

    def __init__(self) -> None:
        self.buckets: list[int] = []
        """Those in use. They are summed without asking who has anything for them."""
        self.has_repeats = False
        """Whether a gradient has come twice in a backward pass, as with reentrant checkpoints."""


class _Note(NamedTuple):
    unused: list[int] | None
    """The places without a dense term on its rank; None for all."""
    sparse: list[Found] | None


def push(
    parts: list[Part | None], term: Part | None, additions: int, add: Callable[[Part, Part], Part]
) -> None:
    """A step along the tree. None adds nothing."""
    parts.append(term)
    for _ in range(additions):
        right, left = parts.pop(), parts[-1]
        parts[-1] = right if left is None else left if right is None else add(left, right)


@functools.lru_cache(32)
def tree_of(counts: tuple[int, ...], hosts: tuple[tuple[int, ...], ...] = ()) -> _core.PairwiseSum:
    return _core.PairwiseSum(counts, hosts)


class _Stack:
    """One bucket's parts on this rank."""

    def __init__(self, bucket: Bucket, pool: Pool) -> None:
        self.bucket, self._pool = bucket, pool
        self.parts: list[Flat | None] = []
        self.open: Flat | None = None
        self._spare: list[Flat] = []

    def reserve(self, count: int) -> None:
        held = len(self._spare) + sum(each is not None for each in self.parts)
        self._spare += [self._new() for _ in range(max(1, count) - held)]

    def take(self) -> Flat:
        return self._spare.pop() if self._spare else self._new()

    def close(self, filled: set[int], additions: int) -> None:
        flat, self.open = self.open, None
        if flat is not None and not filled.issuperset(flat.views):
            for at in flat.views.keys() - filled:
                flat.views[at].fill_(nothing(self.bucket.dtype))
        push(self.parts, flat, additions, self._added)

    def give_up(self, count: int) -> None:
        """After a failure, any memory will do."""
        self._spare += filter(None, (self.open, *self.parts))
        self.open, self.parts = None, [None] * count

    def final_parts(self) -> list[Flat]:
        """At least one, since the first gets the sum."""
        flats = [each or self._blank() for each in self.parts] or [self.take()]
        self._spare.clear()
        return flats

    def _blank(self) -> Flat:
        (flat := self.take()).tensor.fill_(nothing(self.bucket.dtype))
        return flat

    def _new(self) -> Flat:
        bucket = self.bucket
        return Flat(bucket, self._pool.empty(bucket.length, bucket.dtype, bucket.device))

    def _added(self, left: Flat, right: Flat) -> Flat:
        left.tensor.add_(right.tensor)
        self._spare.append(right)
        return left


class PairwiseSum:
    """`counts` are the ranks' numbers of terms. Making one takes the memory that it must have."""

    def __init__(
        self,
        comm: Communicator,
        name: str,
        counts: Sequence[int],
        buckets: list[Bucket],
        forecast: Forecast,
        pool: Pool,
    ) -> None:
        self._comm, self._name, self._forecast, self._pool = comm, name, forecast, pool
        self._counts = tuple(counts)
        self._tree = tree_of(self._counts, hosts := tuple(map(tuple, comm.core.hosts)))
        self._term, self._part_count = sum(counts[: comm.rank]), self._tree.part_counts[comm.rank]
        self._stacks = [_Stack(each, pool) for each in buckets]
        self._stack_of = {at: each for each in self._stacks for at in each.bucket.places}
        self.hooked: Sequence[int] = [at for each in buckets if each.is_large for at in each.places]
        self._filled: set[int] = set()  # In this term.
        self._fired: set[int] = set()  # In this micro-batch.
        self._used: set[int] = set()
        self._sparse: Found = {}
        self._sparse_parts: list[Found | None] = []
        self._results: dict[_Stack, list[Flat]] = {}
        self._due = [self._stacks[number] for number in forecast.buckets]
        self._finisher = self._prepare(self._due)
        self._failure = Postponed()
        self._is_last = False
        # On one host's cores, the sum would only take turns with the backward pass.
        self._gains = len({each.device for each in buckets}) == 1 and (
            not buckets[0].is_staged or (buckets[0].device.type == "cpu" and len(hosts) > 1)
        )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Collective. A rank that raises still joins the sums, and `note` raises its error."""
        try:
            try:
                yield
            except Exception as error:
                self._failure.error = error
                for stack in self._due:
                    stack.give_up(self._part_count)
            while self._due:
                self._launch(self._due.pop(0), aside=False)
            self._finisher.wait()
        except BaseException as error:  # Another rank may be waiting for a handover.
            how = f"was interrupted by {type(error).__name__} in {self._name}()"
            self._comm.abandon(FOLLOWED if isinstance(error, Error) else how)
            raise

    @torch.no_grad()
    def put(self, found: Found) -> None:
        """Adds to the term. It keeps no tensor, since a CUDA graph would write that again."""
        if not self._fired.isdisjoint(found):
            self._forecast.has_repeats = True
        fresh: tuple[list[Tensor], list[Tensor]] = [], []
        again: tuple[list[Tensor], list[Tensor]] = [], []
        stack_of, filled, results = self._stack_of, self._filled, self._results
        for at, value in found.items():
            stack = stack_of[at]
            if results and stack in results:
                raise ValueError(
                    "a gradient came in two parts, after the first had been sent. Pass "
                    "use_reentrant=False to checkpoint, or repeat this step"
                )
            if value.layout is not torch.strided:
                if value.is_sparse:
                    _add_sparse(self._sparse, {at: value.to(wide(value.dtype), copy=True)})
                    continue
                value = value.to_dense()
            if stack.open is None:
                stack.open = stack.take()
            view = stack.open.views[at]
            if at not in filled and stack.bucket.is_large and suits_streaming(view, value):
                _core.copy_past_cache(view, value)
            else:
                targets, sources = again if at in filled else fresh
                targets.append(view)
                sources.append(value)
            filled.add(at)
        objects.copy_each(*fresh)
        objects.add_each(*again)
        self._fired.update(found)
        while self._is_last and self._due and self._fired.issuperset(self._due[0].bucket.places):
            self._due[0].close(self._filled, self._tree.additions_after(self._term))
            self._launch(self._due.pop(0), aside=True)

    def expect_last(self) -> None:
        """Before this rank's last backward pass, during which whole buckets may leave."""
        self._is_last = self._gains and self._comm.size > 1 and not self._forecast.has_repeats

    @torch.no_grad()
    def advance(self, ends_term: bool) -> None:
        """After each micro-batch."""
        self._fired.clear()
        if not ends_term:
            return
        additions = self._tree.additions_after(self._term)
        for stack in self._stacks:
            if stack not in self._results:
                stack.close(self._filled, additions)
        push(self._sparse_parts, self._sparse or None, additions, _add_sparse)
        self._used |= self._filled
        self._term, self._filled, self._sparse = self._term + 1, set(), {}

    def note(self) -> _Note:
        self._failure.raise_if_any()
        unused = list(self._stack_of.keys() - self._used) if self._used else None
        sparse = [each or {} for each in self._sparse_parts] if any(self._sparse_parts) else None
        return _Note(unused, sparse)

    @torch.no_grad()
    def finish(self, notes: Sequence[_Note]) -> Found:
        """Collective. The sums of the places that had any term, on every rank."""
        lists = [each.unused for each in notes if each.unused is not None]
        unused = set(self._stack_of).intersection(*lists)
        used = [n for n, x in enumerate(self._stacks) if not unused.issuperset(x.bucket.places)]
        self._forecast.buckets = sorted({*used, *self._forecast.buckets})
        if late := [self._stacks[n] for n in used if self._stacks[n] not in self._results]:
            with self._comm.agree(self._name):
                self._finisher = self._prepare(late)
            for stack in late:
                self._launch(stack, aside=False)
            self._finisher.wait()
        sums = {at: view for x in self._results.values() for at, view in x[0].views.items()}
        self._results.clear()
        for at in unused:
            sums.pop(at, None)
        if any(each.sparse for each in notes):
            with self._comm.agree(self._name):
                self._finish_sparse(notes, sums)
        return sums

    def _prepare(self, stacks: list[_Stack]) -> Finisher:
        for stack in stacks:
            stack.reserve(self._part_count)
        buckets = (each.bucket for each in stacks)
        return Finisher(self._comm, self._name, self._tree, buckets, self._pool)

    @torch.no_grad()
    def _launch(self, stack: _Stack, aside: bool) -> None:
        self._results[stack] = flats = stack.final_parts()
        own = [each.tensor for each in flats[: self._part_count]]
        self._finisher.finish(stack.bucket, own, flats[0].tensor, aside)

    def _finish_sparse(self, notes: Sequence[_Note], sums: Found) -> None:
        tree = tree_of(self._counts)
        parts = [
            {at: value.cpu() for at, value in part.items()}
            for note, count in zip(notes, tree.part_counts, strict=True)
            for part in note.sparse or [{}] * count
        ]
        for into, other in tree.last_additions:
            _add_sparse(parts[into], parts[other])
        for at, value in parts[0].items():
            value = value.to(self._stack_of[at].bucket.device)
            sums[at] = sums[at].add_(value) if at in sums else value


def _add_sparse(sums: Found, other: Found) -> Found:
    """At most two values meet, in either order."""
    for at, value in other.items():
        sums[at] = (sums[at] + value.coalesce() if at in sums else value).coalesce()
    return sums
