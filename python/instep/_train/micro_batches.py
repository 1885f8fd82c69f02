"""One rank's share of a step, as the calls that train on it see it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from instep._comm.communicator import Communicator
from instep._loading.fetching import Batch


class MicroBatch(NamedTuple):
    batch: Batch
    places: Sequence[int]
    seed: int
    number: int
    """Within the whole step."""
    ends_chain: bool
    is_filler: bool
    """Whether it only keeps a sharded model's ranks company."""
    announce: Callable[[bool], None]
    """Tells a launcher whether it is running."""


class Share(NamedTuple):
    comm: Communicator
    counts: list[int]
    """Each rank's number of chains."""
    length: int
    """The micro-batches of the whole step."""
    chain: int
    samples: int
    """Of the whole step."""
    micro_batches: list[MicroBatch]
    head_seed: int
