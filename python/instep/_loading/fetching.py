"""Loads and collates samples, each with random draws that follow from its place alone."""

import functools
import itertools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from instep._job import job, surviving
from instep._loading import fingerprint
from instep._model.generators import Generators
from instep._support import rng
from instep._torch import metadata, objects
from instep._torch.pytree import tree_leaves

Request = tuple[int, Sequence[tuple[list[int], Sequence[int]]]]
"""An epoch, and each batch's indices and places in that epoch."""


class Batch(NamedTuple):
    content: Any
    unreadable: int
    """The samples that were None, and that collating has left out."""
    is_short: bool
    """Whether collating seems to have left out others."""


class Fetcher:
    """What a DataLoader gets in place of the user's dataset. It maps a Request to its batches."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any] | None, seed: int) -> None:
        self.dataset = dataset
        self._collate = collate or default_collate
        self._is_plain = self._collate in (default_collate, metadata.collate)
        self.seeds = rng.Seeds(seed, "samples")
        self.renew()

    def renew(self) -> None:
        """Before each pass, since the dataset may have been given other transforms."""
        self._only_stores = _only_stores(self.dataset)
        self.generators = Generators(None if self._only_stores else self.dataset, self._collate)
        self._makes_batches = False

    def __getitem__(self, request: Request) -> list[Batch]:
        epoch, batches = request
        # Seeding takes several times as long as indexing a tensor.
        if self._only_stores and self._is_plain:
            return [self.collated(self._samples(indices)) for indices, _ in batches]
        with rng.kept(), self.generators.kept():
            return [self._seeded_batch(epoch, *batch) for batch in batches]

    def seed(self, epoch: int, place: int) -> None:
        rng.seed_all(seed := self.seeds.at(epoch, place))
        self.generators.seed(seed)

    def collated(self, samples: Any) -> Batch:
        content = self._collate(samples)
        if self._is_plain or not isinstance(samples, list):
            return Batch(content, 0, False)
        shapes = [leaf.shape for leaf in tree_leaves(content) if isinstance(leaf, Tensor)]
        rows = {shape[0] for shape in shapes if shape}
        unreadable = sum(sample is None for sample in samples)
        is_short = len(rows) == 1 and min(rows) < len(samples) - unreadable
        # Padded sequences may have the batch as their second dimension.
        return Batch(
            content, unreadable, is_short and all(each[1:2] != (len(samples),) for each in shapes)
        )

    def _samples(self, indices: list[int]) -> Any:
        dataset = self.dataset
        if several := getattr(dataset, "__getitems__", None):
            return several(indices)
        return [dataset[index] for index in indices]

    def _seeded_batch(self, epoch: int, indices: list[int], places: Sequence[int]) -> Batch:
        surviving.at_work(epoch, lambda: indices)
        batch = self.collated(self._seeded_samples(epoch, indices, places))
        surviving.at_work(epoch, None)
        return batch

    def _seeded_samples(self, epoch: int, indices: list[int], places: Sequence[int]) -> Any:
        if self._only_stores:
            self.seed(epoch, places[-1])  # For collate_fn, which goes on from the last sample.
            return self._samples(indices)
        samples: list[Any] = []
        for index, place in zip(indices, places, strict=True):
            self.seed(epoch, place)
            if self._makes_batches:
                return self._samples(indices)
            one = self._samples([index])
            if not isinstance(one, list) or len(one) != 1:  # Its __getitems__ collates.
                self._makes_batches = True
                return self._seeded_samples(epoch, indices, places)
            samples += one
        return samples


def _only_stores(dataset: Any) -> bool:
    """Whether indexing it runs no code of the user's, and so draws nothing."""
    if type(dataset) is Subset:
        return _only_stores(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(_only_stores, dataset.datasets))
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    return type(dataset) in (Tensor, TensorDataset, list, tuple, range, array)


class StreamReader(IterableDataset[Any]):
    """Reads the whole stream, and collates only what `deal` gives this rank of each global batch.

    It yields that batch's length, a checksum of the stream's start, and this rank's batches.
    """

    def __init__(
        self,
        fetcher: Fetcher,
        epoch: int,
        first: int,
        batch_size: int,
        deal: Callable[[range], Sequence[Sequence[int]]],
    ) -> None:
        self.dataset, self._fetcher = fetcher.dataset, fetcher
        self._epoch, self._first, self._batch_size, self._deal = epoch, first, batch_size, deal

    def __iter__(self) -> Iterator[tuple[int, int, list[Batch]]]:
        samples, checksum = self._samples(), 0
        for number in itertools.count():
            start = number * self._batch_size
            with rng.kept(), self._fetcher.generators.kept():
                whole = list(itertools.islice(samples, self._batch_size))
                if number == 0:
                    checksum = fingerprint.checksum_of(whole)
                if not whole:
                    return
                if number < self._first:
                    continue
                batches = []
                for places in self._deal(range(start, start + len(whole))):
                    seed = rng.derive_seed(self._fetcher.seeds.at(self._epoch, places[0]))
                    rng.seed_all(seed)
                    self._fetcher.generators.seed(seed)
                    batches.append(self._fetcher.collated([whole[at - start] for at in places]))
            yield len(whole), checksum, batches

    def _samples(self) -> Iterator[Any]:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self._epoch)
        self._fetcher.seed(self._epoch, 0)
        for place, sample in enumerate(self.dataset, 1):
            yield sample
            self._fetcher.seed(self._epoch, place)


def data_loader(
    source: Fetcher | StreamReader, requests: Iterable[Request] | None, arguments: Mapping[str, Any]
) -> DataLoader[Any]:
    """`arguments` are the user's. Its generator is its own, unless they bring one."""
    own = {
        "batch_size": None,
        "sampler": requests,
        "collate_fn": _as_it_is,
        "generator": arguments.get("generator") or torch.Generator(torch.get_default_device()),
        "worker_init_fn": functools.partial(_start_worker, arguments.get("worker_init_fn")),
    }
    if requests is None:  # Each further worker would only read the whole stream once more.
        own.update(num_workers=min(arguments.get("num_workers", 0), 1), persistent_workers=False)
    return DataLoader(source, **{**arguments, **own})  # type: ignore[arg-type]


def fetch(loader: DataLoader[Any]) -> Iterator[list[Batch]]:
    """After a request that raises, it goes on with the next."""
    if loader.num_workers or loader.pin_memory:
        return iter(loader)
    return map(loader.dataset.__getitem__, loader.sampler)  # Spares torch's 25 µs a batch.


def seed_workers(loader: DataLoader[Any], arguments: Mapping[str, Any], *parts: int) -> None:
    """For a worker_init_fn that seeds private generators by `get_worker_info().seed`."""
    if arguments.get("generator") is None:
        loader.generator.manual_seed(rng.derive_seed("workers", *parts))


def _as_it_is(value: Any) -> Any:
    return value


def _start_worker(users: Callable[[int], object] | None, worker: int) -> None:
    objects.unwrap_workers_dataset()
    if job.current().outlasts_sigterm:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_end_at_parents_sigterm, args=[os.getppid()], daemon=True).start()
    if users is not None:
        users(worker)


def _end_at_parents_sigterm(parent: int) -> None:
    """A launcher signals the workers too, whose death would end their rank before it has saved."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
