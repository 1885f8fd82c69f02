"""The folders of a cache: one for each pair of a `version` and an `fn`, and who is using them.

The first `fn` of a version takes the folder that is named after the version alone. That is where
earlier releases put their entries, which so count as its own.
"""

import contextlib
import fcntl
import json
import os
import shutil
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from instep._cache.records import digest
from instep._cache.watched import VERSION_FOLDER
from instep._support import files, limits

FORMAT_VERSION = 1
_VERSION, _FN, _UNWATCHED = "version.json", "fn.json", "unwatched"


class Fingerprint(NamedTuple):
    digest: str
    parts: dict[str, str]
    """Digests by names for people. Each comes after those that it holds."""


class Lease:
    """Shows that a folder is in use, for as long as this object or a forked copy lives."""

    def __init__(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor)


_leases: weakref.WeakValueDictionary[tuple[int, int], Lease] = weakref.WeakValueDictionary()


def lease(folder: Path) -> Lease | None:
    """None if the folder is gone, or has no record."""
    try:
        own = Lease(descriptor := os.open(folder / _VERSION, os.O_RDONLY))
        with contextlib.suppress(OSError):  # A file system may lack locks.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        found = os.fstat(descriptor)
        if not os.path.samestat(found, (folder / _VERSION).stat()):
            return None
    except OSError:
        return None
    return _leases.setdefault((found.st_dev, found.st_ino), own)


class Chosen(NamedTuple):
    folder: Path
    lease: Lease | None


def choose(cache: Path, version: str, fn: Fingerprint | None) -> Chosen:
    """Makes the folder, if that is missing."""
    while True:
        folder = _folder_for(cache, version, fn) if fn else _unwatched_folder(cache, version)
        files.make_folder(folder)
        _write(folder / _VERSION, {"version": json.loads(version)})
        held = lease(folder)
        if fn is not None:
            _write(folder / _FN, fn._asdict())
        with contextlib.suppress(OSError):  # A complete cache may be read-only.
            if fn is None:
                (folder / _UNWATCHED).touch()
            os.utime(folder / _VERSION)
            os.utime(folder / _VERSION, ns=(time.time_ns(),) * 2)  # Finer, but for its owner only.
        # Meanwhile another fn may have taken it, or `instep cache` removed it.
        if folder.is_dir() and (fn is None or _digest_in(folder) in (None, fn.digest)):
            return Chosen(folder, held)
        if folder.is_dir() and folder.name != digest([version.encode()]):
            raise ValueError(f"{folder / _FN} is another fn's; delete its folder")


def _folder_for(cache: Path, version: str, fn: Fingerprint) -> Path:
    first, own = (cache / digest([version.encode(), more.encode()]) for more in ("", fn.digest))
    if own.is_dir() or _digest_in(first) not in (None, fn.digest):
        return own
    # A record that cannot be read may be any fn's.
    return own if _digest_in(first) is None and (first / _FN).exists() else first


def _unwatched_folder(cache: Path, version: str) -> Path:
    """The latest entries, so that an edit which turns out to be harmless can keep them."""
    found = _with_version(cache, version)
    marked = [folder for folder in found if (folder / _UNWATCHED).exists()]
    return next(iter(marked + found), cache / digest([version.encode()]))


def change_from_before(folder: Path, version: str, fn: Fingerprint) -> str | None:
    """The part in which `fn` differs from the one that this version was last used with."""
    for other in _with_version(folder.parent, version):
        if other != folder and isinstance(parts := _read(other / _FN).get("parts"), dict):
            if not any(other.glob("*.entry")):
                continue
            changed = (name for name, each in fn.parts.items() if parts.get(name, each) != each)
            return next(changed, "fn")
    return None


def _with_version(cache: Path, version: str) -> list[Path]:
    """The most recently used first."""
    found = [folder for folder in folders_in(cache) if version_of(folder) == version]
    return sorted(found, key=last_used, reverse=True)


def folders_in(cache: Path) -> Iterator[Path]:
    for folder in sorted(cache.iterdir()) if cache.is_dir() else ():
        is_named = VERSION_FOLDER.fullmatch(folder.name) and not folder.is_symlink()
        if is_named and any(os.path.lexists(folder / name) for name in (_VERSION, "locks")):
            yield folder


def version_of(folder: Path) -> str | None:
    record = _read(folder / _VERSION)
    return json.dumps(record["version"], sort_keys=True) if "version" in record else None


def last_used(folder: Path) -> float:
    for path in (folder / _VERSION, folder):
        with contextlib.suppress(OSError):
            return path.stat().st_mtime
    return 0


@contextlib.contextmanager
def excluding_jobs(folder: Path) -> Iterator[bool | None]:
    """Whether no job is using it, and then none begins in the block. None if no one can tell."""
    with contextlib.ExitStack() as stack:
        is_free = None
        for mode in ("r+b", "rb"):  # NFS wants the first, which may be forbidden.
            with contextlib.suppress(OSError):
                is_free = files.try_lock(
                    stack.enter_context((folder / _VERSION).open(mode)).fileno()
                )
                break
        yield is_free


def remove(folder: Path) -> None:
    """It loses its name first, so that a job which starts now makes a new one."""
    doomed = folder.rename(folder.with_name(files.unique_name()))
    for entry in doomed.glob("*.entry"):  # If this is cut short, the rest is still listed.
        entry.unlink()
    shutil.rmtree(doomed)


def _digest_in(folder: Path) -> str | None:
    return _read(folder / _FN).get("digest")


def _write(path: Path, record: dict[str, Any]) -> None:
    text = json.dumps(files.with_checksum({"format": FORMAT_VERSION, **record}), indent=1)
    try:
        files.create(path, text.encode())
    except OSError:
        if os.access(path.parent, os.W_OK) and path.name == _FN:
            raise  # Entries without it would pass for those of the next fn.


def _read(path: Path) -> dict[str, Any]:
    """Nothing, if it is missing or damaged."""
    try:
        record = limits.SAMPLE_TEXT.loads(limits.SAMPLE_TEXT.read(path), path)
    except (OSError, ValueError):
        return {}
    if not (isinstance(record, dict) and "crc" in record and files.fits_checksum(record)):
        return {}
    files.require_version(path, record["format"], FORMAT_VERSION)
    return record
