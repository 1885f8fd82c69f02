"""The files in which a checkpoint keeps what belongs to single clients."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from instep._support import files, limits
from instep._support.rng import derive_seed

Key = tuple[str, int]
"""What a file holds, and the client."""

STATE, LATEST = "", "latest"
_NAME = re.compile(rf"({LATEST})?(\d+)-(\d+)-([0-9a-f]{{8}})\.pt")


class _Entry(NamedTuple):
    name: str
    checksum: int


def make_private_folder(folder: Path) -> None:
    files.make_folder(folder)
    _restrict(folder, 0o700)


def create_private(path: Path, data: bytes) -> None:
    """In a private folder. Its own mode is for copies, which may land elsewhere."""
    files.create(path, data)
    _restrict(path, 0o600)


def _restrict(path: Path, mode: int) -> None:
    with contextlib.suppress(OSError):  # The file system may have no modes, or be read-only.
        path.chmod(mode)


def damaged(path: Path) -> ValueError:
    return ValueError(
        f"{path} is damaged, or is no checkpoint; put a copy in its place, or move the checkpoint "
        "away to start afresh"
    )


class ClientFiles:
    """A file's name has the number of the save that wrote it, and a client's newest one counts.

    So the main file needs no list of them, and a save costs only what has changed. It has a
    `summary`, by which a missing file shows. Call `open` first.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries: dict[Key, _Entry] = {}
        self._outdated: list[str] = []
        self._saves = self._count = self._digest = 0
        self.listed: dict[int, tuple[str, int]] = {}
        """The files of format version 2 that still count; the main file lists those."""

    def open(self, summary: dict[str, int] | None, listed: dict[int, tuple[str, int]]) -> None:
        """Finds the files that count, and removes what a killed job has left."""
        wanted = summary or self._totals()
        self._saves, self.listed = wanted["saves"], dict(listed)
        names = [path.name for path in self.folder.glob("*-*.pt")]
        for found in sorted(filter(None, map(_NAME.fullmatch, names)), key=lambda m: int(m[3])):
            if int(found[3]) <= self._saves:
                self._enter((found[1] or STATE, int(found[2])), _Entry(found[0], int(found[4], 16)))
        if self._totals() != wanted:
            raise ValueError(
                f"{self.folder} does not hold the {wanted['count']} files that belong to its "
                "checkpoint; put back a copy of the whole folder, or move it away to start afresh"
            )
        self._entries |= {(STATE, client): _Entry(*each) for client, each in listed.items()}
        kept = {entry.name for entry in self._entries.values()}
        self._outdated = [name for name in names if name not in kept]
        self._outdated += [path.name for path in self.folder.glob(".*.part")]
        self._remove_outdated()
        _restrict(self.folder, 0o700)

    def clients(self, kind: str) -> list[int]:
        return sorted(client for its_kind, client in self._entries if its_kind == kind)

    def path_of(self, key: Key) -> Path:
        return self.folder / self._entries[key].name

    def read(self, key: Key) -> bytes:
        """Empty if there is none."""
        if key not in self._entries:
            return b""
        data = limits.CLIENT_STATE.read(path := self.path_of(key))
        if files.checksum(data) != self._entries[key].checksum:
            raise damaged(path)
        return data

    def write(self, key: Key, data: bytes) -> None:
        """It counts once the main file has the next `summary`."""
        if not os.path.lexists(self.folder):
            make_private_folder(self.folder)
        checksum = files.checksum(data)
        name = f"{key[0]}{key[1]}-{self._saves + 1}-{checksum:08x}.pt"
        create_private(self.folder / name, data)
        self._enter(key, _Entry(name, checksum))

    def summary(self) -> dict[str, Any]:
        return self._totals() | {"saves": self._saves + 1}

    def commit(self) -> None:
        """The main file has the `summary` now."""
        self._saves += 1
        self._remove_outdated()

    def _totals(self) -> dict[str, int]:
        return {"saves": self._saves, "count": self._count, "digest": self._digest}

    def _enter(self, key: Key, entry: _Entry) -> None:
        if old := self._entries.get(key):
            self._outdated.append(old.name)
            if key[0] != STATE or not self.listed.pop(key[1], None):
                self._tally(old, -1)
        self._entries[key] = entry
        self._tally(entry, 1)

    def _tally(self, entry: _Entry, sign: int) -> None:
        self._count += sign
        self._digest ^= derive_seed(entry.name)

    def _remove_outdated(self) -> None:
        while self._outdated:
            with contextlib.suppress(OSError):
                (self.folder / self._outdated.pop()).unlink()
