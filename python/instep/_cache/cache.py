"""One version's folder in prepare()'s cache, which other jobs may be using too.

An entry never changes once it has its name, unless it is damaged, so readers need no lock. Locks
only tell who is at work: they save building twice, and show which scratch files are orphans.
"""

import contextlib
import functools
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from instep._cache import entries
from instep._cache.access import Access
from instep._cache.entries import Entry, Input, Summary
from instep._support import files


def entry_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.entry"


def damage_mark(entry: Path) -> str:
    """As text, since making a Path costs as much as checking the entry."""
    return str(entry).removesuffix(".entry") + ".damaged"


def intact(entry: Path) -> Entry | None:
    return None if os.path.lexists(damage_mark(entry)) else entries.examine(entry)


def _lock_byte(name: str) -> int:
    """The byte of the lock file that stands for a name; 15 digits fit a file offset."""
    return int(name[:15], 16)


class CacheWriter:
    """Write access to the folder. The kernel drops its locks if the process dies."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._scratch = folder, folder / "scratch"
        files.make_folder(self._scratch)
        self._access = Access()
        self._locks = (folder / "locks").open("a+b")

    def close(self) -> None:
        self._locks.close()

    def claim(self, name: str) -> bool | None:
        """Until `release`. False if another process works on `name`; None if no one can tell."""
        return files.try_lock(self._locks.fileno(), _lock_byte(name))

    def release(self, name: str) -> None:
        files.unlock(self._locks.fileno(), _lock_byte(name))

    def remove_orphans(self) -> None:
        """Of killed jobs. Call it before this process has scratch files of its own."""
        for path in self._scratch.glob("*.part"):
            with contextlib.suppress(OSError, ValueError):
                if self.claim(path.stem):
                    try:
                        path.unlink()
                    finally:
                        self.release(path.stem)

    def sees_scratch(self, name: str) -> bool:
        return self._scratch_path(name).exists()

    @contextlib.contextmanager
    def scratch(self, name: str, mode: int = 0o666) -> Iterator[BinaryIO]:
        """A file that is gone afterwards. `name` must be new."""
        self.claim(name)
        try:
            with files.draft(self._scratch_path(name), mode) as file:
                yield file
        finally:
            self.release(name)

    def store(
        self,
        name: str,
        records: Iterable[list[Any]],
        made_from: Callable[[], tuple[list[Input], list[str]]],
    ) -> Summary:
        """The entry that has the name, written from `records` unless an intact one is there.

        After the records, `made_from` gives the inputs, and all paths whose content it may hold.
        """
        entry = entry_path(self._folder, name)
        if found := intact(entry):
            return found.summary
        with self.scratch(files.unique_name(), 0o600) as file:
            writer = entries.Writer(file, name)
            for record in records:  # Outside naming(): the user's own OSErrors come from here.
                with files.naming(entry):
                    writer.add(record)
            inputs, paths = made_from()
            with files.naming(entry):
                summary = writer.finish(inputs)
                _set_mode(file, self._access.restrict(file.name, self._usual_mode, paths))
            while not files.publish(file, entry, keep=intact):
                if found := intact(entry):  # Another job was faster.
                    return found.summary
            Path(damage_mark(entry)).unlink(missing_ok=True)
        return summary

    @functools.cached_property
    def _usual_mode(self) -> int:
        """What the umask or the folder's default gives a new file."""
        with self.scratch(files.unique_name()) as file:
            return stat.S_IMODE(os.fstat(file.fileno()).st_mode)

    def _scratch_path(self, name: str) -> Path:
        return self._scratch / f"{name}.part"


def _set_mode(file: BinaryIO, mode: int) -> None:
    with contextlib.suppress(OSError):  # A file system may have one mode for all its files.
        os.fchmod(file.fileno(), mode)
