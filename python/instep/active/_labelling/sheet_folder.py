"""The files of a folder of sheets, which a job and a labelling page share."""

import contextlib
import dataclasses
import math
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from instep._support import checks, files, limits
from instep.active._labelling.shown import Picture

VERSION = 2
CURVE_VERSION = 1

_NUMBERED = re.compile(r"^\.?sheet-(\d+)\.", re.MULTILINE)
_SECONDS_OF_A_TIMESTAMP = 2.5  # FAT's, the coarsest, with some to spare.


@dataclasses.dataclass
class Record:
    """What a sheet asks. People delete and mistype rows, so the sheet itself cannot say."""

    ids: list[int]
    tickets: list[str]
    form: dict[str, Any]
    """The "classes", "skip" and "task", and whether the job "parses" the labels itself."""
    samples: dict[str, dict[str, Any]]
    """By id: what is "shown", as a list of what `Folder.store` returns, and the "guess"."""

    def encoded(self, folder: Path) -> bytes:
        record = files.with_checksum({"version": VERSION, **vars(self)})
        return limits.SHEET_RECORD.dumps(record, f"the record of a sheet for {folder}")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.status = path / "STATUS.txt"
        self.images = path / "samples"
        self.scans = path / "scans"
        self.curve = path / ".curve.json"
        self._records: dict[int, tuple[object, Record]] = {}

    def sheet(self, number: int) -> Path:
        return self.path / f"sheet-{number:03}.csv"

    def record_path(self, number: int) -> Path:
        return self.path / f".sheet-{number:03}.json"

    def log_path(self, number: int) -> Path:
        return self.path / f".sheet-{number:03}.answers"

    def claims_path(self, number: int) -> Path:
        return self.path / f".sheet-{number:03}.claims"

    def numbers(self) -> list[int]:
        """All that are taken, also by files that are not instep's."""
        names = os.listdir(self.path) if self.path.exists() else ()  # noqa: PTH208 (much faster)
        return sorted(map(int, set(_NUMBERED.findall("\n".join(names)))))

    def record(self, number: int) -> Record | None:
        """The same object for as long as the file stays the same."""
        path = self.record_path(number)
        try:
            status = path.stat()
        except FileNotFoundError:
            return None
        stamp = status.st_ino, status.st_size, status.st_mtime_ns
        if self._records.get(number, (None,))[0] != stamp:
            self._records[number] = stamp, _read_record(path)
        return self._records[number][1]

    def store(self, id: int, part: str | Picture) -> dict[str, Any]:
        """{"text": ...}, or {"image": name} with perhaps the "scan" that it is a slice of."""
        if isinstance(part, str):
            return {"text": part}
        stored: dict[str, Any] = {"image": _copy(self.images, id, part.data, part.format, part)}
        if volume := part.volume:
            name = _copy(self.scans, id, volume.data(), "gz", part)
            stored["scan"] = {"file": name, **volume.description}
        return stored

    def has(self, part: dict[str, Any]) -> bool:
        paths = [self.images / part["image"]] if "image" in part else []
        paths += [self.scans / part["scan"]["file"]] if "scan" in part else []
        with contextlib.suppress(OSError):
            return all(path.stat().st_size for path in paths)
        return False

    def write_curve(self, curve: Mapping[str, Any]) -> None:
        files.make_folder(self.path)
        record = {"version": CURVE_VERSION, "curves": list(curve.items())}
        replace(self.curve, limits.SHEET_RECORD.dumps(record, self.curve))

    def read_curve(self) -> list[Any]:
        """Pairs of a name and its points. The journal has them too, so damage costs nothing."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            record = limits.SHEET_RECORD.loads(limits.SHEET_RECORD.read(self.curve), self.curve)
            if record["version"] == CURVE_VERSION:
                return [
                    (str(n), [(int(x), float(y)) for x, y in each]) for n, each in record["curves"]
                ]
        return []


class Polled:
    """Tells by a file's status whether it is worth reading again."""

    def __init__(self, path: Path) -> None:
        self._path, self._due = str(path), math.inf
        self._stamp: object = None

    def may_have_changed(self) -> bool:
        try:
            status = os.stat(self._path)  # noqa: PTH116 (much faster)
            stamp: object = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError as error:
            stamp = error.errno
        if stamp == self._stamp and time.monotonic() < self._due:
            return False
        # A second change can have the timestamp of the first, so there is one more look later.
        self._due = time.monotonic() + _SECONDS_OF_A_TIMESTAMP if stamp != self._stamp else math.inf
        self._stamp = stamp
        return True

    def forget(self) -> None:
        self._stamp = None


def _copy(folder: Path, id: int, data: bytes, suffix: str, part: Picture) -> str:
    """Not synced: a resumed job stores a lost one again."""
    path = folder / f"{id}-{files.checksum(data):08x}.{suffix}"
    files.make_folder(folder)
    with files.naming(path):
        path.unlink(missing_ok=True)
        mode = _mode_for(folder, part.sources)
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
    return path.name


def _mode_for(folder: Path, sources: Iterable[Path]) -> int:
    """Lets nobody read a new file in `folder` who cannot read its sources."""
    own, folder = folder.stat(), folder.resolve()
    group = own.st_gid if own.st_mode & stat.S_ISGID else os.getegid()
    mode = 0o666
    for source in map(Path.resolve, sources):
        # A folder that is above both guards both.
        for path in [source, *(each for each in source.parents if not folder.is_relative_to(each))]:
            status = path.stat()
            bits = status.st_mode if path is source else status.st_mode << 2  # Entering as reading.
            if not bits & stat.S_IROTH:
                mode &= ~stat.S_IRWXO
            if not bits & (stat.S_IRGRP if status.st_gid == group else stat.S_IROTH):
                mode &= ~stat.S_IRWXG
    return mode


def read_start(path: Path) -> bytes:
    """Enough to tell that a sheet is too large."""
    with path.open("rb") as file:
        return file.read(limits.SHEET.size + 1)


def replace(path: Path, data: bytes, unless: Callable[[Path], bool] = lambda _: False) -> bool:
    """In one step, and on the disk when it returns. `unless` is asked at the last moment."""
    with files.draft_beside(path) as file:
        file.write(data)
        with contextlib.suppress(OSError):  # Whoever could write the old file can write this one.
            shutil.copymode(path, file.name)
        return files.publish(file, path, keep=unless)


def _read_record(path: Path) -> Record:
    with files.naming(path):
        data = limits.SHEET_RECORD.read(path)
    try:
        record = limits.SHEET_RECORD.loads(data, path)
        version = checks.integer("version", record["version"])
        if version <= VERSION and files.fits_checksum(record):
            ids = [checks.count("an id", id) for id in record["ids"]]
            tickets = record.get("tickets") or list(map(str, ids))
            return Record(ids, tickets, record.get("form", {}), record.get("samples", {}))
    except limits.Exceeded:
        raise
    except (ValueError, TypeError, KeyError, RecursionError):
        version = VERSION
    files.require_version(path, version, VERSION)
    raise ValueError(f"{path} is damaged; remove it to get a new sheet in place of its own")
