"""The append-only record of queries and labels. Only rank 0 opens it."""

import codecs
import json
import re
import reprlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from instep._support import files
from instep._support.errors import Error
from instep.active import _labels

FORMAT = "instep active-learning journal"
VERSION = 1

_HEADER_START = json.dumps({"format": FORMAT}).encode()[:-1]
_RECORD_STARTS = (b'{"round": ', b'{"id": ')
_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?$)')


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
        header = _line({"format": FORMAT, "version": VERSION, "pool_size": pool_size})
        files.make_folder(folder)
        files.create(self.path, header)
        try:
            self._log = files.Log(self.path)
        except files.Busy:
            raise Error(
                f"{self.path} is held by a running job, or by another Loop of this one. End that "
                "job, or close() that Loop, or give this one another folder"
            ) from None
        self.close = self._log.close
        try:
            self._load(header)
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

    def _load(self, header: bytes) -> None:
        """Writes nothing until every whole line has been understood."""
        data = self._log.read()
        kept = data.rstrip(b"\0") or data  # A power cut can leave zeros in place of an append.
        lines = kept.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
        records = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
        starts = _RECORD_STARTS if records[1:] else (_HEADER_START,)
        if records and _is_cut_short(records[-1][1], starts):
            kept = kept.removesuffix(records.pop()[1])
        if records:
            self._check_header(records[0][1])
        for number, line in records[1:]:
            try:
                self._apply(_verified(json.loads(line.decode())))
            except (ValueError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
                raise ValueError(
                    f"line {number} of {self.path} is damaged ({error}); repair or remove that line"
                ) from None
        if kept != data or not records:
            warnings.warn(
                f"{self.path} is cut short, and ends in {reprlib.repr(data[len(kept) :])}; "
                f"going on with the {len(self.answers)} answers before that",
                stacklevel=1,
            )
            self._log.truncate(len(kept))
        if not records:
            self._log.append(header)
        elif not kept.endswith((b"\n", b"\r")):
            self._log.append(b"\n")

    def _check_header(self, line: bytes) -> None:
        try:
            header = json.loads(line.decode())
            if header["format"] != FORMAT:
                raise ValueError("it names another format")
            version = int(header["version"])
            size = _verified(header)["pool_size"] if version <= VERSION else None
        except (ValueError, TypeError, KeyError, RuntimeError, OverflowError) as error:
            raise ValueError(
                f"{self.path} is not an {FORMAT} in UTF-8, or its first line is damaged ({error})"
            ) from None
        files.require_version(self.path, version, VERSION)
        if size != self._pool_size:
            raise ValueError(
                f"{self.path} is the journal of a pool of {size} samples, but this pool has "
                f"{self._pool_size}; pass that pool, or another folder"
            )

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
        lines = [_line(record) for record in records]
        self._log.append(b"".join(lines))
        for line in lines:  # From the text, so that this run sees what a resumed one will.
            self._apply(json.loads(line))


def _line(record: dict[str, Any]) -> bytes:
    text = json.dumps(files.with_checksum(record), ensure_ascii=False)
    return f"{text}\n".encode(errors="backslashreplace")


def _verified(record: Any) -> Any:
    if isinstance(record, dict) and not files.fits_checksum(record):
        raise ValueError('it does not fit its "crc"; delete that key from a line that you edit')
    return record


def _is_cut_short(line: bytes, starts: tuple[bytes, ...]) -> bool:
    """Whether an interrupted append can have left `line`: it begins as ours do, and is open."""
    if line.endswith((b"\n", b"\r")):
        return False
    if not any(line[: len(start)] == start[: len(line)] for start in starts):
        return False
    depth = 0
    for brace in re.findall(rb"[{}]", _STRING.sub(b"", line)):
        depth += 1 if brace == b"{" else -1
        if depth == 0:
            return False
    return True
