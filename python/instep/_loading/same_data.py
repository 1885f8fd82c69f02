"""Finds out whether the ranks hold the same dataset, or only one of the same length."""

import cmath
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from instep._comm.communicator import Communicator
from instep._comm.mismatch import rank_list
from instep._loading import fetching, fingerprint

_PROBES = 8
_REPEATS = 8
_TOLERANCE = 1e-3  # Machines may round differently as they decode or normalise.

_Outlines = list[dict[str, Any]]


class SameData:
    """Compares the datasets' attributes. Only if those differ, as caches do, are samples loaded."""

    def __init__(self, dataset: Any, arguments: Mapping[str, Any]) -> None:
        self._dataset = dataset
        self._arguments = {**arguments, "pin_memory": False, "generator": None}
        self._arguments["num_workers"] = min(arguments.get("num_workers", 0), 1)
        self._harmless: list[int] = []

    def require(self, comm: Communicator, name: str) -> None:
        """Collective. The ranks have agreed on the length."""
        if comm.size == 1:
            return
        with comm.agree(name):
            own = fingerprint.checksum_of(self._dataset)
        everyone = comm.all_gather(name, own)
        if len(set(everyone)) > 1 and everyone != self._harmless:
            self._compare_samples(comm, name)
            self._harmless = everyone

    def _compare_samples(self, comm: Communicator, name: str) -> None:
        probes = fingerprint.spread(len(self._dataset), _PROBES)
        found = zip(*self._outlines(comm, name, probes), strict=True)
        for index, by_rank in zip(probes, found, strict=True):
            if not any(_differences(list(by_rank))):
                continue
            # What also differs from one load to the next comes from a private generator.
            repeats = self._outlines(comm, name, [index] * _REPEATS)
            varying = {path for each in repeats for path, _ in _differences(each)}
            for path, ranks in _differences([each[0] for each in repeats]):
                if path not in varying:
                    comm.mismatch(
                        f"ranks disagree in {name}(): dataset[{index}]{path} is not the same on "
                        f"{rank_list(ranks)} as on rank 0. Every rank needs the whole dataset in "
                        "the same order: give random_split a seeded generator, and sort file lists",
                        ranks,
                    )
            return

    def _outlines(self, comm: Communicator, name: str, indices: list[int]) -> list[_Outlines]:
        """In a worker if the user has any: a dataset may open files that must not be forked."""
        with comm.agree(name):
            own = self._own_outlines(indices)
        return comm.all_gather(name, own)

    def _own_outlines(self, indices: list[int]) -> _Outlines:
        fetcher = fetching.Fetcher(self._dataset, _outline_of_first, seed=0)
        if isinstance(self._dataset, IterableDataset):
            reader = fetching.StreamReader(fetcher, 0, 0, 1, lambda span: [span])
            loader = fetching.data_loader(reader, None, self._arguments)
            return [batch.content for *_, (batch,) in itertools.islice(loader, len(indices))]
        requests: list[fetching.Request] = [(0, [([at], [at])]) for at in indices]
        return [
            batch.content for (batch,) in fetching.data_loader(fetcher, requests, self._arguments)
        ]

    def probes(self) -> _Outlines:
        """Local. Some of its samples, by which a later run can tell other data."""
        is_stream = isinstance(self._dataset, IterableDataset)
        return self._own_outlines(
            fingerprint.spread(_PROBES if is_stream else len(self._dataset), _PROBES)
        )

    def differs_from(self, earlier: _Outlines) -> bool:
        """Local. What also differs from one load to the next does not count."""
        first, again = self.probes(), self.probes()
        return len(first) != len(earlier) or any(
            dict(_differences([one, old])).keys() - dict(_differences([one, other])).keys()
            for one, other, old in zip(first, again, earlier, strict=True)
        )


def _outline_of_first(samples: Any) -> dict[str, Any]:
    return fingerprint.outline_of(samples[0] if isinstance(samples, list) else samples)


def _differences(outlines: _Outlines) -> Iterator[tuple[str, list[int]]]:
    """Each path at which some differ from the first, and those."""
    for path in dict.fromkeys(path for outline in outlines for path in outline):
        first, *_ = values = [outline.get(path) for outline in outlines]
        if odd := [at for at, value in enumerate(values) if not _is_close(first, value)]:
            yield path, odd


def _is_close(one: Any, other: Any) -> bool:
    match one, other:
        case (shape, list(numbers)), (other_shape, list(others)) if shape == other_shape:
            scale = max((abs(x) for x in numbers if cmath.isfinite(x)), default=0)
            slack = _TOLERANCE * scale if isinstance(scale, float) else 0
            pairs = zip(numbers, others, strict=True)
            return all(x == y or abs(x - y) <= slack or (x != x and y != y) for x, y in pairs)
    return bool(one == other)
