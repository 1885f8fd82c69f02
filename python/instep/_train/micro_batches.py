"""One rank's share of a step, as the calls that train on it see it."""

from collections.abc import Sequence
from typing import NamedTuple

from instep._comm.communicator import Communicator
from instep._comm.pool import Pool
from instep._loading.fetching import Batch
from instep._model.slots import Slot
from instep._train.pairwise_sum import PairwiseSum


class MicroBatch(NamedTuple):
    batch: Batch
    places: Sequence[int]
    seed: int
    is_first: bool
    """Of the whole step."""


class Share(NamedTuple):
    comm: Communicator
    counts: list[int]
    """Each rank's number of micro-batches."""
    samples: int
    """Of the whole step."""
    micro_batches: list[MicroBatch]
    head_seed: int
    pool: Pool

    def new_sum(self, name: str, slots: list[Slot], counts: list[int] | None = None) -> PairwiseSum:
        """By default with a term for each micro-batch."""
        return PairwiseSum(self.comm, name, counts or self.counts, slots, self.pool)

    def weight(self, micro_batch: MicroBatch) -> float:
        return len(micro_batch.places) / self.samples
