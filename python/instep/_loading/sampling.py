"""What the samplers and predict() share: checked arguments, and the core's orders as tensors."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from instep import _core
from instep._comm.communicator import Communicator

Order = TypeVar("Order", Tensor, range)

_SEEDS = 1 << 64


def length_of(dataset: Any, name: str = "dataset") -> int:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(
            f"{name} must have a length and be indexed by number; {type(dataset).__name__} is not"
        )
    return len(dataset)


def plain_key(key: Any) -> Hashable:
    """Tensors, which a DataLoader makes of numbers, hash by identity and so cannot be keys."""
    if type(key) is tuple:
        return tuple(map(plain_key, key))
    if getattr(key, "ndim", None) == 0:
        key = key.item()
    if isinstance(key, Tensor) or not isinstance(key, Hashable):
        raise TypeError(f"a key must be hashable, such as a string, not {type(key).__name__}")
    return key


def key_numbers(keys: Any, length: int) -> Tensor:
    """Numbers the keys in order of first appearance, which unlike a hash is alike on all ranks."""
    if not (hasattr(keys, "__len__") and hasattr(keys, "__getitem__")):
        raise TypeError(f"keys must be a list with a key for each index, not {type(keys).__name__}")
    if len(keys) != length:
        raise ValueError(f"keys has {len(keys)} items, but the dataset has {length}")
    listed = keys.tolist() if hasattr(keys, "tolist") else map(keys.__getitem__, range(length))
    numbers: dict[Hashable, int] = {}
    found = [numbers.setdefault(plain_key(key), len(numbers)) for key in listed]
    return torch.tensor(found, dtype=torch.int64, device="cpu")


def indices_of(raw: bytearray) -> Tensor:
    if not raw:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    return torch.frombuffer(raw, dtype=torch.int64)


def drawn_seed(comm: Communicator, generator: torch.Generator | None = None) -> int:
    """For the count of an agreement, which makes it rank 0's.

    Drawn, so that the program's own seed decides, and so that each call has other draws.
    """
    generator = generator or torch.default_generator
    drawn = torch.randint(1 << 32, (), generator=generator, device=generator.device)
    return 0 if comm.rank else int(drawn)


def order_of(length: int, shuffle: bool, seed: int, epoch: int) -> Tensor:
    order = torch.arange(length, device="cpu")
    if shuffle:
        _core.shuffle(order, seed % _SEEDS, epoch)
    return order


def even_share(order: Order, rank: int, size: int) -> Order:
    return order[slice(*_core.even_share(len(order), rank, size))]


def ranks_by_key(keys: Tensor, size: int) -> Tensor:
    return indices_of(_core.ranks_by_key(keys, size))


def loader_arguments(name: str, given: Mapping[str, Any], own: Iterable[str]) -> dict[str, Any]:
    """DataLoader's arguments, without those by which it would choose or reorder the samples."""
    arguments = dict(given)
    for argument in ("batch_sampler", *own):
        value = arguments.pop(argument, None)
        if value is not None and value is not False:
            raise TypeError(f"{name}() makes the batches itself, and takes no {argument}")
    if not arguments.get("in_order", True):
        raise ValueError(f"{name}() needs its batches in order; leave out in_order=False")
    return arguments
