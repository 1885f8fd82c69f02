"""Training steps whose bits do not depend on the number of ranks."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch

from instep._comm.communicator import Communicator
from instep._comm.pool import Pool
from instep._job import surviving
from instep._job.lookup import Group, communicator_of
from instep._loading import loader_state
from instep._loading.batches import GlobalBatches
from instep._loading.passes import Passes
from instep._loading.position import Pass
from instep._loading.shares import MicroBatches
from instep._model.rules import check_merge
from instep._support import checks
from instep._support.warn import warn
from instep._torch.determinism import prepare_cublas
from instep._train.epochs import Epochs, note_loader
from instep._train.pacing import Pacing
from instep._train.step import Step
from instep._train.work import Settings


class Steps(Passes[MicroBatches]):
    """Training steps that give the same bits on any number of ranks and hosts, and after a resume.

    The global batches, epochs and state are those of `Loader`. Each global batch is cut into
    micro-batches, whatever the number of ranks, and these are dealt out whole. Iterating yields a
    step for each; `step.backward(model, loss_fn)` takes the place of the forward and backward pass.

    Making one is collective.

    Args:
        dataset: A map-style dataset or an IterableDataset, the same on all ranks.
        global_batch_size: The samples of one step, over all ranks.
        micro_batch_size: The most samples that the model, and so BatchNorm, sees at a time.
        shuffle: Whether each epoch has another order, which depends on `seed` and the epoch.
        seed: Decides all random draws, in the dataset and in the model. By default it is drawn
            from torch's generator; rank 0's counts, and a loaded state brings its own.
        drop_last: Whether to leave out a last global batch that is short.
        sampler: Instead of `shuffle`, the global order, as for `Loader`.
        batch_sampler: Instead of the order and `global_batch_size`, the global batches.
        accumulate: How many consecutive micro-batches make a chain, which one rank adds up in
            place. With one chain a rank, memory is DDP's. Like the sizes, it decides the bits.
        merge: `{pattern: rule}` for the buffers and attributes that a forward pass changes, with
            `fnmatch` patterns for their names. "mean" and "sum" apply to the micro-batches'
            changes, and "max", "min" and "first" to their values. torch's own layers need none.
        deterministic: Whether `backward` runs with deterministic kernels, and on all ranks with
            rank 0's thread count, or a loaded state's.
        check: For debugging. Each micro-batch runs again, in another order, and any difference is
            a ValueError.
        group: A torch process group; by default all ranks.
        **data_loader_args: For torch's DataLoader. `collate_fn` gets one micro-batch at a time.

    Attributes:
        dataset, global_batch_size, micro_batch_size: As given.

    Raises:
        TypeError, ValueError: An argument is wrong. The other ranks get instep.RemoteError.
        instep.MismatchError: The ranks differ in their data, settings or sampler.

    Notes:
        - Each rank gets consecutive chains, fewer if it is slow; with a sharded model,
          micro-batches in turn. It loads all those of a step at once. A stream that raises ends the
          pass on its rank.
        - A last micro-batch of one sample is evened out with the one before, if `micro_batch_size`
          is over 2. A state of release 0.2 keeps its cut.
        - Loading a state with another `micro_batch_size` or `accumulate` gets a warning: the run
          goes on, with other bits than an unbroken one.
        - It keeps the CPU memory of its sums for later steps, until it is deleted.
        - The notes of `Loader` on streams, random draws, comparing data and trainers apply here
          too.
    """

    __module__ = "instep"  # The name that pickles use.
    _name = "Steps"
    # Older pickles lack these.
    _accumulate, _deterministic, _checks, _evens_out = 1, True, False, False
    _merge: Mapping[str, str] = {}
    _epochs: Epochs | None = None
    _loops = 0
    _thread_count, _has_loaded_threads, _interleaves = 0, False, False

    def __init__(
        self,
        dataset: Any,
        *,
        global_batch_size: int | None = None,
        micro_batch_size: int,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        sampler: Any = None,
        batch_sampler: Any = None,
        accumulate: int = 1,
        merge: Mapping[str, str] | None = None,
        deterministic: bool = True,
        check: bool = False,
        group: Group = None,
        **data_loader_args: Any,
    ) -> None:
        self.micro_batch_size, self._accumulate = micro_batch_size, accumulate
        self._merge = {} if merge is None else merge
        self._deterministic, self._checks, self._evens_out = bool(deterministic), bool(check), True
        if deterministic:
            prepare_cublas()
        order = global_batch_size, shuffle, seed, drop_last, sampler, batch_sampler

        def set_up() -> None:
            self._set_up(dataset, *order, group, data_loader_args)
            self._agree_on_threads(communicator_of(group), self._name)

        surviving.call(set_up)
        note_loader(self)

    def __iter__(self) -> Iterator[Step]:
        """One pass, from the epoch's start or a loaded position.

        Raises:
            ValueError: A loaded position does not fit the dataset's length or the sampler's order.
        """
        loop = self._epochs if self._epochs and self._epochs.begin_pass() else None
        with contextlib.nullcontext(False) if loop else surviving.plain_pass() as skips:
            if skips:
                return self.set_epoch(self.epoch + 1)
            for earlier, loaded in enumerate(self._pass()):
                if earlier and not loaded.of.is_trained:  # The loop uses its steps in another way.
                    loaded.of.counted = loaded.number + 1
                yield (step := Step(self, loaded))
                step._raise_unseen_error()
                if loop:
                    loaded.of.counted = loaded.number + 1
                    loop.between_steps()

    def epochs(
        self,
        count: int,
        state: MutableMapping[str, Any],
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Iterator[int]:
        """In place of `range(count)`, for a loop over steps that outlives its ranks. Collective.

        With a `checkpoint` it resumes from there, and saves between steps: as often as takes a
        fiftieth of the time, at its end, and after the step in which SIGTERM comes. That signal
        then ends all ranks, with status 143. Under `instep run`, newcomers join between steps.

        Args:
            count: The number of epochs. A first loop goes on from `self.epoch`.
            state: All that changes in training, as for `instep.save`. These steps' position,
                `.grad`, `requires_grad`, train modes and the global generators are added.
            checkpoint: A folder, as for `instep.save`.

        Raises:
            ValueError: The checkpoint is of other data, settings or optimiser arguments, or is past
                `count`; or as from `instep.load`.

        Notes:
            - After a resume or a join, the lines above the inner loop run again. `state` is loaded
              before and after them. A counter of that loop, as from `enumerate`, begins at 0.
            - The data is told by its length and by eight samples.
        """
        return iter(Epochs(self, count, state, checkpoint))

    def _equip(self) -> None:
        super()._equip()
        self._pool = Pool()
        # Another deal starts the workers again, and reads a stream again from its start.
        price = 5.0 if self._arguments.get("num_workers") else 0.25
        self._pacing = Pacing(math.inf if self._is_stream() else price)

    def _check_own_arguments(self) -> dict[str, Any]:
        self.micro_batch_size = checks.integer("micro_batch_size", self.micro_batch_size, 1)
        self._accumulate = checks.integer("accumulate", self._accumulate, 1)
        self._merge = check_merge(self._merge)
        return {
            "micro_batch_size": self.micro_batch_size,
            "accumulate": self._accumulate,
            "merge": self._merge,
            "deterministic": self._deterministic,
            "check": self._checks,
        }

    def _deal(
        self, current: Pass, whole: GlobalBatches | None, rank: int, size: int
    ) -> MicroBatches:
        cut = self.micro_batch_size, self._accumulate, self._evens_out
        return MicroBatches(rank, size, *cut, self._interleaves, self._pacing.paces(size))

    def _dealing(self) -> Any:
        rank, size = super()._dealing()
        return rank, size, self._interleaves, self._pacing.paces(size)

    def _stored(self, state: loader_state.LoaderState) -> loader_state.LoaderState:
        threads = self._thread_count or torch.get_num_threads()
        state.settings.update(micro_batch_size=self.micro_batch_size, threads=threads)
        if self._accumulate > 1:
            state.settings["accumulate"] = self._accumulate
        return state._replace(version=loader_state.EVENS_OUT) if self._evens_out else state

    def _adopt(self, state: loader_state.LoaderState) -> None:
        self._evens_out = state.version >= loader_state.EVENS_OUT
        if threads := state.settings.get("threads"):
            self._thread_count, self._has_loaded_threads = threads, True
        own = {"micro_batch_size": self.micro_batch_size, "accumulate": self._accumulate}
        for name, was in (own | {"accumulate": 1} | state.settings).items():
            if own.get(name, was) != was:
                warn(
                    f"the state was saved with {name}={was}, but here it is {own[name]}, so this "
                    "run will not have the bits of an unbroken one"
                )

    def _agree_on_threads(self, comm: Communicator, name: str) -> None:
        with comm.agree(name) as call:
            if comm.rank == 0:
                call.count = (
                    self._thread_count if self._has_loaded_threads else torch.get_num_threads()
                )
        self._thread_count = call.count

    def _work_settings(self) -> Settings:
        return Settings(
            self._thread_count if self._deterministic else None, self._checks, self._pool
        )
