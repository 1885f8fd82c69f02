"""Where the tensors of a sum lie in flat memory, which is the same on all ranks."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from instep._model.slots import ALIGNMENT, Slot

_BUCKET_BYTES = 16 << 20
_LARGE = 1 << 14  # Elements. From here on a gradient is worth a hook of its own.
_STREAMED_BYTES = 1 << 18


class Bucket:
    """Its length is a multiple of the number of ranks. A *place* is a slot's number in the sum."""

    def __init__(self, slots: Mapping[int, Slot], ranks: int) -> None:
        self.places = list(slots)
        first = slots[self.places[0]]
        self.dtype, self.device, self.is_large = first.dtype, first.device, first.room >= _LARGE
        self._shapes = [each.shape for each in slots.values()]
        self._strides = [each.strides for each in slots.values()]
        *self._offsets, end = itertools.accumulate((x.room for x in slots.values()), initial=0)
        self.length = -(-end // (ranks * ALIGNMENT)) * ranks * ALIGNMENT
        self.is_staged = True
        """Whether it travels through CPU memory."""

    def views(self, flat: Tensor) -> dict[int, Tensor]:
        views = map(flat.as_strided, self._shapes, self._strides, self._offsets)
        return dict(zip(self.places, views, strict=True))


class Flat:
    def __init__(self, bucket: Bucket, tensor: Tensor) -> None:
        self._bucket, self.tensor = bucket, tensor

    @functools.cached_property
    def views(self) -> dict[int, Tensor]:
        return self._bucket.views(self.tensor)


def suits_streaming(view: Tensor, value: Tensor) -> bool:
    """Whether one core would copy it byte for byte. Plain stores would first have to take each line
    of a shared bucket back from the ranks that summed it."""
    return (
        value.is_cpu
        and value.nbytes >= _STREAMED_BYTES
        and type(value) is Tensor
        and value.dtype == view.dtype
        and value.is_contiguous()
        and view.is_contiguous()
        and not (value.is_conj() or value.is_neg())
        and torch.get_num_threads() == 1
    )


def buckets_of(slots: Mapping[int, Slot], ranks: int) -> list[Bucket]:
    """The large slots first, in the order in which a backward pass tends to finish them."""
    groups: list[dict[int, Slot]] = []
    latest: dict[Any, tuple[dict[int, Slot], int]] = {}
    for at, slot in reversed(list(slots.items())):
        kind, size = (slot.dtype, slot.device, slot.room >= _LARGE), slot.room * slot.dtype.itemsize
        group, filled = latest.get(kind, ({}, _BUCKET_BYTES))
        if filled + size > _BUCKET_BYTES:
            group, filled = {}, 0
            groups.append(group)
        group[at] = slot
        latest[kind] = group, filled + size
    return sorted((Bucket(each, ranks) for each in groups), key=lambda each: not each.is_large)
