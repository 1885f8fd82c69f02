"""The batches of windows of all volumes, in one numbering that does not depend on the ranks."""

import dataclasses
from collections.abc import Callable, Sequence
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


class Place(NamedTuple):
    """Where a volume lies in the numbering. Ranks with the same volumes find the same."""

    volume: int
    shape: tuple[int, ...]
    first_batch: int

    def unfit(self, problem: str) -> Unfit:
        return Unfit(f"volume {self.volume}, of shape {list(self.shape)}: {problem}", self.volume)


@dataclasses.dataclass
class Planned:
    place: Place
    plan: _core.WindowPlan
    size: list[int]
    batches: range
    state: metadata.State | None


class Label(NamedTuple):
    """Of one batch's output."""

    batch: int
    place: Place
    dtype: torch.dtype
    shape: tuple[int, ...]


def _one_or_each(name: str, value: Any, check: Callable[[str, Any], T]) -> T | list[T]:
    listed = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(listed, Sequence) and not isinstance(listed, str):
        return [check(name, each) for each in listed]
    return check(name, listed)


def _for_each(value: T | list[T], dimensions: int) -> list[T]:
    return value if isinstance(value, list) else [value] * dimensions


class WindowBatches:
    """Local. It goes through the volumes in order, and holds one at a time.

    A volume's number of batches shows only once it is loaded, so none can be skipped.
    """

    def __init__(
        self, fn: Callable[[Tensor], Any], volumes: Any, size: Any, overlap: Any, batch_size: int
    ) -> None:
        self._fn, self.volumes = fn, sampling.length_of(volumes, "volumes")
        self._size = _one_or_each("size", size, checks.integer)
        self._overlap = _one_or_each("overlap", overlap, checks.real)
        self._batch_size = checks.integer("batch_size", batch_size, 1)
        self.terms = {"volumes": self.volumes, "size": self._size, "overlap": self._overlap}
        self.terms["batch_size"] = self._batch_size
        self._fetcher = fetching.Fetcher(volumes, _first, seed=0)
        self.seed(0)
        self._planned: Planned | None = None
        self._values = torch.empty(0)
        self.on_planned: Callable[[Planned], object] = lambda _: None

    def seed(self, seed: int) -> None:
        self._fetcher.seeds, self._seeds = rng.Seeds(seed, "samples"), rng.Seeds(seed, "model")

    def seek(self, batch: int) -> Planned | None:
        """Loads the volumes up to the one that has this batch. None if there is no such batch."""
        while (last := self._planned) is None or batch >= last.batches.stop:
            index, first = (last.place.volume + 1, last.batches.stop) if last else (0, 0)
            self._values = torch.empty(0)
            if index == self.volumes:
                return None
            self._planned = self._load(index, first)
            self.on_planned(self._planned)
        return last

    def predict(self, batch: int) -> tuple[Label, Tensor] | None:
        """The output is on the CPU, as the core blends it. It may be memory that `fn` reuses."""
        if (planned := self.seek(batch)) is None:
            return None
        first = (batch - planned.batches.start) * self._batch_size
        numbers = range(first, min(first + self._batch_size, planned.plan.count))
        windows = torch.stack([self._window(planned, number) for number in numbers])
        rng.seed_all(self._seeds.at(0, batch))
        output = _checked_output(planned, len(numbers), self._fn(windows))
        return Label(batch, planned.place, output.dtype, tuple(output.shape)), output

    def _load(self, index: int, first_batch: int) -> Planned:
        volume = self._fetcher[0, [([index], [index])]][0].content
        values = dense_tensor(f"volume {index}", volume)
        place, space = Place(index, tuple(values.shape), first_batch), values.shape[1:]
        size = _for_each(self._size, len(space))
        try:
            plan = _core.WindowPlan(space, size, _for_each(self._overlap, len(space)))
        except ValueError as error:
            raise place.unfit(str(error)) from None
        self._values = values
        batches = range(first_batch, first_batch - (plan.count // -self._batch_size))
        return Planned(place, plan, size, batches, metadata.state_of(volume))

    def _window(self, planned: Planned, number: int) -> Tensor:
        cuts, padding = [slice(None)], list[int]()
        extents = zip(
            planned.plan.corner(number), planned.size, self._values.shape[1:], strict=True
        )
        for start, size, length in extents:
            cuts.append(slice(max(start, 0), start + size))
            padding[:0] = max(-start, 0), max(start + size - length, 0)
        window = self._values[tuple(cuts)]
        return torch.nn.functional.pad(window, padding) if any(padding) else window


def _first(samples: Any) -> Any:
    return samples[0]


def _checked_output(planned: Planned, windows: int, output: Any) -> Tensor:
    wanted = f"[{windows}, channels, {', '.join(map(str, planned.size))}]"
    try:
        values = dense_tensor("fn's output", output)
    except TypeError as error:
        raise planned.place.unfit(f"{error}; return one of shape {wanted}") from None
    shape = list(values.shape)
    if shape[:1] + shape[2:] != [windows, *planned.size] or not values.numel():
        raise planned.place.unfit(f"fn must return the shape {wanted}, but it returned {shape}")
    if values.is_complex():
        raise planned.place.unfit("fn must return real numbers; use two channels for complex ones")
    dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
    return values.cpu().to(dtype).resolve_neg().contiguous()
