"""One call of `predict_windows`, which all ranks go through in turns.

In a turn they predict some batches, trade the pieces of the outputs, blend the tiles that they own,
and send the finished ones to the root.
"""

import collections
import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from instep import _core
from instep._comm.communicator import Communicator
from instep._comm.progress import Progress
from instep._job.callbacks import without_collectives
from instep._predict.canvas import Canvas, Finished
from instep._predict.heads import Heads, split
from instep._predict.replica import Replica
from instep._predict.stream import Unfit
from instep._predict.trade import trade
from instep._predict.window_batches import Place, Plan, WindowBatches
from instep._support import limits, rng
from instep._support.postponed import Postponed

NAME = "predict_windows"
PARTS = 1 << 10  # Of a volume, in the progress bar.

# What a rank does in one turn. Long turns hide differences in speed, and short ones show errors.
_TURN_BYTES, _TURN_SECONDS, _TURN_BATCHES = 32 * limits.MIB, 2.0, 64
_ALTERNATIVE = "Make it before or after the loop."


class _Done(NamedTuple):
    batch: int
    heads: Heads
    device: str


@dataclasses.dataclass
class _Report:
    """What a rank tells the others after its batches."""

    stops: bool
    """Whether the root has left its loop, so that this turn is dropped."""
    failed: bool = False
    tickets: int = 0
    load: float = 0
    """The greatest part of a turn that one batch has taken."""
    done: list[_Done] = dataclasses.field(default_factory=list)
    places: list[Place] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class WindowRun:
    """Making one is collective."""

    comm: Communicator
    root: int
    replica: Replica
    batches: WindowBatches
    seeds: rng.Seeds
    new_canvas: Callable[[Plan, Heads], Canvas]
    margin_of: Callable[[Plan, Heads], list[int]] | None
    """None once the user has said."""
    bar: Progress

    def __post_init__(self) -> None:
        self.whole: collections.deque[tuple[int, Any]] = collections.deque()
        self.failure = Postponed()
        self.has_ended = self.batches.volumes == 0
        self._in_step = bool(self.replica.sharded) and self.comm.size > 1
        self._counter: _core.Counter | None = _core.Counter(self.comm.core, 0, f"{NAME}()")
        self._tickets = self._next = 0  # Drawn before this turn, and its first batch.
        self._each = 1  # Batches for each rank in this turn.
        self._plans: collections.deque[Plan] = collections.deque()  # Not yet blended.
        self._canvases: dict[tuple[int, Heads], Canvas] = {}
        self._open: dict[int, Canvas] = {}  # By volume, in order.
        self._device: torch.device | None = None

    def close(self) -> None:
        self._counter = None  # Frees its slot, however long a traceback keeps this object.

    def turn(self, leaving: bool = False) -> None:
        report = _Report(stops=leaving)
        sent: list[list[Tensor]] = [[] for _ in range(self.comm.size)]
        end = self._next + self._each * self.comm.size
        if self._in_step:
            self._predict_in_step(report, sent)
        elif not report.stops:
            self._predict(report, sent, end)
        if not report.stops and not self.failure:
            with self._noting_failure():
                self.batches.seek(end - 1)
        plans, self.batches.plans = self.batches.plans, []
        report.failed, report.places = bool(self.failure), [each.place for each in plans]
        reports: list[_Report] = self.comm.all_gather(NAME, report)
        self.has_ended = any(each.stops or each.failed for each in reports)
        if any(each.stops for each in reports):
            return
        self._tickets += sum(each.tickets for each in reports)
        self._accept(plans, reports)
        done = [(each, rank) for rank, its in enumerate(reports) for each in its.done]
        done.sort(key=lambda pair: pair[0].batch)
        if done and not self._starts_anew(done[0][0]):
            self._blend(done, sent)
        if self.comm.size > 1 and not self._in_step:
            self._each = max(int(1 / max(1 / _TURN_BATCHES, *(each.load for each in reports))), 1)

    def _predict(self, report: _Report, sent: list[list[Tensor]], end: int) -> None:
        """Whichever batch is next whenever this rank comes free."""
        assert self._counter is not None
        most = self._each * 3 // 2
        with self._noting_failure():
            for _ in range(most):
                batch = self._next + self._counter.add(1) - self._tickets
                report.tickets += 1
                if batch >= end or (plan := self.batches.seek(batch)) is None:
                    break
                start = time.monotonic()
                output = self._run(batch, self.batches.windows(plan, batch))
                report.load = max(report.load, (time.monotonic() - start) / _TURN_SECONDS)
                self._cut(plan, batch, output, report, sent, copy=most > 1)
                del output

    def _predict_in_step(self, report: _Report, sent: list[list[Tensor]]) -> None:
        """A sharded model needs every rank for every batch. An idle one's output is dropped."""
        batch, plan, windows = self._next + self.comm.rank, None, None
        with self._noting_failure():
            if not report.stops and (plan := self.batches.seek(batch)):
                windows = self.batches.windows(plan, batch)
        kind = None if windows is None else (windows.shape, windows.dtype, windows.device.type)
        stops, kinds = zip(*self.comm.all_gather(NAME, (report.stops, kind)), strict=True)
        if any(stops) or kinds[0] is None:
            return
        with self._noting_failure():
            with self.replica.lockstep(self.comm, NAME):
                shape, dtype, device = kinds[0]
                idle = windows is None
                given = torch.zeros(shape, dtype=dtype, device=device) if idle else windows
                output = self._run(batch, given)
            if plan is not None and not idle:
                self._cut(plan, batch, output, report, sent, copy=False)

    def _run(self, batch: int, windows: Any) -> Any:
        with self._alone("fn"):
            return self.replica.run(self.seeds.at(0, batch), windows)

    def _cut(
        self,
        plan: Plan,
        batch: int,
        output: Any,
        report: _Report,
        sent: list[list[Tensor]],
        copy: bool,
    ) -> None:
        """With `copy` if `fn`, which may reuse its memory, can run again before the trade."""
        heads, tensors = split(plan, len(plan.windows_of(batch)), output)
        for share in self._canvas(plan, heads).shares(batch):
            values = tensors[share.head][share.window][share.piece.in_window]
            sent[share.owner].append(
                values.clone(memory_format=torch.contiguous_format) if copy else values
            )
        self._device = tensors[0].device
        report.load = max(report.load, sum(each.nbytes for each in tensors) / _TURN_BYTES)
        report.done.append(_Done(batch, heads, self._device.type))

    def _canvas(self, plan: Plan, heads: Heads) -> Canvas:
        if (key := (plan.place.volume, heads)) not in self._canvases:
            self._canvases[key] = self.new_canvas(plan, heads)
        return self._canvases[key]

    def _accept(self, plans: list[Plan], reports: list[_Report]) -> None:
        """Those that all ranks have loaded alike."""
        for plan, *places in zip(plans, *(each.places for each in reports), strict=False):
            if len(set(places)) > 1:
                rank = next(at for at, place in enumerate(places) if place != places[0])
                self.has_ended = True
                self.failure.error = self.failure.error or places[0].unfit(
                    f"every rank must load the same volumes, but rank {rank} has other shapes"
                )
                return
            self._plans.append(plan)

    def _starts_anew(self, first: _Done) -> bool:
        """The first output shows whether `fn` crops, and so where the windows must lie."""
        if first.batch or self.margin_of is None or not self._plans or any(self._plans[0].margin):
            return False
        margin = [0]
        with contextlib.suppress(Exception):  # Blending meets it again.
            margin = self.margin_of(self._plans[0], first.heads)
        if any(margin):
            self.batches.start(margin if len(set(margin)) > 1 else margin[0])
            self._plans.clear()
            self._canvases.clear()
            self.failure.error, self.has_ended = None, False  # It is met again, in its turn.
        return any(margin)

    def _blend(self, done: list[tuple[_Done, int]], sent: list[list[Tensor]]) -> None:
        kinds = {each.device for each, _ in done}
        device = torch.device(kinds.pop() if len(kinds) == 1 else "cpu")
        if self._device is not None and self._device.type == device.type:
            device = self._device
        received = list(map(collections.deque, trade(self.comm, NAME, sent, device)))
        sent.clear()
        work, finished = self._in_order(done), list[Finished]()
        with self._noting_failure(), self._alone("post"):
            for canvas, batch, rank in work:
                for share in canvas.shares(batch):
                    if share.owner == self.comm.rank:
                        tile = canvas.blend(share, received[rank].popleft().to(device))
                        if tile and self.comm.rank == self.root:
                            canvas.paste(tile)
                        elif tile:
                            finished.append(tile)
        self._deliver(finished)

    def _in_order(self, done: list[tuple[_Done, int]]) -> list[tuple[Canvas, int, int]]:
        """The batches that can be blended, and who has each. All ranks find the same."""
        work = []
        for (batch, heads, _), rank in done:
            if batch != self._next or not self._plans:
                break
            plan = self._plans[0]
            with self._noting_failure():
                work.append((self._opened(plan, heads), batch, rank))
                self._next += 1
            if batch == self._next:
                break
            if self.comm.rank == 0:
                at, count = batch - plan.batches.start, len(plan.batches)
                self.bar.advance(PARTS * (at + 1) // count - PARTS * at // count)
            if self._next == plan.batches.stop:
                del self._canvases[self._plans.popleft().place.volume, heads]
        return work

    def _opened(self, plan: Plan, heads: Heads) -> Canvas:
        if (volume := plan.place.volume) not in self._open:
            if self.margin_of and self.margin_of(plan, heads) != plan.margin:
                raise plan.place.unfit(
                    f"fn must return the shape [windows, channels, {str(plan.core)[1:]} as for the "
                    f"first volume, but it returned {heads}"
                )
            self._open[volume] = self._canvas(plan, heads)
        if heads != (before := self._open[volume].heads):
            raise plan.place.unfit(f"fn returned {before} for one window, but {heads} for another")
        return self._open[volume]

    def _deliver(self, finished: list[Finished]) -> None:
        parts = self.comm.gather(NAME, finished, self.root) if self.comm.size > 1 else None
        with self._noting_failure():
            for tile in itertools.chain(*parts or ()):
                self._open[tile.volume].paste(tile)
        with self._noting_failure():
            for volume, canvas in list(self._open.items()):
                is_root = self.comm.rank == self.root
                if self._next < canvas.plan.batches.stop or (is_root and canvas.missing):
                    break
                del self._open[volume]
                if is_root:
                    self.whole.append((volume, canvas.whole()))
        with self.comm.agree(NAME) as ends:
            ends.flag = bool(self.failure) or self.batches.is_past(self._next)
        self.has_ended |= ends.flag

    def _alone(self, callback: str) -> contextlib.AbstractContextManager[None]:
        if self.comm.size == 1:
            return contextlib.nullcontext()
        return without_collectives(f"{NAME}()'s {callback}", _ALTERNATIVE)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # A fault of an earlier volume may show later.
            known = self.failure.error
            if known is None or (
                isinstance(error, Unfit) and isinstance(known, Unfit) and error.order < known.order
            ):
                self.failure.error = error
