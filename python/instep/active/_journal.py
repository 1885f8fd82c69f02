"""The append-only record of queries and labels. Only rank 0 opens it."""

import fcntl
import json
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from instep._support.errors import Error
from instep.active import _labels

FORMAT = "instep active-learning journal"
VERSION = 1

_open_journals: "weakref.WeakSet[Journal]" = weakref.WeakSet()


def _close_inherited() -> None:
    """A loader worker that outlives a killed job would otherwise keep the lock."""
    for journal in list(_open_journals):
        journal.close()


os.register_at_fork(after_in_child=_close_inherited)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Journal:
    """Holds the file's lock until it is closed. Labels come in encoded, and are kept decoded."""

    def __init__(self, folder: Path, pool_size: int) -> None:
        self.path = folder / "journal.jsonl"
        self.queries: list[list[int]] = []
        """The ids that were asked for each round."""
        self.answers: dict[int, Any] = {}
        """Labels by id; None for a skipped sample."""
        self._asked: set[int] = set()
        self._pool_size = pool_size
        folder.mkdir(parents=True, exist_ok=True)
        self._file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        self.close = weakref.finalize(self, os.close, self._file)
        _open_journals.add(self)
        try:
            self._lock()
            self._load()
        except BaseException:
            self.close()
            raise

    def unanswered(self) -> list[int]:
        return [id for query in self.queries[-1:] for id in query if id not in self.answers]

    def rounds_begun(self) -> int:
        """How many queries have an answer."""
        return sum(any(id in self.answers for id in query) for query in self.queries)

    def has(self, id: int, label: Any) -> bool:
        return id in self.answers and _labels.same(id, self.answers[id], _labels.decode(label))

    def add_initial(self, labels: Mapping[int, Any]) -> None:
        # One line, so that a kill leaves all of them or none.
        self._append([{"round": 0, "initial": list(labels.items())}])

    def add_query(self, ids: list[int]) -> None:
        self._append([{"round": len(self.queries), "query": ids}])

    def add_labels(self, labels: Mapping[int, Any]) -> None:
        self._append([{"id": id, "label": label} for id, label in labels.items()])

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(
                f"{self.path} is held by a running job, or by another Loop of this one. End that "
                "job, or close() that Loop, or give this one another folder"
            ) from None

    def _load(self) -> None:
        data = self.path.read_bytes()
        lines = data.split(b"\n")
        # No part of a record is valid JSON, so a last line that parses lacks only its newline.
        torn = b"" if _parses(lines[-1]) else lines.pop()
        records = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
        if records:
            self._check_header(records[0][1])
        for number, line in records[1:]:
            try:
                self._apply(json.loads(line))
            except (ValueError, TypeError, AttributeError, RuntimeError) as error:
                raise ValueError(
                    f"line {number} of {self.path} is damaged ({error}); repair or remove that line"
                ) from None
        if torn:
            os.ftruncate(self._file, len(data) - len(torn))
        elif data and not data.endswith(b"\n"):
            self._write("\n")
        if not records:
            header = {"format": FORMAT, "version": VERSION, "pool_size": self._pool_size}
            self._write(json.dumps(header) + "\n")
            sync_folder(self.path.parent)
            sync_folder(self.path.parent.parent)

    def _check_header(self, line: bytes) -> None:
        match json.loads(line) if _parses(line) else None:
            case {"format": name, "version": int(version)} if name == FORMAT and version > VERSION:
                raise ValueError(
                    f"{self.path} has version {version}, but this instep reads only up to version "
                    f"{VERSION}; upgrade instep"
                )
            case {"format": name, "version": int(), "pool_size": size} if name == FORMAT:
                if size != self._pool_size:
                    raise ValueError(
                        f"{self.path} is the journal of a pool of {size} samples, but this pool "
                        f"has {self._pool_size}; pass that pool, or another folder"
                    )
            case _:
                raise ValueError(f"{self.path} is not an {FORMAT}: its first line is no header")

    def _apply(self, record: Any) -> None:
        match record:
            case {"round": int(), "query": list(ids)}:
                self._open_query(ids)
            case {"round": 0, "initial": list(pairs)}:
                self._open_query([id for id, _ in pairs])
                self.answers.update({id: _labels.decode(label) for id, label in pairs})
            case {"id": int(id), "label": label}:
                if id not in self._asked:
                    raise ValueError(f"sample {id} was never asked for")
                self.answers[id] = _labels.decode(label)
            case _:
                raise ValueError("it is neither a query nor a label")

    def _open_query(self, ids: list[Any]) -> None:
        for id in ids:
            if not isinstance(id, int) or not 0 <= id < self._pool_size:
                raise ValueError(f"{id!r} is not an id of the pool")
        self.queries.append(ids)
        self._asked.update(ids)

    def _append(self, records: list[Any]) -> None:
        lines = [json.dumps(record, ensure_ascii=False) + "\n" for record in records]
        self._write("".join(lines))
        for line in lines:  # From the text, so that this run sees what a resumed one will.
            self._apply(json.loads(line))

    def _write(self, text: str) -> None:
        if not self.close.alive:
            raise ValueError(f"{self.path} was closed")
        size = os.fstat(self._file).st_size
        rest = memoryview(text.encode(errors="backslashreplace"))
        try:
            while rest:
                rest = rest[os.write(self._file, rest) :]
            os.fdatasync(self._file)
        except OSError:  # A full disk must not leave half a line for the next one to follow.
            os.ftruncate(self._file, size)
            raise


def _parses(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
