"""A pass's global batches: the order of the samples, and where it is cut."""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from instep._support import checks, files, rng
from instep._torch.objects import checksum

_CHUNK = 1 << 20


@functools.lru_cache
def _checksum_below(count: int) -> int:
    total = 0
    for start in range(0, count, _CHUNK):
        total = checksum(torch.arange(start, min(start + _CHUNK, count), device="cpu"), total)
    return total


def count_batches(samples: int, batch_size: int, drop_last: bool) -> int:
    whole, rest = divmod(samples, batch_size)
    return whole + (rest > 0 and not drop_last)


class GlobalBatches:
    """A sample's *place* is its position in `order`. `bounds` are the places where batches meet."""

    def __init__(self, order: Tensor | range, bounds: Sequence[int]) -> None:
        self.order, self.bounds, self._length = order, bounds, len(order)

    @staticmethod
    def of_size(order: Tensor | range, batch_size: int, drop_last: bool) -> "GlobalBatches":
        count = count_batches(len(order), batch_size, drop_last)
        return GlobalBatches(order, range(0, (count + 1) * batch_size, batch_size))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def span(self, number: int) -> range:
        return range(self.bounds[number], min(self.bounds[number + 1], self._length))

    def largest(self) -> int:
        if isinstance(self.bounds, range):
            return self.bounds.step
        return max((end - first for first, end in itertools.pairwise(self.bounds)), default=0)

    def indices(self, places: Sequence[int]) -> list[int]:
        if isinstance(self.order, range):
            return list(places)
        where = slice(places.start, places.stop) if isinstance(places, range) else list(places)
        return self.order[where].tolist()

    def checksum(self) -> int:
        order = self.order
        total = _checksum_below(len(order)) if isinstance(order, range) else checksum(order)
        if isinstance(self.bounds, range):
            return total
        return checksum(torch.tensor(self.bounds, device="cpu"), total)


class SamplerOrder:
    """Draws a user's sampler once per epoch, so that peeking does not move it on."""

    bounds: list[int] | None = None
    """Of a batch sampler's latest draw."""
    _name = "sampler"

    def __init__(self, sampler: Any, seed: int, *, of_batches: bool) -> None:
        if of_batches:
            self._name, self.bounds = "batch_sampler", [0]
        if isinstance(sampler, (Iterator, set)) or not hasattr(sampler, "__iter__"):
            raise TypeError(
                f"{self._name} must be a list of {'batches' if of_batches else 'indices'} or a "
                f"Sampler, not {type(sampler).__name__}"
            )
        self._sampler, self._seed = sampler, seed
        generators = (getattr(each, "generator", None) for each in self._layers())
        self._generator = next((g for g in generators if isinstance(g, torch.Generator)), None)
        self._drawn: tuple[int, int, Tensor] | None = None
        self._generator_before: Tensor | None = None

    def count(self, epoch: int, length: int) -> int:
        """The indices, or a batch sampler's batches, in `epoch`. Cheap when it is asked again."""
        if self._is_listed():
            return len(self._sampler)
        order = self.order(epoch, length)
        return len(order) if self.bounds is None else len(self.bounds) - 1

    def order(self, epoch: int, length: int) -> Tensor:
        if self._is_listed() or self._drawn is None or self._drawn[:2] != (epoch, length):
            return self.draw(epoch, length)
        return self._drawn[2]

    def draw(self, epoch: int, length: int, without: Collection[rng.Kind] = ()) -> Tensor:
        self.restore(self.generator_state(epoch))
        self._generator_before = self.generator_state(epoch)
        for each in self._layers():
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        seed = files.checksum(f"{self._seed} {epoch}".encode())
        with rng.seeded(seed, without={"gpu", *without}):
            order = self._as_tensor(self._sampler) if self.bounds is None else self._draw_batches()
        for index in (int(order.min()), int(order.max())) if len(order) else ():
            if not 0 <= index < length:
                raise ValueError(f"{self._name} gave index {index}, but the dataset has {length}")
        self._drawn = epoch, length, order
        return order

    def generator_state(self, epoch: int) -> Tensor | None:
        """That of the sampler's own generator before it draws `epoch`."""
        if self._drawn is not None and self._drawn[0] == epoch:
            return self._generator_before
        return None if self._generator is None else self._generator.get_state()

    def restore(self, generator_state: Tensor | None) -> None:
        if self._generator is not None and generator_state is not None:
            self._generator.set_state(generator_state.cpu())
        self._drawn = None

    def reseed(self, seed: int) -> None:
        self._seed, self._drawn = seed, None

    def _layers(self) -> list[Any]:
        """A BatchSampler only groups what its own sampler draws."""
        inner = None if self.bounds is None else getattr(self._sampler, "sampler", None)
        return [self._sampler] if inner is None else [self._sampler, inner]

    def _is_listed(self) -> bool:
        """A list is read anew for each pass, since the user may change it."""
        return isinstance(self._sampler, Sequence) or hasattr(self._sampler, "tolist")

    def _draw_batches(self) -> Tensor:
        indices: list[Any] = []
        bounds = [0]
        for batch in self._sampler:
            if not hasattr(batch, "__iter__"):
                raise TypeError(f"batch_sampler must give lists, not {type(batch).__name__}")
            indices.extend(batch.tolist() if hasattr(batch, "tolist") else batch)
            if len(indices) == bounds[-1]:
                raise ValueError(f"batch {len(bounds) - 1} of batch_sampler is empty")
            bounds.append(len(indices))
        self.bounds = bounds
        return self._as_tensor(indices)

    def _as_tensor(self, drawn: Any) -> Tensor:
        if isinstance(drawn, range):
            return torch.arange(len(drawn), device="cpu") * drawn.step + drawn.start
        if getattr(drawn, "ndim", None) == 1 and "int" in str(drawn.dtype):
            if isinstance(drawn, Tensor):
                return drawn.to("cpu", torch.int64, copy=True)
            return torch.from_numpy(drawn.__array__().astype("int64"))
        name = f"an index from {self._name}"
        listed = drawn.tolist() if hasattr(drawn, "tolist") else drawn
        indices = [checks.integer(name, index) for index in listed]
        try:
            return torch.tensor(indices, dtype=torch.int64, device="cpu")
        except (RuntimeError, ValueError):
            raise ValueError(f"{self._name} gave index {max(indices, key=abs)}") from None
