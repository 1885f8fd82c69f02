"""One source's file in the cache: a header, the samples' records, their index, and the inputs."""

import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from instep._cache.watched import Stamp
from instep._support import files, limits

FORMAT_VERSION = 3
_MAGIC = b"instep\0p"
_HEADER = struct.Struct("<8sI16sQQI")  # Magic, format, name, samples, index offset, index CRC.
_ROW = struct.Struct("<QQI")  # A record's offset, length and CRC.
_CRC = struct.Struct("<I")
_FIRST_WITH_INPUTS = 3


class Summary(NamedTuple):
    samples: int
    checksum: int
    """Of the index, and so of all the content."""


class Input(NamedTuple):
    """A file that `fn` opened, and that its source does not name."""

    path: str
    stamp: Stamp
    """None if `fn` looked for it in vain."""
    content: str | None
    """Its digest, unless it is large. So a file that is saved again unchanged costs nothing."""


class Entry(NamedTuple):
    summary: Summary
    inputs: list[Input]


class Damaged(Exception):
    pass


class Replaced(Exception):
    pass


class Writer:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        self._index = bytearray()
        self._offset = _HEADER.size
        file.seek(self._offset)

    def add(self, record: Iterable[Any]) -> None:
        limits.ENTRY_INDEX.check(len(self._index) + _ROW.size, "the index of a source's samples")
        start, checksum = self._offset, 0
        for chunk in record:
            self._offset += self._file.write(chunk)
            checksum = files.checksum(chunk, checksum)
        self._index += _ROW.pack(start, self._offset - start, checksum)

    def finish(self, inputs: Iterable[Input] = ()) -> Summary:
        samples, checksum = len(self._index) // _ROW.size, files.checksum(self._index)
        name = bytes.fromhex(self._name)
        self._file.write(self._index)
        text = limits.SAMPLE_TEXT.dumps(list(inputs), "the list of the files that fn opened")
        self._file.write(text + _CRC.pack(files.checksum(text)))
        self._file.seek(0)
        self._file.write(
            _HEADER.pack(_MAGIC, FORMAT_VERSION, name, samples, self._offset, checksum)
        )
        return Summary(samples, checksum)


def examine(path: Path) -> Entry | None:
    """Checks all but the records themselves. None if the entry is missing or damaged."""
    try:
        with files.naming(path), path.open("rb", buffering=0) as file:
            summary, index, rest = _read_header(file.fileno(), path)
            checksum, end = 0, index + summary.samples * _ROW.size
            for start in range(index, end, limits.MIB):
                rows = _read(file.fileno(), start, min(limits.MIB, end - start))
                checksum = files.checksum(rows, checksum)
            inputs = _read_inputs(file.fileno(), end, rest, path) if rest else []
    except (FileNotFoundError, Damaged):
        return None
    return Entry(summary, inputs) if checksum == summary.checksum else None


def _read_inputs(descriptor: int, start: int, length: int, path: Path) -> list[Input]:
    limits.SAMPLE_TEXT.check(length, path)
    data = _read(descriptor, start, length)
    text = data[: -_CRC.size]
    if data[-_CRC.size :] != _CRC.pack(files.checksum(text)):
        raise Damaged
    try:
        listed = limits.SAMPLE_TEXT.loads(text, path)
        return [Input(str(name), stamp and tuple(stamp), digest) for name, stamp, digest in listed]
    except (TypeError, ValueError):
        raise Damaged from None


def read_record(path: Path, expected: Summary, number: int) -> bytearray:
    """Keeps no file open, so it works alike in forked and spawned processes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        summary, index, _ = _read_header(descriptor, path)
        if summary != expected:
            raise Replaced
        start, length, checksum = _ROW.unpack(
            _read(descriptor, index + number * _ROW.size, _ROW.size)
        )
        if not _HEADER.size <= start < start + length <= index:
            raise Damaged
        limits.SAMPLE.check(length, "it")
        record = _read(descriptor, start, length)
    finally:
        os.close(descriptor)
    if files.checksum(record) != checksum:
        raise Damaged
    return record


def _read_header(descriptor: int, path: Path) -> tuple[Summary, int, int]:
    """Also the offset of the index, and the number of bytes after it."""
    magic, version, name, samples, index, checksum = _HEADER.unpack(
        _read(descriptor, 0, _HEADER.size)
    )
    if magic == _MAGIC:
        files.require_version(path, version, FORMAT_VERSION, "delete it to have it built again")
    if (magic, name.hex()) != (_MAGIC, path.stem) or version < 1:
        raise Damaged
    rest = os.fstat(descriptor).st_size - index - samples * _ROW.size
    if rest < 0 or (rest > 0) != (version >= _FIRST_WITH_INPUTS):
        raise Damaged
    limits.ENTRY_INDEX.check(samples * _ROW.size, path)
    return Summary(samples, checksum), index, rest


def _read(descriptor: int, offset: int, length: int) -> bytearray:
    data = bytearray(length)
    rest = memoryview(data)
    while rest:  # One call reads at most 2 GiB.
        count = os.preadv(descriptor, [rest], offset + length - len(rest))
        if count == 0:
            raise Damaged
        rest = rest[count:]
    return data
