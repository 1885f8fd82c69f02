"""A sampler for evaluation, which neither pads nor drops."""

import inspect
import sys
from collections.abc import Iterator, Sized
from typing import Any

from torch import Tensor
from torch.utils.data import DistributedSampler

from instep._job.lookup import Group, checked, position
from instep._loading import sampling
from instep._support import checks

_ACCELERATE = "accelerate.data_loader"
_DEALERS = "BatchSamplerShard", "DataLoaderDispatcher", "IterableDatasetShard"


# Lightning and others shard any sampler again that is not of this class.
class ShardSampler(DistributedSampler[int]):
    """A sampler for evaluation that gives each index of `dataset` to exactly one rank. Local.

    It neither pads nor drops, so shares may differ in length: make no collective call per batch,
    and train with `Loader` instead. Unshuffled shares without `keys` are consecutive runs.

    Args:
        dataset: Anything with a length, which each pass reads anew.
        shuffle: Whether to deal the indices at random, by `seed` and the epoch.
        seed: The same on all ranks.
        keys: `keys[i]` is any hashable value; indices with equal keys stay on one rank.
        group: A torch process group; by default all ranks.

    Attributes:
        dataset: As given.
        epoch: What `set_epoch` was last given; at first 0.
        rank, num_replicas, num_samples, total_size, shuffle, seed, drop_last: To be read, as those
            of any DistributedSampler.

    Raises:
        TypeError: An argument is of a wrong type.
        ValueError: `keys` and `dataset` differ in length.

    Notes:
        - Without `keys`, shares differ in length by at most one. With them, each key goes to the
          rank with the fewest indices, from the most frequent down.
        - Lightning and Fabric leave it alone, but Lightning needs a sample on every rank.
          `accelerator.prepare` and transformers' own Trainer would shard it again, which is a
          ValueError when it is iterated.
    """

    __module__ = "instep"  # The name that pickles use.

    def __init__(
        self,
        dataset: Sized,
        *,
        shuffle: bool = False,
        seed: int = 0,
        keys: Any = None,
        group: Group = None,
    ) -> None:
        checked(group)
        length = sampling.length_of(dataset)
        if keys is not None:
            sampling.key_numbers(keys, length)
        self.dataset: Any = dataset
        self.epoch = 0
        self._shuffle = bool(shuffle)
        self._seed = checks.integer("seed", seed)
        self._keys = keys
        self._group = group

    def set_epoch(self, epoch: int) -> None:
        """Makes the passes that follow shuffle as in `epoch`, an integer from 0 on. Local."""
        self.epoch = checks.integer("epoch", epoch, 0)

    def __iter__(self) -> Iterator[int]:
        """This rank's indices.

        Raises:
            ValueError: Accelerate is about to shard them again.
        """
        if _is_dealt_by_accelerate() and position(self._group)[1] > 1:
            raise ValueError(
                "Accelerate would split this ShardSampler's share over the ranks again, and so "
                "drop samples. Leave its DataLoader out of accelerator.prepare(), or with "
                "transformers' Trainer use no ShardSampler"
            )
        return iter(self._share(self._shuffle).tolist())

    def __len__(self) -> int:
        """The number of this rank's indices."""
        if self._keys is None:
            return len(sampling.even_share(range(len(self.dataset)), *position(self._group)))
        return len(self._share(shuffle=False))

    def __getattr__(self, name: str) -> Any:
        # Not properties, which would keep a subclass from having attributes of these names.
        match name:
            case "rank":
                return position(self._group)[0]
            case "num_replicas":
                return position(self._group)[1]
            case "num_samples":
                return len(self)
            case "total_size":
                return len(self.dataset)
            case "shuffle" | "seed":
                return getattr(self, f"_{name}")
            case "drop_last":
                return False
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _share(self, shuffle: bool) -> Tensor:
        rank, size = position(self._group)
        order = sampling.order_of(len(self.dataset), shuffle, self._seed, self.epoch)
        if self._keys is None:
            return sampling.even_share(order, rank, size)
        ranks = sampling.ranks_by_key(sampling.key_numbers(self._keys, len(order)), size)
        return order[ranks[order] == rank]


def _is_dealt_by_accelerate() -> bool:
    """Accelerate wraps any sampler without asking it, so only the callers can tell."""
    frame = inspect.currentframe() if _ACCELERATE in sys.modules else None
    while frame is not None:
        if frame.f_globals.get("__name__") == _ACCELERATE:
            caller = frame.f_locals.get("self")
            if type(caller).__name__ in _DEALERS and getattr(caller, "num_processes", None) != 1:
                return True
        frame = frame.f_back
    return False
