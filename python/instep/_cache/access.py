"""Keeps an entry from being read by users who cannot read what it was made from."""

import contextlib
import functools
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from instep._cache.watched import VERSION_FOLDER

_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO


class _Gate(NamedTuple):
    """A file, or a folder on the way to it, that not everybody may pass."""

    group: int | None
    """The one that may, if any."""


class Access:
    """It looks at each path once."""

    def __init__(self) -> None:
        self._gate = functools.cache(_gate_at)
        self._gates_to = functools.cache(self._find_gates)

    def restrict(self, entry: str | Path, mode: int, paths: Iterable[str]) -> int:
        """`mode` without the bits of those who cannot read all of `paths`."""
        if mode & (_GROUP | _OTHERS) and (gates := set().union(*map(self._gates_to, paths))):
            is_alike = gates == {_Gate(Path(entry).stat().st_gid)} and not _has_list(entry)
            mode &= ~(_OTHERS if is_alike else _GROUP | _OTHERS)
        return mode

    def tighten(self, entry: Path, paths: list[str]) -> None:
        """For an entry of an earlier release, or a source that has since been locked away."""
        with contextlib.suppress(OSError):  # It may be another user's.
            mode = stat.S_IMODE(entry.stat().st_mode)
            if (allowed := self.restrict(entry, mode, paths)) != mode:
                entry.chmod(allowed)

    def _find_gates(self, path: str) -> set[_Gate]:
        gates = set[_Gate | None]()
        if os.path.exists(path):  # noqa: PTH110 (Most strings are no path, and may be any text.)
            for each in _files_at(path):
                real = each.resolve()
                gates.add(self._gate(real, stat.S_IROTH))
                for folder in {*each.absolute().parents, *real.parents}:
                    gates.add(self._gate(folder, stat.S_IXOTH))
        return set(filter(None, gates))


def _files_at(path: str) -> Iterator[Path]:
    yield Path(path)
    seen = set()
    for folder, subfolders, names in os.walk(path, followlinks=True):
        if (real := os.path.realpath(folder)) in seen or (
            VERSION_FOLDER.fullmatch(Path(folder).name) and "locks" in names
        ):
            subfolders.clear()
            continue
        seen.add(real)
        yield from (Path(folder, name) for name in names)


def _gate_at(path: Path, others_bit: int) -> _Gate | None:
    try:
        found = path.stat()
    except OSError:
        return None
    if _has_list(path) or not found.st_mode & others_bit << 3:
        return _Gate(None)
    return None if found.st_mode & others_bit else _Gate(found.st_gid)


def _has_list(path: str | Path) -> bool:
    """With an access control list, the mode does not tell who may read."""
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return False
