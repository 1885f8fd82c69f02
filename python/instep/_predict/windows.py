"""Predicts whole volumes from overlapping windows, which all ranks share."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Subset

from instep._comm.communicator import Communicator
from instep._comm.progress import Progress
from instep._job import surviving
from instep._job.lookup import Group, communicator_of, position_in_job
from instep._loading.same_data import SameData
from instep._loading.sampling import drawn_seed
from instep._predict import heads
from instep._predict.canvas import Canvas, Post
from instep._predict.one_by_one import Start, one_by_one
from instep._predict.replica import Replica
from instep._predict.stream import conclude, loop_body
from instep._predict.window_batches import WindowBatches, one_or_each
from instep._predict.window_run import NAME, PARTS, WindowRun
from instep._support import checks, rng
from instep._support.errors import Error
from instep._support.postponed import Postponed

_MANY_RANKS = 4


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
    post: Post = None,
    key: Any = "image",
    margin: Any = None,
) -> Iterator[tuple[int, Any]]:
    """Runs `fn` on overlapping windows of each volume, and blends the outputs. Collective.

    Every rank loops over the result; the loop's body makes no collective calls. Placement, padding
    and weights are those of MONAI's `sliding_window_inference`. The bits are the same on any number
    of ranks. If the root leaves its loop early, the other ranks' loops end too. Inside the `fn` of
    `prepare` it acts alone, which is the faster way through many scans.

    Args:
        fn: Maps windows of shape `(batch, channels, *size)` to `(batch, channels_out, *size)`,
            without gradients; or to a tuple or dict of such heads, each at any resolution. It moves
            the windows to its device itself, and makes no collective calls.
        volumes: A list or dataset of tensors or arrays of shape `(channels, *space)`, or of dicts
            that hold one, the same on every rank. Their shapes may differ; one that is smaller than
            a window is padded with 0. An array is read window by window, so it may lie in a file.
        size: A window's length, as one number or one for each dimension of space; -1 is all of it.
        overlap: The least part of a window that the next one shares, from 0 to below 1; one number
            or one for each dimension.
        mode: "constant" weighs a window's voxels alike, and "gaussian" favours its centre.
        batch_size: The most windows in one call of `fn`. They are all of one volume.
        model: The module that `fn` calls; a module passed as `fn` is its own. It gets rank 0's
            buffers, and a DDP wrapper in it does not communicate. FSDP2 may have sharded it.
        root: The rank of `group` that gets the outputs.
        eval: Whether `model` runs in eval mode. The loop's body sees its former mode.
        progress: Whether to show a bar on a terminal.
        group: A torch process group; by default all ranks.
        post: Maps a finished part of the scores, of shape `(channels_out, *space)`, voxel by voxel,
            as `argmax` does. Only its results are kept. It serves every head, unless it is a dict
            of functions by the heads' keys or positions.
        key: Where a dict has its volume.
        margin: The voxels that an unpadded network loses at each side of a window; one number or
            one for each dimension. The volume is padded by as many, so the output has its shape. By
            default a smaller output counts as cropped, unless its size divides the window's.

    Returns:
        An iterator of `(index, output)` on the root, in order, with the heads that `fn` has. Each
        has the shape `(channels_out, *space)` at its own resolution, and lies in CPU memory. Scores
        are float32 unless `fn` gives float64. Integers and booleans keep their type, and come from
        the window whose centre is nearest. On the other ranks it yields nothing.

    Raises:
        ValueError: On every rank, naming the volume, if `size`, `overlap` or an output is bad, or
            may be either cropped or of another resolution. The volumes before it have been yielded.
        RemoteError: Another rank's `fn`, `post` or `volumes` raised, or it had too little memory.
            That rank gets its own exception, and the group stays usable.
        MismatchError: The ranks differ in their volumes, their arguments, or the model's weights.

    Notes:
        - Windows are `int(size * (1 - overlap))` apart, and the last ends with the volume. The
          Gaussian has a deviation of an eighth of `size`, and a floor of 0.001.
        - Ranks predict for up to 2 seconds or 32 MiB of outputs, and then each blends its tiles of
          the volume, on the outputs' device. Together they hold about one slab of windows' scores.
          Random draws follow from the volume and the batch.
        - The output of a MONAI MetaTensor has its volume's metadata, with the affine of its own
          resolution. `Compose.inverse` takes it back to its file's grid, and integers by their
          nearest neighbour. It does not undo `NormalizeIntensity`: scores have other units.
    """

    def begin(comm: Communicator, volumes: Any, root: int, start: Start | None) -> WindowRun:
        with comm.agree(NAME) as call:
            root = comm.check_root(root)
            gaussian = checks.choice("mode", mode, ["constant", "gaussian"]) == "gaussian"
            for each in post.values() if isinstance(post, Mapping) else [post] * (post is not None):
                checks.function("post", each)
            replica = Replica(fn, model, eval)
            batches = WindowBatches(volumes, key, size, overlap, batch_size)
            lost = None
            if margin is not None:
                lost = one_or_each(
                    "margin", margin, lambda name, each: checks.integer(name, each, 0)
                )
                batches.start(lost)
            call.count = drawn_seed(comm) if start is None else 0
            call.terms.update(root=root, gaussian=gaussian, margin=lost, post=post is not None)
            call.terms.update(**batches.terms, **replica.terms)
        start = start or Start(call.count, 0, 0)
        batches.seed(start.seed, start.volume)
        SameData(volumes, {}).require(comm, NAME)
        replica.align(comm, NAME)
        # Among many ranks, taking in all the scores is the root's share of the work.
        spared = root if post is None and comm.size >= _MANY_RANKS else None
        owners = [rank for rank in range(comm.size) if rank != spared]
        # Inside prepare(), every rank is alone.
        is_shown = progress and (comm.size > 1 or position_in_job(None)[0] == 0)
        return WindowRun(
            comm,
            root,
            replica,
            batches,
            rng.Seeds(start.seed, "model", start.batch),
            functools.partial(Canvas, owners=owners, gaussian=gaussian, post=post),
            functools.partial(heads.margin_of, callbacks=(fn, model)) if margin is None else None,
            Progress(comm, NAME, batches.volumes, is_shown, PARTS),
        )

    def one(comm: Communicator, root: int, start: Start) -> tuple[list[tuple[int, Any]], int]:
        run = begin(comm, Subset(volumes, [start.volume]), root, start)
        return list(_results(run)), run.batches.count

    if member := surviving.member():
        return one_by_one(member, volumes, root, group, one)
    return _results(begin(communicator_of(group), volumes, root, None))


def _results(run: WindowRun) -> Iterator[tuple[int, Any]]:
    """The loop's body runs with the program's own modes and random state."""
    with run.bar, contextlib.closing(run):
        try:
            while not run.has_ended:
                with run.replica.predicting():
                    while not (run.whole or run.has_ended):
                        run.turn()
                while run.whole:
                    with loop_body(run.comm, NAME):
                        yield run.whole.popleft()  # Keeps no reference, so that it can be freed.
        except GeneratorExit:
            # Only the root has a loop body that can break, so it takes the others along.
            # Nobody could catch an error here; the group's next call reports a lost rank.
            with contextlib.suppress(Error, ValueError):
                if not run.has_ended:
                    run.turn(leaving=True)
                conclude(run.comm, NAME, Postponed())
            raise
        except (KeyboardInterrupt, SystemExit) as error:
            run.comm.abandon(f"left {NAME}() with {type(error).__name__}")
            raise
        conclude(run.comm, NAME, run.failure)
