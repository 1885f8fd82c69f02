"""Predicts whole volumes from overlapping windows, which all ranks share."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from instep import _core
from instep._comm.progress import Progress
from instep._job.lookup import Group, communicator_of
from instep._loading.same_data import SameData
from instep._predict.pieces import room_for
from instep._predict.replica import Replica, drawn_seed
from instep._predict.stream import Collector, Results, Sender, Stream, Unfit
from instep._predict.window_batches import Label, Planned, WindowBatches
from instep._support import checks
from instep._support.errors import Error
from instep._torch import metadata

_NAME = "predict_windows"
_PARTS = 1 << 10  # Of a volume, in the progress bar.
_OTHER_SHAPES = "every rank must load the same volumes, but this or an earlier one has other shapes"


def predict_windows(
    fn: Callable[[Tensor], Any],
    volumes: Any,
    *,
    size: Any,
    overlap: Any = 0.25,
    mode: str = "constant",
    batch_size: int = 1,
    model: nn.Module | None = None,
    root: int = 0,
    eval: bool = True,
    progress: bool = True,
    group: Group = None,
) -> Iterator[tuple[int, Tensor]]:
    """Runs `fn` on overlapping windows of each volume, and blends them on the root. Collective.

    Every rank loops over the result; the loop's body makes no collective calls. Placement, padding
    and weights are those of MONAI's `sliding_window_inference`. The bits are the same on any number
    of ranks. If the root leaves its loop early, the other ranks' loops end too.

    Args:
        fn: Maps windows of shape `(batch, channels, *size)` to `(batch, channels_out, *size)`,
            without gradients. It moves them to its device itself, and makes no collective calls.
        volumes: A list or dataset of tensors or arrays of shape `(channels, *space)`, the same on
            every rank. Their shapes may differ; one that is smaller than a window is padded with 0.
        size: A window's length, as one number or one for each dimension of space.
        overlap: The least part of a window that the next one shares, from 0 to below 1; one number
            or one for each dimension.
        mode: "constant" weighs a window's voxels alike, and "gaussian" favours its centre.
        batch_size: The most windows in one call of `fn`. They are all of one volume.
        model: The module that `fn` calls; a module passed as `fn` is its own. It gets rank 0's
            buffers, and a DDP wrapper in it does not communicate.
        root: The rank of `group` that gets the outputs.
        eval: Whether `model` runs in eval mode. The loop's body sees its former mode.
        progress: Whether to show a bar on a terminal.
        group: A torch process group; by default all ranks.

    Returns:
        An iterator of `(index, output)` on the root, in order. An output has the shape
        `(channels_out, *space)`, lies in CPU memory, and is float32 unless `fn` gives float64. That
        of a MONAI MetaTensor has its volume's metadata. On the other ranks it yields nothing.

    Raises:
        ValueError: On every rank, naming the volume, if `size`, `overlap` or an output is bad.
            The volumes before it have been yielded.
        RemoteError: Another rank's `fn` or `volumes` raised, or it had too little memory. That rank
            gets its own exception, and the group stays usable.
        MismatchError: The ranks differ in their volumes, their arguments, or the model's weights.

    Notes:
        - Windows are `int(size * (1 - overlap))` apart, and the last ends with the volume. The
          Gaussian has a deviation of an eighth of `size`, and a floor of 0.001. Unlike in MONAI, an
          output has the size of its window, and `size` takes no -1.
        - Ranks take the next batch as they come free, and may run ahead as far as in `assemble`.
          The root holds one unfinished output, and blends in the windows' order, on one thread and
          between its own batches. Random draws follow from the volume and the batch.
        - MONAI's `Compose.inverse` takes an output back to its file's grid. It also inverts
          `NormalizeIntensity`, so invert only the spatial transforms.
        - A model that FSDP has sharded is refused on more than one rank.
    """
    comm = communicator_of(group)
    stream = Stream(comm, _NAME)
    with comm.agree(_NAME) as call:
        stream.root = comm.check_root(root)
        gaussian = checks.choice("mode", mode, ["constant", "gaussian"]) == "gaussian"
        replica = Replica(fn, model, eval)
        if replica.sharded and comm.size > 1:
            raise ValueError(
                f"{_NAME}() cannot run a model that FSDP has sharded, since ranks take windows as "
                "they come free. Load its full state into a plain model"
            )
        batches = WindowBatches(fn, volumes, size, overlap, batch_size)
        call.count = drawn_seed(comm)
        call.terms.update(root=stream.root, gaussian=gaussian, **batches.terms, **replica.terms)
    batches.seed(call.count)
    SameData(volumes, {}).require(comm, _NAME)
    replica.align(comm, _NAME)
    own = _take_batches(_core.Counter(comm.core, stream.root, f"{_NAME}()"), batches)
    with comm.agree(_NAME):
        is_root = comm.rank == stream.root
        end = _Root(stream, batches, own, gaussian) if is_root else Sender(stream, own)
    bar = Progress(comm, _NAME, batches.volumes, progress, _PARTS)
    return _between_results(replica, end.run(bar), own)


def _take_batches(
    taken: _core.Counter, batches: WindowBatches
) -> Generator[tuple[Label, Tensor], None, None]:
    """Whichever is next whenever this rank comes free."""
    try:
        while predicted := batches.predict(taken.add(1)):
            yield predicted
    finally:
        del taken  # Frees its slot, however long a traceback keeps this frame.


def _between_results(replica: Replica, results: Any, own: Generator[Any, None, None]) -> Results:
    """The loop's body runs with the program's own modes and random state."""
    try:
        while True:
            with replica.predicting():
                found = list(itertools.islice(results, 1))
            if not found:
                return
            yield found.pop()  # Keeps no reference, so that the program can free it.
    finally:
        results.close()
        own.close()


class _Root(Collector):
    """Blends the batches in their order, between computing its own."""

    def __init__(
        self,
        stream: Stream,
        batches: WindowBatches,
        own: Iterator[tuple[Label, Tensor]],
        gaussian: bool,
    ) -> None:
        super().__init__(stream)
        self._batches, self._gaussian = batches, gaussian
        self._own: Iterator[tuple[Label, Tensor]] | None = own
        self._held: collections.deque[tuple[Label, Tensor]] = collections.deque()
        self._planned: collections.deque[Planned] = collections.deque()  # And not yet whole.
        batches.on_planned = self._planned.append
        self._output: _Output | None = None
        self._next = 0  # The batch to be blended.
        self._whole = 0

    def _collect(self, bar: Progress) -> Results:
        while self._whole < self._batches.volumes:
            self._read_labels(block=False)
            if (rank := self._holder()) is not None:
                if not self._blend_from(rank, bar):
                    return
                if self._output and self._output.blend.is_whole:
                    yield self._whole, self._finished()
            elif self._own is not None and not self._stopping and self._has_room():
                self._compute(self._own)
            elif not all(self._waiting.values()):
                self._read_labels(block=True)
            else:  # Each rank has ended or is past that batch, so it will never come.
                if not self._stopping:
                    self._failure = Unfit(f"volume {self._whole}: {_OTHER_SHAPES}")
                return

    def _holder(self) -> int | None:
        """The rank whose output is next, if that is here. A rank's batches ascend."""
        if self._held and self._held[0][0].batch == self._next:
            return self._comm.rank
        heads = ((rank, labels[0]) for rank, labels in self._waiting.items() if labels)
        return next((rank for rank, head in heads if head and head[0] == self._next), None)

    def _has_room(self) -> bool:
        held_bytes = sum(output.nbytes for _, output in self._held)
        return not _core.stream_is_full(len(self._held), held_bytes)

    def _compute(self, own: Iterator[tuple[Label, Tensor]]) -> None:
        with self._noting_failure():
            if (predicted := next(own, None)) is None:
                self._own = None
                return
            label, output = predicted
            self._held.append((label, output if label.batch == self._next else output.clone()))

    def _blend_from(self, rank: int, bar: Progress) -> bool:
        """Whether it went well."""
        if self._failure is not None and not self._planned:
            return False  # Loading this very volume may have failed.
        with self._noting_failure(but=Error):
            label, windows = self._take(rank)
            self._batches.seek(self._next)
            planned = self._planned[0]
            if label.place != planned.place:
                raise min(label.place, planned.place).unfit(f"{_OTHER_SHAPES} on rank {rank}")
            self._output = self._output or _Output(planned, label, self._gaussian)
            self._output.add(windows)
            done, count = self._next - planned.batches.start, len(planned.batches)
            bar.advance(_PARTS * (done + 1) // count - _PARTS * done // count)
            self._next += 1
            return True
        return False

    def _take(self, rank: int) -> tuple[Label, Tensor]:
        if rank == self._comm.rank:
            return self._held.popleft()
        label = Label(*self._waiting[rank].popleft() or ())
        windows = torch.empty(label.shape, dtype=label.dtype, device="cpu")
        self._receiver.take(rank, windows)
        return label, windows

    def _finished(self) -> Tensor:
        assert self._output is not None
        values, self._output = self._output.values, None
        self._whole += 1
        return metadata.with_state(values, self._planned.popleft().state)


class _Output:
    def __init__(self, planned: Planned, first: Label, gaussian: bool) -> None:
        self._place = planned.place
        self.blend = _core.Blend(planned.plan, gaussian)
        self.values = room_for(first.dtype, first.shape[1], *planned.place.shape[1:])

    def add(self, windows: Tensor) -> None:
        before, now = (
            f"{channels} channels of {each.dtype}"
            for channels, each in ((len(self.values), self.values), (windows.shape[1], windows))
        )
        if before != now:
            raise self._place.unfit(f"fn returned {before} for one window, but {now} for another")
        self.blend.add(windows, self.values)
