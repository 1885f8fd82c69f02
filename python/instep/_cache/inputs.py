"""The files that `fn` opens from Python to read, and whether they have changed since."""

import contextlib
import dis
import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from instep._cache.entries import Input
from instep._cache.libraries import is_librarys_file
from instep._cache.records import digest
from instep._cache.watched import Stamp, stamp_at
from instep._support import limits

_LARGEST_COMPARED = 256 * limits.MIB
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_OF_THE_HOST = re.compile(
    r"/(proc|sys|etc|run(?!/media)|dev(?!/shm)|usr/share/(fonts|zoneinfo))/|.*\.pyc?$"
)
_OF_A_CACHE = re.compile(r".*/[0-9a-f]{32}/(\w+\.(entry|json)|locks)$")


class Opened:
    """What any thread opens while `recording`."""

    def __init__(self, cache: Path) -> None:
        self._kept = _kept.setdefault(cache, {})
        self.read: dict[str, Stamp] = {}
        """As they were when first opened."""
        self._written: set[str] = set()
        self._relative: set[str] = set()
        self._home = Path.cwd()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        _listen()
        _recorders.append(self)
        try:
            yield
        finally:
            _recorders.remove(self)
        for path, (stamp, is_reused) in self._kept.items():
            if is_reused():
                self.read.setdefault(path, stamp)

    def note(self, given: str, flags: int) -> None:
        path = _absolute(given)
        if flags & _WRITING:
            self._written.add(path)
        elif not (path in self.read or _OF_THE_HOST.match(path) or is_librarys_file(path)):
            callers = list(_callers())
            if any(each.f_code.co_filename == "<frozen importlib._bootstrap>" for each in callers):
                return
            self.read[path] = stamp_at(path)
            if given != path and not given.startswith("/") and Path.cwd() == self._home:
                self._relative.add(path)
            if is_reused := next(filter(None, map(_reuse_by, callers)), None):
                self._kept[path] = self.read[path], is_reused

    def inputs(self, named: Iterable[str]) -> list[Input]:
        """Without the files that the source names, and those that `fn` made or removed."""
        covered, found = set(map(_absolute, named)), []
        for path, stamp in sorted(self.read.items()):
            now = stamp_at(path)
            is_named = not covered.isdisjoint((path, *map(str, Path(path).parents)))
            is_no_file = now is None and (stamp is not None or os.path.lexists(path))
            if not (is_named or is_no_file or path in self._written or _OF_A_CACHE.match(path)):
                content = _content_of(path, now) if now == stamp else None
                shown = os.path.relpath(path, self._home) if path in self._relative else path
                found.append(Input(shown, stamp, content))
        return found


_recorders: list[Opened] = []
_kept: dict[Path, dict[str, tuple[Stamp, Callable[[], bool]]]] = {}
"""By cache: the files that were read once, by a function that keeps them for later sources."""


def _absolute(path: str) -> str:
    """A link before ".." leads elsewhere than the letters say."""
    return os.path.realpath(path) if ".." in path else os.path.abspath(path)  # noqa: PTH100


def _callers() -> Iterator[FrameType]:
    """Up to prepare() itself."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "instep._cache.prepare":
        yield frame
        frame = frame.f_back


def _reuse_by(frame: FrameType) -> Callable[[], bool] | None:
    """A test of whether this function's result has been used again, if it keeps that at all."""
    code, namespace = frame.f_code, frame.f_globals
    if is_librarys_file(code.co_filename):
        return None
    if statistics := getattr(namespace.get(code.co_name), "cache_info", None):
        return lambda: bool(statistics().hits)
    unset = [name for name in _globals_set_by(code) if namespace.get(name) is None]
    return (lambda: any(namespace.get(name) is not None for name in unset)) if unset else None


@functools.lru_cache(256)
def _globals_set_by(code: CodeType) -> list[str]:
    return [each.argval for each in dis.get_instructions(code) if each.opname == "STORE_GLOBAL"]


@functools.cache
def _listen() -> None:
    """For the life of the process, since an audit hook cannot be removed."""

    busy = set[int]()  # The threads whose files are the hook's own.

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not _recorders or (thread := threading.get_ident()) in busy:
            return
        busy.add(thread)
        try:
            for each in [] if isinstance(arguments[0], int) else list(_recorders):
                with contextlib.suppress(OSError, ValueError):  # Opening it will say so.
                    each.note(os.fsdecode(arguments[0]), arguments[2])
        finally:
            busy.remove(thread)

    sys.addaudithook(hook)


@functools.lru_cache(256)
def _content_of(path: str, stamp: Stamp) -> str | None:
    if stamp is None or stamp[0] > _LARGEST_COMPARED:
        return None
    with contextlib.suppress(OSError), Path(path).open("rb") as file:
        return digest(iter(lambda: file.read(limits.MIB), b""))
    return None


def changes_in(inputs: Iterable[Input]) -> dict[str, Any]:
    """The state now of each file that has changed."""
    changes = {}
    for path, stamp, content in inputs:
        if (now := stamp_at(path)) != stamp:
            found = _content_of(_absolute(path), now)
            if found is None or found != content:
                changes[path] = found or now
    return changes
