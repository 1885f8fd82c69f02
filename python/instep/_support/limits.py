"""The limits on all that instep parses, and the reading and writing that keeps them.

A writer checks the same limit as its reader, and first. Each `name` says what is being read or
written, such as "line 3 of journal.jsonl".
"""

import contextlib
import io
import itertools
import json
import os
import zipfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

DEPTH = 100
"""Of a user's value that is written. Python's stack has ample room to read that back."""
STORED_DEPTH = 1000
"""Of what is read, where a dict of a label takes three levels of JSON."""
DIGITS = 4300
"""Of an integer. It is Python's own limit, which json keeps when it reads."""

_TOO_MANY_DIGITS = 10**DIGITS
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class Exceeded(ValueError):
    """Something is past its limit, which need not mean that it is damaged."""


class OutOfMemory(Exceeded, MemoryError):
    """The process's own limit came first."""


class Limit(NamedTuple):
    what: str
    size: int

    def __str__(self) -> str:
        units = [(TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "bytes")]
        unit, word = next(each for each in units if self.size % each[0] == 0)
        return f"the limit of {self.size // unit} {word} for {self.what}"

    def check(self, size: int, name: object) -> None:
        if size > self.size:
            raise Exceeded(f"{name} is larger than {self}")

    @contextlib.contextmanager
    def guard(self, name: object) -> Iterator[None]:
        """Names the cause if the block runs out of stack or memory."""
        try:
            yield
        except RecursionError:
            raise _too_deep(name, DEPTH) from None
        except (MemoryError, RuntimeError) as error:  # The second is torch's.
            is_memory = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
            if isinstance(error, Exceeded) or not is_memory:
                raise
            raise OutOfMemory(
                f"{name} needs more memory than this process may have, before it reaches {self}"
            ) from None

    def read(self, path: Path) -> bytes:
        with path.open("rb") as file, self.guard(path):
            self.check(size := os.fstat(file.fileno()).st_size, path)
            return file.read(size)

    def lines(self, file: BinaryIO, path: Path) -> Iterator[bytes]:
        """With their ends: LF, CR or both. A long one is measured before it is held."""
        text, start = io.TextIOWrapper(file, "latin-1", newline=""), 0
        for number in itertools.count(1):
            size = len(first := text.readline(MIB))
            piece = first
            while len(piece) == MIB and piece[-1] not in "\r\n" and size <= self.size:
                size += len(piece := text.readline(MIB))
            if size > min(len(first), self.size):
                self.check(size, name := f"line {number} of {path}")
                with self.guard(name):
                    line = os.pread(file.fileno(), size, start)
            else:
                line = first.encode("latin-1")
            yield line
            if not piece.endswith(("\r", "\n")):  # What a writer adds from now on is no new line.
                return
            start += size

    def loads(self, data: bytes | bytearray, name: object) -> Any:
        self._check_json(data, name)
        with self.guard(name):
            return json.loads(data)

    def dumps(self, value: Any, name: object, **options: Any) -> bytes:
        """What `loads` takes."""
        with self.guard(name):
            data = json.dumps(value, **options).encode(errors="backslashreplace")
        self._check_json(data, name)
        return data

    def _check_json(self, data: bytes | bytearray, name: object) -> None:
        """Here, since json overflows the C stack where a program has raised Python's limit."""
        self.check(len(data), name)
        may_be_deep = data.count(b"[") + data.count(b"{") > STORED_DEPTH
        if may_be_deep and STORED_DEPTH + 1 in json_depths(data):
            raise _too_deep(name, STORED_DEPTH)

    def check_archive(self, file: BinaryIO, name: object) -> None:
        """Of a file of torch.save. torch.load allocates whatever its directory promises."""
        self.check(size := file.seek(0, os.SEEK_END), name)
        with self.guard(name), zipfile.ZipFile(file) as archive:
            members = archive.infolist()
        if sum(member.file_size for member in members) > size:
            raise Exceeded(
                f"{name} is compressed or damaged: its members are larger than their limit, which "
                f"is the file's own {size} bytes"
            )
        PICKLE.check(sum(m.file_size for m in members if m.filename.endswith(".pkl")), name)
        file.seek(0)


JOURNAL = Limit("a journal", 64 * GIB)
JOURNAL_LINE = Limit("a line of a journal", GIB)
SHEET = Limit("a sheet", 16 * MIB)
SHEET_RECORD = Limit("a sheet's record", 256 * MIB)
SHEET_ANSWERS = Limit("the page's log of a sheet's answers", 256 * MIB)
PAGE_REQUEST = Limit("a request to the page", MIB)
REPLY = Limit("a reply of Label Studio", GIB)
ENTRY_INDEX = Limit("a cache entry's index, which has 20 bytes a sample", 2 * GIB)
SAMPLE = Limit("a cached sample", 64 * GIB)
SAMPLE_TEXT = Limit("a cached sample without its arrays", GIB)
LOADER_STATE = Limit("a Loader's state", 16 * MIB)
JOB = Limit("a file in the folder of `instep run`, such as a result of `once`", 64 * GIB)
CHECKPOINT = Limit("a checkpoint", TIB)
CLIENT_STATE = Limit("a client's state", 64 * GIB)
PICKLE = Limit("all but the tensors of a checkpoint or a client's state", 256 * MIB)


def json_depths(data: bytes | bytearray, brackets: bytes = b"[]{}") -> Iterator[int]:
    """The depth after each bracket outside strings, in constant memory. `data` may be cut short."""
    return itertools.accumulate(itertools.chain.from_iterable(_steps(data, brackets)))


def _steps(data: bytes | bytearray, brackets: bytes) -> Iterator[memoryview]:
    others = bytes(set(range(256)) - set(brackets + b'"'))
    escape, in_string = b"", 0
    for start in range(0, len(data), 64 * KIB):
        chunk = (escape + data[start : start + 64 * KIB]).replace(b"\\\\", b"")
        escape = b"\\" * chunk.endswith(b"\\")
        parts = chunk.replace(b'\\"', b"").translate(_STEPS, others).split(b'"')
        yield memoryview(b"".join(parts[in_string::2])).cast("b")
        in_string = (in_string + len(parts) - 1) % 2


def check_part(value: Any, depth: int, name: object) -> None:
    """For an encoder, which has met `value` inside `depth` containers."""
    if depth > DEPTH:
        raise _too_deep(name, DEPTH)
    if isinstance(value, int) and abs(value) >= _TOO_MANY_DIGITS:
        raise Exceeded(f"{name} holds an integer that is longer than the limit of {DIGITS} digits")


def check_nesting(value: Any, name: object, most: int = DEPTH) -> None:
    """For a value that is pickled. A container that is met again does not count again."""
    level, seen = [value], set[int]()
    for _ in range(most + 1):
        found = {id(x): x for x in level if isinstance(x, _CONTAINERS) and id(x) not in seen}
        if not found:
            return
        seen.update(found)
        level = [part for each in found.values() for part in each]
        level += [part for x in found.values() if isinstance(x, dict) for part in x.values()]
    raise _too_deep(name, most)


def _too_deep(name: object, most: int) -> Exceeded:
    return Exceeded(f"{name} is nested deeper than the limit of {most} levels")
