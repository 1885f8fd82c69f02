"""Durable files: whole or absent after a crash, checked when read, and locked against other jobs.

Every OSError from here names its file. A file system may lack locks, hard links or syncing.
"""

import contextlib
import errno
import fcntl
import json
import os
import secrets
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from instep._support.errors import Error

checksum = zlib.crc32

_TRAILER = b"instep crc32 %08x"
TRAILER_SIZE = len(_TRAILER % 0)

_CHUNK = 1 << 20
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EROFS)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed read or write names no file by itself, and a draft's name means nothing to users."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def require_version(what: object, version: int, newest: int, otherwise: str = "") -> None:
    if version > newest:
        raise ValueError(
            f"{what} has format version {version}, but this instep reads only up to {newest}; "
            f"upgrade instep{otherwise and ', or '}{otherwise}"
        )


def json_checksum(value: Any) -> int:
    """Of the value, not of its spelling, so that it survives an editor's changes of layout."""
    return checksum(json.dumps(value, sort_keys=True).encode())


def with_checksum(record: Mapping[str, Any]) -> dict[str, Any]:
    return {**record, "crc": json_checksum(record)}


def fits_checksum(record: Mapping[str, Any]) -> bool:
    """A record without one fits: a person wrote it, or its format had none yet."""
    content = {key: value for key, value in record.items() if key != "crc"}
    return "crc" not in record or record["crc"] == json_checksum(content)


def add_trailer(file: BinaryIO) -> None:
    """Ends the file with the checksum of all that it holds."""
    file.write(_trailer_for(file, file.seek(0, os.SEEK_END)))


def fits_trailer(file: BinaryIO) -> bool:
    return _trailer_for(file, file.seek(0, os.SEEK_END) - TRAILER_SIZE) == file.read()


def _trailer_for(file: BinaryIO, size: int) -> bytes:
    file.seek(0)
    total = 0
    for start in range(0, size, _CHUNK):
        total = checksum(file.read(min(_CHUNK, size - start)), total)
    return _TRAILER % total


def _sync(descriptor: int, how: Callable[[int], None]) -> None:
    try:
        how(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def sync(path: Path) -> None:
    """Of a file or a folder."""
    with naming(path), contextlib.suppress(PermissionError):  # Writable need not be readable.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _sync(descriptor, os.fsync)
        finally:
            os.close(descriptor)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def unique_name() -> str:
    return secrets.token_hex(16)


@contextlib.contextmanager
def draft(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A new file, to be published within the block. Afterwards nothing is left at `path`."""
    file = open(path, "x+b", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
    try:
        yield file
    finally:
        with contextlib.suppress(OSError):  # A full disk refuses what is still buffered.
            file.close()
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def draft_beside(path: Path) -> Iterator[BinaryIO]:
    """A draft whose name no other job has. OSErrors of the block name `path`."""
    with naming(path), draft(path.with_name(f".{path.name}.{unique_name()}.part")) as file:
        yield file


def remove_drafts(path: Path) -> None:
    """Those that killed jobs left beside `path`. For the holder of its lock."""
    for orphan in path.parent.glob(f".{path.name}.*.part"):
        with contextlib.suppress(OSError):
            orphan.unlink()


def publish(file: BinaryIO, path: Path, keep: Callable[[Path], Any]) -> bool:
    """Gives a draft the name `path` in one step, and returns True once that is on the disk.

    If the name is taken, `keep(path)` says whether that file stays; then the result is False.
    """
    with naming(path):
        file.flush()
        _sync(file.fileno(), os.fsync)
        try:
            os.link(file.name, path)  # Unlike renaming, it cannot replace another job's file.
        except OSError:  # It exists, or the file system has no hard links.
            if os.path.lexists(path) and keep(path):
                return False
            Path(file.name).replace(path)
        sync(path.parent)
    return True


def create(path: Path, data: bytes) -> bool:
    """Writes the file whole or not at all. False if there is one already, which stays."""
    if os.path.lexists(path):
        return False
    with draft_beside(path) as file:
        file.write(data)
        return publish(file, path, keep=os.path.lexists)


def try_lock(descriptor: int, byte: int | None = None) -> bool | None:
    """Locks the file, or one byte of it. False if it is held; None if there are no locks.

    A whole file is held by the descriptor, a byte by the process. Either ends with the process.
    """
    try:
        if byte is None:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        else:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except OSError as error:
        return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return True


def unlock(descriptor: int, byte: int | None = None) -> None:
    with contextlib.suppress(OSError):
        if byte is None:
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        else:
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, byte)


def changed_by_another(path: Path) -> Error:
    """What a writer raises where no lock has kept a second one out."""
    return Error(
        f"{path} was changed by another job or program while this one was using it, and is left as "
        "it is. Run one job at a time on a folder; the next one goes on from that file"
    )


class Busy(Exception):
    """Somebody else holds the lock."""


class Lock:
    """Holds a file, made if missing, until it is closed or dropped. A `temporary` one then goes."""

    def __init__(self, path: Path, *, temporary: bool) -> None:
        self.path = path
        while True:
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            is_busy = try_lock(self._descriptor) is False
            if not is_busy and self._has_name():  # The last holder may have just removed it.
                break
            os.close(self._descriptor)
            if is_busy:
                raise Busy
        remove = path if temporary else None
        self.close = weakref.finalize(self, _release, self._descriptor, remove, os.getpid())
        _locks.add(self)

    def _has_name(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), self.path.stat())
        except FileNotFoundError:
            return False


def _release(descriptor: int, remove: Path | None, owner: int) -> None:
    if os.getpid() == owner:
        if remove is not None:
            with contextlib.suppress(OSError):
                remove.unlink()
        unlock(descriptor)  # Closing is not enough while a new child still has the descriptor.
    os.close(descriptor)


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _close_inherited() -> None:
    """A loader worker that outlives a killed job would otherwise keep its locks."""
    for lock in list(_locks):
        lock.close()


os.register_at_fork(after_in_child=_close_inherited)


class Log(Lock):
    """A locked file that grows at its end."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, temporary=False)
        self.size = os.fstat(self._descriptor).st_size

    def reader(self) -> BinaryIO:
        """Through the lock's own descriptor: on NFS, closing another would drop the lock."""
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        return os.fdopen(self._descriptor, "rb", closefd=False)

    def truncate(self, size: int) -> None:
        with self._writing():
            os.ftruncate(self._descriptor, size)
        self.size = size

    def append(self, data: bytes) -> None:
        """Adds all of `data` and syncs it, or adds nothing."""
        with self._writing():
            try:
                rest = memoryview(data)
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
                _sync(self._descriptor, os.fdatasync)
            except BaseException:
                os.ftruncate(self._descriptor, self.size)
                raise
            self.size += len(data)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        if not self.close.alive:
            raise ValueError(f"{self.path} was closed")
        with naming(self.path):
            if not self._has_name() or os.fstat(self._descriptor).st_size != self.size:
                raise changed_by_another(self.path)
            yield
