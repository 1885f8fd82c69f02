"""A sampler for evaluation, which neither pads nor drops."""

from collections.abc import Iterator, Sized
from typing import Any

from torch import Tensor
from torch.utils.data import Sampler

from instep._data import sampling
from instep._job.lookup import Group, checked, position


class ShardSampler(Sampler[int]):
    """Gives each index of `dataset` to exactly one rank. Local.

    `keys[i]` keeps the indices with equal keys on one rank. Shares may differ in length, so train
    with `Loader` instead.
    """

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
        self.dataset = dataset
        self.epoch = 0
        self._shuffle = bool(shuffle)
        self._seed = sampling.integer(seed, "seed")
        self._keys = keys
        self._group = group

    def set_epoch(self, epoch: int) -> None:
        """Chooses the shuffle of the passes that follow."""
        self.epoch = sampling.integer(epoch, "epoch", 0)

    def __iter__(self) -> Iterator[int]:
        return iter(self._share(self._shuffle).tolist())

    def __len__(self) -> int:
        return len(self._share(shuffle=False))

    def _share(self, shuffle: bool) -> Tensor:
        rank, size = position(self._group)
        order = sampling.order_of(len(self.dataset), shuffle, self._seed, self.epoch)
        if self._keys is None:
            return sampling.even_share(order, rank, size)
        ranks = sampling.ranks_by_key(sampling.key_numbers(self._keys, len(order)), size)
        return order[ranks[order] == rank]
