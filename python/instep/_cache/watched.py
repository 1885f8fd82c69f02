"""Finds the files and folders that a source names, and notes their state."""

import contextlib
import enum
import inspect
import os
import re
import stat
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

Stamp = tuple[int, int] | None
"""A file's size and time."""

VERSION_FOLDER = re.compile("[0-9a-f]{32}")


def paths_in(source: Any) -> set[str]:
    """All that may be a path, at any depth. Most strings name nothing."""
    paths, waiting, seen = set(), [source], {}
    while waiting:
        value = waiting.pop()
        if isinstance(value, os.PathLike):
            paths.add(os.fsdecode(value))
        elif isinstance(value, (str, bytes)):
            if os.fsdecode(value).strip("./"):  # "/" or "." is far more likely a separator.
                paths.add(os.fsdecode(value))
        elif not isinstance(value, (int, float)) and id(value) not in seen:
            seen[id(value)] = value
            waiting += _members(value)
    return paths


def _members(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        # A key such as "image" is a field's name, even if a folder has that name too.
        yield from (key for key in value if not isinstance(key, str) or "/" in key)
        yield from value.values()
    elif isinstance(value, (list, tuple, set, frozenset, deque)):
        yield from value
    elif hasattr(type(value), "iloc"):  # Of pandas.
        yield value.to_numpy()
    elif hasattr(type(value), "__array_interface__"):
        if hasattr(value, "dtype") and value.dtype.kind in "OSUV":
            yield value.tolist()
    elif not (isinstance(value, (type, Tensor, enum.Enum)) or inspect.ismodule(value)):
        yield from getattr(value, "__dict__", {}).values()
        for kind in type(value).__mro__:
            for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
                if inspect.ismemberdescriptor(member):
                    yield getattr(value, name, None)


class Watched:
    """What lies at a path now. Whatever cannot be read counts as missing."""

    def __init__(self, path: str, cache: Path) -> None:
        self.changed_ns = 0
        """The last time that anything here was written, renamed or removed."""
        self.files: list[tuple[str, Stamp]] = []
        """Below a folder, without following links to folders."""
        self.others: list[tuple[str, Stamp]] = []
        """Its empty folders, those links, and the files behind them."""
        found = self._status(path)
        self.stamp = _stamp_of(found)
        self.is_folder = found is not None and stat.S_ISDIR(found.st_mode)
        if self.is_folder:
            self._walk(Path(path), cache)

    def _walk(self, top: Path, cache: Path) -> None:
        waiting, seen = deque([top]), set()
        while waiting:
            start = waiting.popleft()
            listed = self.files if start is top else self.others
            for folder, subfolders, files in os.walk(start):
                here, real = Path(folder), Path(folder).resolve()
                if real in seen or (real == cache and here != top):
                    subfolders.clear()
                    continue
                seen.add(real)
                self._status(folder)
                if here != top and (here == start or not (subfolders or files)):
                    self.others.append((str(here.relative_to(top)), None))
                subfolders[:] = sorted(
                    name for name in subfolders if real != cache or not VERSION_FOLDER.match(name)
                )
                waiting += (here / name for name in subfolders if (here / name).is_symlink())
                for path in (here / name for name in files):
                    listed.append((str(path.relative_to(top)), _stamp_of(self._status(path))))
        self.files.sort()
        self.others.sort()

    def _status(self, path: str | Path) -> os.stat_result | None:
        with contextlib.suppress(OSError, ValueError):
            found = os.lstat(path)
            self.changed_ns = max(self.changed_ns, found.st_ctime_ns)
            if stat.S_ISLNK(found.st_mode):
                found = Path(path).stat()
                self.changed_ns = max(self.changed_ns, found.st_ctime_ns)
            return found
        return None


def stamp_at(path: str) -> Stamp:
    with contextlib.suppress(OSError, ValueError):
        return _stamp_of(Path(path).stat())
    return None


def _stamp_of(found: os.stat_result | None) -> Stamp:
    return (found.st_size, found.st_mtime_ns) if found and stat.S_ISREG(found.st_mode) else None
