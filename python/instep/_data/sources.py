"""What names a cache's folders and entries: the version, the source, and the state of its files."""

import hashlib
import json
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from instep._data import records


def digest(chunks: Iterable[Any]) -> str:
    hasher = hashlib.blake2b(digest_size=16)
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()


def version_text(version: Any) -> str:
    try:
        # Twice, since keys such as 1 and "a" can be sorted only once they are all strings.
        return json.dumps(json.loads(json.dumps(version)), sort_keys=True)
    except (TypeError, ValueError) as error:
        raise TypeError(f"version must be a JSON value: {error}") from None


def list_sources(sources: Any) -> list[Any]:
    if isinstance(sources, (str, bytes, os.PathLike)) or not isinstance(sources, Iterable):
        raise TypeError(f"sources must be a list of sources, not one {type(sources).__name__}")
    if isinstance(sources, (set, frozenset)):
        raise TypeError("sources must have an order, which a set has not; pass sorted(sources)")
    return list(sources)


class Source:
    """`identity` is alike on all hosts; `entry_name` also depends on this host's files."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._paths: list[Any] = []
        self._is_path = isinstance(value, (str, os.PathLike))
        plain = os.fsdecode(value) if self._is_path else value
        self.identity = digest(records.encode(plain, True, self._note_path))

    def entry_name(self, cache: Path) -> str:
        stamps = [_stamp(path, self._is_path, cache) for path in self._paths]
        return digest([json.dumps([self.identity, stamps]).encode()])

    def _note_path(self, value: Any) -> None:
        if isinstance(value, (str, os.PathLike)):
            self._paths.append(value)


def _stamp(path: Any, may_be_folder: bool, cache: Path) -> Any:
    try:
        found = Path(os.fsdecode(path)).stat() if path else None
    except (OSError, ValueError):  # Most strings name no file.
        return None
    if found and stat.S_ISREG(found.st_mode):
        return found.st_size, found.st_mtime_ns
    if found and stat.S_ISDIR(found.st_mode) and may_be_folder:
        return sorted(_stamps_below(Path(os.fsdecode(path)), cache))
    return None


def _stamps_below(top: Path, cache: Path) -> Iterator[tuple[str, Any]]:
    for folder, subfolders, files in os.walk(top):
        subfolders[:] = [name for name in subfolders if Path(folder, name).resolve() != cache]
        for path in (Path(folder, name) for name in files):
            yield str(path.relative_to(top)), _stamp(path, False, cache)
