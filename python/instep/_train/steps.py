"""Training steps whose bits do not depend on the number of ranks."""

from collections.abc import Iterator
from typing import Any

import torch

from instep._comm.communicator import Communicator
from instep._comm.pool import Pool
from instep._job.lookup import Group, communicator_of
from instep._loading.batches import GlobalBatches
from instep._loading.passes import Passes
from instep._loading.position import Pass
from instep._loading.shares import MicroBatches
from instep._support import checks
from instep._support.warn import warn
from instep._train.step import Step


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
        seed: The same on all ranks. It decides all random draws, in the dataset and in the model.
        drop_last: Whether to leave out a last global batch that is short.
        sampler: Instead of `shuffle`, the global order, as for `Loader`.
        batch_sampler: Instead of the order and `global_batch_size`, the global batches.
        group: A torch process group; by default all ranks.
        **data_loader_args: For torch's DataLoader. `collate_fn` gets one micro-batch at a time.

    Attributes:
        dataset, global_batch_size, micro_batch_size: As given.

    Raises:
        TypeError, ValueError: An argument is wrong. The other ranks get instep.RemoteError.
        instep.MismatchError: The ranks differ in their data, settings or sampler.

    Notes:
        - Each rank gets consecutive micro-batches, or none, and no sample is a filler. It loads all
          those of a step at once. A stream that raises ends the pass on its rank.
        - A thread count that differs between ranks or from a loaded state's gets a warning, since
          the bits then differ. So does a state with another `micro_batch_size`.
        - It keeps the CPU memory of its sums for later steps, until it is deleted.
        - The notes of `Loader` on streams, random draws, comparing data and trainers apply here
          too.
    """

    __module__ = "instep"  # The name that pickles use.
    _name = "Steps"
    _threads: list[int] | None = None

    def __init__(
        self,
        dataset: Any,
        *,
        global_batch_size: int | None = None,
        micro_batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        sampler: Any = None,
        batch_sampler: Any = None,
        group: Group = None,
        **data_loader_args: Any,
    ) -> None:
        self.micro_batch_size = micro_batch_size
        order = global_batch_size, shuffle, seed, drop_last, sampler, batch_sampler
        self._set_up(dataset, *order, group, data_loader_args)
        self._compare_threads(communicator_of(group))

    def __iter__(self) -> Iterator[Step]:
        """One pass, from the epoch's start or a loaded position.

        Raises:
            ValueError: A loaded position does not fit the dataset's length or the sampler's order.
        """
        for earlier, loaded in enumerate(self._pass()):
            if earlier and not loaded.of.is_trained:  # The loop uses its steps in some other way.
                loaded.of.counted = loaded.number + 1
            yield (step := Step(loaded, self._seed, self._group, self._check, self._pool))
            step._raise_unseen_error()

    def _equip(self) -> None:
        super()._equip()
        self._pool = Pool()

    def _check_own_arguments(self) -> dict[str, Any]:
        self.micro_batch_size = checks.integer("micro_batch_size", self.micro_batch_size, 1)
        return {"micro_batch_size": self.micro_batch_size}

    def _deal(
        self, current: Pass, whole: GlobalBatches | None, rank: int, size: int
    ) -> MicroBatches:
        return MicroBatches(rank, size, self.micro_batch_size)

    def _conditions(self) -> dict[str, int]:
        return {"micro_batch_size": self.micro_batch_size, "threads": torch.get_num_threads()}

    def _check(self, current: Pass) -> None:
        super()._check(current)
        self._compare_threads(communicator_of(self._group))

    def _compare_threads(self, comm: Communicator) -> None:
        threads = comm.all_gather(self._name, torch.get_num_threads())
        if len(set(threads)) > 1 and threads != self._threads:
            warn(
                f"the ranks' thread counts are {threads}, so the bits will depend on which rank "
                "gets which micro-batch. Call torch.set_num_threads(n) with one n on all"
            )
        self._threads = threads
