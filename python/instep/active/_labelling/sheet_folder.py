"""The files of a folder of sheets, which a job and a labelling page share."""

import contextlib
import dataclasses
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from instep._support import checks, files, limits
from instep.active._labelling.shown import Picture

VERSION = 1


@dataclasses.dataclass
class Record:
    """What a sheet asks. People delete and mistype rows, so the sheet itself cannot say."""

    ids: list[int]
    tickets: list[str]
    form: dict[str, Any]
    """The "classes", "skip" and "task", and whether the job "parses" the labels itself."""
    samples: dict[str, dict[str, Any]]
    """By id: what is "shown", as a list of {"text": ...} and {"image": ...}, and the "guess"."""

    def encoded(self, folder: Path) -> bytes:
        record = files.with_checksum({"version": VERSION, **vars(self)})
        return limits.SHEET_RECORD.dumps(record, f"the record of a sheet for {folder}")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.status = path / "STATUS.txt"
        self.images = path / "samples"
        self._records: dict[int, tuple[object, Record]] = {}

    def sheet(self, number: int) -> Path:
        return self.path / f"sheet-{number:03}.csv"

    def record_path(self, number: int) -> Path:
        return self.path / f".sheet-{number:03}.json"

    def log_path(self, number: int) -> Path:
        return self.path / f".sheet-{number:03}.answers"

    def numbers(self) -> list[int]:
        """All that are taken, also by files that are not instep's."""
        paths = self.path.iterdir() if self.path.exists() else ()
        names = [re.fullmatch(r"\.?sheet-(\d+)\..*", path.name) for path in paths]
        return sorted({int(name[1]) for name in names if name})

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

    def store(self, id: int, part: str | Picture) -> dict[str, str]:
        if isinstance(part, str):
            return {"text": part}
        path = self.images / f"{id}-{files.checksum(part.data):08x}.{part.format}"
        files.make_folder(self.images)
        with files.naming(path):
            path.write_bytes(part.data)  # Not synced: a resumed job stores a lost one again.
        return {"image": path.name}

    def has(self, part: dict[str, str]) -> bool:
        with contextlib.suppress(OSError):
            return "text" in part or (self.images / part["image"]).stat().st_size > 0
        return False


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
