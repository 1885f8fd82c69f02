"""What names a cache's folders and entries: the version, the source, and the state of its files."""

import contextlib
import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from instep._cache import records
from instep._cache.cache import entry_path, intact
from instep._cache.entries import Entry
from instep._cache.inputs import changes_in
from instep._cache.records import digest
from instep._cache.watched import Watched, paths_in, stamp_at
from instep._support import limits


def version_text(version: Any) -> str:
    limits.check_nesting(version, "version")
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
    """Its `identity` is alike on all hosts."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.listed: list[str] = []
        """The strings and paths in its record, in order."""
        self.is_path = isinstance(value, (str, os.PathLike))
        plain = os.fsdecode(value) if self.is_path else value
        self.identity = digest(records.encode(plain, "a source", True, self._note_path))

    def _note_path(self, value: Any) -> None:
        if isinstance(value, (str, os.PathLike)):
            self.listed.append(os.fsdecode(value))

    @functools.cached_property
    def paths(self) -> list[str]:
        """All that may name a file or a folder."""
        return self.listed[:1] if self.is_path else sorted(paths_in(self.value))


class Found(NamedTuple):
    name: str
    entry: Entry | None
    changed: str | None
    """A file whose change has outdated an earlier entry."""


class EntryNames:
    """Names sources' entries by the state of this host's files. Many may share a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._state_at = functools.cache(lambda path: _state_of(Watched(path, folder.parent)))

    def find(self, source: Source) -> Found:
        """Other jobs may be reading an outdated entry, so it stays, and leads to the next name."""
        name, changed = self.of(source), None
        while True:
            try:
                entry = intact(path := entry_path(self._folder, name))
            except PermissionError:
                if not os.path.lexists(path):
                    raise
                name = _digest_of_json([name, os.getuid()])  # Another user's, and private.
                continue
            if entry is None or not (changes := changes_in(entry.inputs)):
                return Found(name, entry, changed)
            name, changed = _digest_of_json([name, changes]), next(iter(changes))

    def of(self, source: Source) -> str:
        """Format version 1 names an entry by the source's listed files, or a bare folder's.

        That name holds if the source names nothing further, or nothing newer than the entry.
        """
        if source.is_path:
            bare = Watched(source.listed[0], self._folder.parent)
            stamps: list[Any] = [bare.files if bare.is_folder else bare.stamp]
            further = [_state_of(bare)] if bare.others else []
        else:
            stamps = [stamp_at(path) for path in source.listed]
            covered = {path for path, stamp in zip(source.listed, stamps, strict=True) if stamp}
            further = list(map(self._state_at, sorted(set(source.paths) - covered)))
        former = _digest_of_json([source.identity, stamps])
        if not any(further):
            return former
        states, times = zip(*filter(None, further), strict=True)
        with contextlib.suppress(FileNotFoundError):
            if max(times) <= entry_path(self._folder, former).stat().st_mtime_ns:
                return former
        return _digest_of_json([former, states])


def _state_of(found: Watched) -> tuple[str, int] | None:
    """Its digest, and the time of its last change. None if it is no file or folder."""
    if not (found.stamp or found.is_folder):
        return None
    return _digest_of_json([found.stamp, found.files, found.others]), found.changed_ns


def _digest_of_json(value: Any) -> str:
    return digest([json.dumps(value).encode()])
