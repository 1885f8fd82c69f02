"""The append-only record of queries and labels. Only rank 0 opens it."""

import codecs
import json
import os
import re
import reprlib
import warnings
from pathlib import Path
from typing import Any

from instep._support import checks, files
from instep._support.errors import Error
from instep.active._history import History

FORMAT = "instep active-learning journal"
VERSION = 2

_NAME = "journal.jsonl"
_HEADER_START = json.dumps({"format": FORMAT}).encode()[:-1]
_RECORD_STARTS = (b'{"round": ', b'{"id": ', b'{"classes": ', b'{"version": ')
_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?$)')


def read_labels(journal: str | os.PathLike[str]) -> dict[int, Any]:
    """Reads the labels of a run, also while its job goes on. Local.

    Args:
        journal: The folder that the run's `Loop` was given.

    Returns:
        `{id: label}` in order of id, with None for a skipped sample. Ids and class indices are
        those of the pool and the classes that the run last had.

    Raises:
        ValueError: The journal is damaged, or of a newer instep.
        OSError: There is no journal, or it cannot be read.
    """
    path = checks.folder("journal", journal) / _NAME
    history, _ = _replay(path, path.read_bytes())
    return dict(sorted(history.answers().items())) if history else {}


class Journal:
    """Holds the file's lock until it is closed."""

    def __init__(self, folder: Path, pool_size: int) -> None:
        self.path = folder / _NAME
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
            data = self._log.read()
            history, kept = _replay(self.path, data)
        except BaseException:
            self.close()
            raise
        self.history = history or History(VERSION, pool_size)
        # Mended only with the first append, so that a journal that is refused stays as it is.
        self._cut: tuple[int, bytes] | None = None
        if kept != data or not history:
            self._cut = len(kept), data[len(kept) :]
        self._missing = header if not history else b"\n" * (not kept.endswith((b"\n", b"\r")))

    def append(self, records: list[dict[str, Any]]) -> None:
        """All or none, with one sync. First it removes what a crash has left of a line."""
        if self._cut:
            size, rest = self._cut
            warnings.warn(
                f"{self.path} is cut short, and ends in {reprlib.repr(rest)}; going on with the "
                f"{len(self.history.labels)} answers before that",
                stacklevel=1,
            )
            self._log.truncate(size)
            self._cut = None
        lines = [_line(record) for record in records]
        if data := self._missing + b"".join(lines):
            self._log.append(data)
            self._missing = b""
        for line in lines:  # From the text, so that this run sees what a resumed one will.
            self.history.apply(json.loads(line))


def _replay(path: Path, data: bytes) -> tuple[History | None, bytes]:
    """What the whole lines say, if there are any, and those lines."""
    kept = data.rstrip(b"\0") or data  # A power cut can leave zeros in place of an append.
    lines = kept.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
    records = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    starts = _RECORD_STARTS if records[1:] else (_HEADER_START,)
    if records and _is_cut_short(records[-1][1], starts):
        kept = kept.removesuffix(records.pop()[1])
    if not records:
        return None, kept
    history = _begin(path, records[0][1])
    for number, line in records[1:]:
        try:
            history.apply(_verified(json.loads(line.decode())))
        except (ValueError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
            raise ValueError(
                f"line {number} of {path} is damaged ({error}); repair or remove that line"
            ) from None
        files.require_version(path, history.version, VERSION)
    return history, kept


def _begin(path: Path, line: bytes) -> History:
    try:
        header = json.loads(line.decode())
        if header["format"] != FORMAT:
            raise ValueError("it names another format")
        version = int(header["version"])
        size = int(_verified(header)["pool_size"]) if version <= VERSION else 0
    except (ValueError, TypeError, KeyError, RuntimeError, OverflowError) as error:
        raise ValueError(
            f"{path} is not an {FORMAT} in UTF-8, or its first line is damaged ({error})"
        ) from None
    files.require_version(path, version, VERSION)
    return History(version, size)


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
