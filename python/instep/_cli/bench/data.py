"""How the time of assemble() and prepare() grows with ten times the work."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import instep
from instep._cli.bench.timing import Table, duration, interleaved, require

_PIECES = (2_000, 20_000)
_SLICES = 100
_SLICE_SHAPE = (32, 32)
_SOURCES = (1_000, 10_000)
_MEMORY_FOLDER = Path("/dev/shm")
_CACHE_BYTES = 128 << 20


def measure() -> list[Table]:
    header = ["", "time", "ten times the work", "ratio"]
    with _scratch_folder() as folder:
        prepared = _prepare_rows(folder)
    where = "memory" if folder.parent == _MEMORY_FOLDER else str(folder.parent)
    title = f"Growth of assemble() and prepare() (cache in {where})"
    return [Table(title, header, [_assemble_row(True), _assemble_row(False), *prepared])]


def _row(name: str, seconds: dict[str, float]) -> list[str]:
    few, many = seconds.values()
    return [name, duration(few), duration(many), f"{many / few:.1f}"]


def _assemble(count: int, sized: bool) -> list[tuple[int, Tensor]]:
    pieces = (
        (*divmod(number, _SLICES), torch.full(_SLICE_SHAPE, float(number)))
        for number in range(instep.rank(), count, instep.world_size())
    )
    sizes = [_SLICES] * (count // _SLICES) if sized else None
    return list(instep.assemble(pieces, sizes=sizes, progress=False))


def _verify_volumes(name: str, volumes: Any) -> None:
    count = int(name) // _SLICES if instep.rank() == 0 else 0
    require(sorted(key for key, _ in volumes) == list(range(count)), "assemble's keys")
    for key, volume in volumes:
        numbers = torch.arange(key * _SLICES, (key + 1) * _SLICES, dtype=torch.float32)
        expected = numbers.view(-1, 1, 1).expand(-1, *_SLICE_SHAPE)
        require(torch.equal(volume, expected), "an assembled volume")


def _assemble_row(sized: bool) -> list[str]:
    candidates = {str(count): functools.partial(_assemble, count, sized) for count in _PIECES}
    name = f"assemble {_PIECES[0]:,} pieces of 4 KiB, {'with' if sized else 'no'} sizes"
    return _row(name, interleaved(candidates, 3, verify=_verify_volumes))


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """In memory if there is room: on a disk, two flushes per source hide instep's own cost."""

    def make() -> Path:
        fits = _MEMORY_FOLDER.is_dir() and shutil.disk_usage(_MEMORY_FOLDER).free > _CACHE_BYTES
        return Path(tempfile.mkdtemp(prefix="instep-bench-", dir=_MEMORY_FOLDER if fits else None))

    folder = instep.once(make)
    try:
        yield folder
        instep.barrier()
    finally:
        if instep.rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)


def _samples(source: int) -> list[Tensor]:
    return [torch.tensor([source, part]) for part in range(2)]


def _verify_samples(name: str, dataset: Any) -> None:
    require(len(dataset) == 2 * int(name), "the prepared dataset's length")
    own = list(instep.ShardSampler(dataset))
    found = [tuple(dataset[index].tolist()) for index in own]
    require(found == [divmod(index, 2) for index in own], "a prepared sample")


def _prepare_rows(folder: Path) -> list[list[str]]:
    cache = folder / "cache"
    prepare = functools.partial(instep.prepare, fn=_samples, cache=cache, version=1, progress=False)
    candidates = {str(count): functools.partial(prepare, range(count)) for count in _SOURCES}

    def empty() -> None:
        instep.once(lambda: shutil.rmtree(cache, ignore_errors=True))

    built = interleaved(candidates, 2, before=empty, verify=_verify_samples)
    found = interleaved(candidates, 2, verify=_verify_samples)
    name = f"prepare {_SOURCES[0]:,} sources"
    return [_row(f"{name}, empty cache", built), _row(f"{name}, full cache", found)]
