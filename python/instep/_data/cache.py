"""One version's folder in prepare()'s cache, which other jobs may be using too.

An entry never changes once it has its name, unless it is damaged, so readers need no lock. Locks
only tell who is at work: they save building twice, and show which scratch files are orphans.
"""

import contextlib
import errno
import fcntl
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from instep._data import entries
from instep._data.entries import Summary

_LOCK_DIGITS = 15  # Of a name; they choose the byte of the lock file that stands for it.


def new_name() -> str:
    return secrets.token_hex(16)


def entry_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.entry"


def damage_mark(entry: Path) -> Path:
    return entry.with_suffix(".damaged")


def intact(folder: Path, name: str) -> Summary | None:
    entry = entry_path(folder, name)
    return None if damage_mark(entry).exists() else entries.summary_of(entry)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot.
            raise
    finally:
        os.close(descriptor)


class Workshop:
    """Write access to the folder. The kernel drops its locks if the process dies."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._scratch = folder, folder / "scratch"
        make_folder(self._scratch)
        self._locks = (folder / "locks").open("a+b")

    def close(self) -> None:
        self._locks.close()

    def is_busy(self, name: str) -> bool:
        """Whether another process works on `name`. If not, this one does until `release`."""
        return self._lock(name, fcntl.LOCK_EX | fcntl.LOCK_NB) is False

    def release(self, name: str) -> None:
        self._lock(name, fcntl.LOCK_UN)

    def remove_orphans(self) -> None:
        """Of killed jobs. Call it before this process has scratch files of its own."""
        for path in self._scratch.glob("*.part"):
            with contextlib.suppress(OSError, ValueError):
                if self._lock(path.stem, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    try:
                        path.unlink()
                    finally:
                        self.release(path.stem)

    def sees_scratch(self, name: str) -> bool:
        return self._scratch_path(name).exists()

    @contextlib.contextmanager
    def scratch(self, name: str) -> Iterator[BinaryIO]:
        """A file that is gone afterwards. `name` must be new."""
        self._lock(name, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path = self._scratch_path(name)
        file = path.open("xb")
        try:
            yield file
        finally:
            with contextlib.suppress(OSError):  # A full disk refuses what is still buffered.
                file.close()
            path.unlink(missing_ok=True)
            self.release(name)

    def store(self, name: str, records: Iterable[list[Any]]) -> Summary:
        """Writes the entry, whole or not at all, and returns the one that then has the name."""
        entry, scratch = entry_path(self._folder, name), new_name()
        with self.scratch(scratch) as file:
            writer = entries.Writer(file, name)
            for record in records:
                with _naming(entry):
                    writer.add(record)
            with _naming(entry):
                summary = writer.finish()
                try:
                    os.link(file.name, entry)  # Unlike renaming, it keeps another job's entry.
                except OSError:  # It exists, or the file system has no links.
                    if (earlier := intact(self._folder, name)) is not None:
                        return earlier
                    self._scratch_path(scratch).replace(entry)
                damage_mark(entry).unlink(missing_ok=True)
                _sync(self._folder)
        return summary

    def _scratch_path(self, name: str) -> Path:
        return self._scratch / f"{name}.part"

    def _lock(self, name: str, how: int) -> bool | None:
        """False if another process holds it; None if the file system has no locks."""
        try:
            fcntl.lockf(self._locks, how, 1, int(name[:_LOCK_DIGITS], 16))
        except OSError as error:
            return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
        return True


@contextlib.contextmanager
def _naming(entry: Path) -> Iterator[None]:
    """The error of a failed write names no file by itself."""
    try:
        yield
    except OSError as error:
        text = f"{error.strerror}, while writing to the cache; finished sources are kept"
        raise OSError(error.errno, text, str(entry)) from error
