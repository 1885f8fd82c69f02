"""The batches of windows of all volumes, in one numbering that does not depend on the ranks."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from instep import _core
from instep._loading import fetching, sampling
from instep._predict.pieces import dense_tensor
from instep._predict.stream import Unfit
from instep._support import checks, rng
from instep._torch import metadata

T = TypeVar("T")

_WHOLE_AXIS = -1


class Place(NamedTuple):
    """Where a volume lies in the numbering. Ranks with the same volumes find the same."""

    volume: int
    shape: tuple[int, ...]
    first_batch: int

    def unfit(self, problem: str) -> Unfit:
        return Unfit(f"volume {self.volume}, of shape {list(self.shape)}: {problem}", self.volume)


@dataclasses.dataclass
class Plan:
    """One volume's windows. A window's core is the part that `fn` predicts."""

    place: Place
    core: list[int]
    margin: list[int]
    starts: list[list[int]]
    """Of the cores, along each axis."""
    batch_size: int
    state: metadata.State | None

    def __post_init__(self) -> None:
        self.size = [core + 2 * each for core, each in zip(self.core, self.margin, strict=True)]
        self._count = math.prod(map(len, self.starts))
        first = self.place.first_batch
        self.batches = range(first, first - (self._count // -self.batch_size))
        # Unfinished scores lie across the axis that is swept, so that should be a long one. The
        # first is the usual one, and the last is the dearest to cut.
        axes = range(len(self.core))
        handicaps = [1 if axis == 0 else 4 if axis == axes[-1] else 2 for axis in axes]
        self.swept = max(axes, key=lambda axis: len(self.starts[axis]) / handicaps[axis])
        self._fastest_first = [*(axis for axis in axes[::-1] if axis != self.swept), self.swept]

    def windows_of(self, batch: int) -> list[list[int]]:
        """Each as its index among the `starts` of each axis."""
        first = (batch - self.batches.start) * self.batch_size
        return list(map(self._window, range(first, min(first + self.batch_size, self._count))))

    def _window(self, number: int) -> list[int]:
        indices = [0] * len(self.starts)
        for axis in self._fastest_first:
            number, indices[axis] = divmod(number, len(self.starts[axis]))
        return indices


def one_or_each(name: str, value: Any, check: Callable[[str, Any], T]) -> T | list[T]:
    listed = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(listed, Sequence) and not isinstance(listed, str):
        return [check(name, each) for each in listed]
    return check(name, listed)


def for_each(value: T | list[T], dimensions: int) -> list[T]:
    return value if isinstance(value, list) else [value] * dimensions


class WindowBatches:
    """Local. It goes through the volumes in order, and holds one at a time.

    A volume's number of batches shows only once it is loaded, so none can be skipped.
    """

    def __init__(self, volumes: Any, key: Any, size: Any, overlap: Any, batch_size: int) -> None:
        if isinstance(volumes, Mapping):
            raise TypeError("volumes must be a list or dataset of volumes; put one in a list")
        self.volumes, self._key = sampling.length_of(volumes, "volumes"), key
        self._size = one_or_each("size", size, checks.integer)
        self._overlap = one_or_each("overlap", overlap, checks.real)
        self._batch_size = checks.integer("batch_size", batch_size, 1)
        self.terms = {"volumes": self.volumes, "size": self._size, "overlap": self._overlap}
        self.terms.update(batch_size=self._batch_size, key=key)
        self._fetcher = fetching.Fetcher(volumes, _first, seed=0)
        self.start(0)

    def seed(self, seed: int, first_volume: int) -> None:
        self._fetcher.seeds = rng.Seeds(seed, "samples", first_volume)

    @property
    def count(self) -> int:
        """Of the batches of the volumes so far."""
        return self._last.batches.stop if self._last else 0

    def start(self, margin: int | list[int]) -> None:
        """From the first volume."""
        self._margin = margin
        self._last: Plan | None = None
        self._values: Any = None
        self.plans: list[Plan] = []
        """Grows with each volume that is loaded. The caller empties it."""

    def seek(self, batch: int) -> Plan | None:
        """Loads the volumes up to the one that has this batch. None if there is no such batch."""
        while (last := self._last) is None or batch >= last.batches.stop:
            index, first = (last.place.volume + 1, last.batches.stop) if last else (0, 0)
            self._values = None
            if index == self.volumes:
                return None
            self._last = self._load(index, first)
            self.plans.append(self._last)
        return last

    def is_past(self, batch: int) -> bool:
        """Whether the batches are known to end before this one."""
        last = self._last
        return bool(last and last.place.volume + 1 == self.volumes and batch >= last.batches.stop)

    def windows(self, plan: Plan, batch: int) -> Tensor:
        """Of the batch that was sought last."""
        return torch.stack([self._window(plan, each) for each in plan.windows_of(batch)])

    def _load(self, index: int, first_batch: int) -> Plan:
        volume = self._image_of(index, self._fetcher[0, [([index], [index])]][0].content)
        # An array stays where it is, which may be a file.
        is_array = hasattr(volume, "shape") and not isinstance(volume, Tensor)
        values = volume if is_array else dense_tensor(f"volume {index}", volume)
        place = Place(index, tuple(map(int, values.shape)), first_batch)
        space = place.shape[1:]
        size, margin = for_each(self._size, len(space)), for_each(self._margin, len(space))
        if len(size) == len(space) != len(margin):
            raise place.unfit(f"it has {len(space)} dimensions of space, but margin is {margin}")
        core = [
            length if whole == _WHOLE_AXIS else whole - 2 * lost
            for length, whole, lost in zip(space, size, margin, strict=False)
        ]
        if any(margin) and min(core) < 1:
            raise place.unfit(f"margin {margin} leaves nothing of a window of size {size}")
        try:
            overlap = for_each(self._overlap, len(space))
            starts = _core.window_starts(space, core if len(size) == len(space) else size, overlap)
        except ValueError as error:
            raise place.unfit(str(error)) from None
        self._values = values
        return Plan(place, core, margin, starts, self._batch_size, metadata.state_of(volume))

    def _image_of(self, index: int, sample: Any) -> Any:
        if not isinstance(sample, Mapping):
            return sample
        if self._key not in sample:
            raise Unfit(
                f"volume {index} has no {self._key!r}; pass one of {list(sample)} as key", index
            )
        return sample[self._key]

    def _window(self, plan: Plan, indices: list[int]) -> Tensor:
        cuts, padding = [slice(None)], list[int]()
        for axis, index in enumerate(indices):
            start, length = plan.starts[axis][index] - plan.margin[axis], plan.place.shape[axis + 1]
            stop = start + plan.size[axis]
            cuts.append(slice(max(start, 0), min(stop, length)))
            padding[:0] = max(-start, 0), max(stop - length, 0)
        window = dense_tensor(f"volume {plan.place.volume}", self._values[tuple(cuts)])
        return torch.nn.functional.pad(window, padding) if any(padding) else window


def _first(samples: Any) -> Any:
    return samples[0]
