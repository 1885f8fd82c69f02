"""The append-only record of queries and labels. Only rank 0 opens it."""

import codecs
import json
import os
import warnings
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from instep._support import checks, files, limits
from instep._support.errors import Error
from instep.active._history import History

FORMAT = "instep active-learning journal"
VERSION = 3

_NAME = "journal.jsonl"
_HEADER_START = json.dumps({"format": FORMAT}).encode()[:-1]
_RECORD_STARTS = (b'{"round": ', b'{"id": ', b'{"classes": ', b'{"version": ')
_LINE_ENDS = (b"\n", b"\r")
_BYTES_SHOWN = 40


def read_labels(journal: str | os.PathLike[str], *, part: str = "all") -> dict[int, Any]:
    """Reads the labels of a run, also while its job goes on. Local.

    Args:
        journal: The folder that the run's `Loop` was given.
        part: "all", "training" or "validation".

    Returns:
        `{id: label}` in order of id, with None for a skipped sample. Ids and class indices are
        those of the pool and the classes that the run last had.

    Raises:
        ValueError: The journal is damaged, past a limit, or of a newer instep.
        OSError: There is no journal, or it cannot be read.
    """
    path = checks.folder("journal", journal) / _NAME
    checks.choice("part", part, ("all", "training", "validation"))
    with path.open("rb") as file:
        history = _replay(path, file).history or History(VERSION, 0)
    held, answers = set(history.held_ids()), sorted(history.answers().items())
    return {
        id: x for id, x in answers if part in ("all", "validation" if id in held else "training")
    }


class Journal:
    """Holds the file's lock until it is closed."""

    def __init__(self, folder: Path, pool_size: int) -> None:
        self.path = folder / _NAME
        header = self._line({"format": FORMAT, "version": VERSION, "pool_size": pool_size})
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
            with self._log.reader() as file:
                history, size, is_open, rest = _replay(self.path, file)
        except BaseException:
            self.close()
            raise
        self.history = history or History(VERSION, pool_size)
        # Mended only with the first append, so that a journal that is refused stays as it is.
        self._cut = (size, rest) if rest or not history else None
        self._missing = b"\n" * is_open if history else header

    def append(self, records: list[dict[str, Any]]) -> None:
        """With one sync. A record that is past a limit raises once the others are stored."""
        lines, refusals = [], []
        for record in records:
            try:
                lines.append(self._line(record))
            except limits.Exceeded as error:
                refusals.append(error)
        # From the text, so that this run sees what a resumed one will.
        parsed = [limits.JOURNAL_LINE.loads(line, self.path) for line in lines]
        self._write(b"".join(lines))
        for record in parsed:
            self.history.apply(record)
        if refusals:
            raise refusals[0]

    def _line(self, record: dict[str, Any]) -> bytes:
        what = f"the label of sample {record['id']}" if "id" in record else "a new line"
        name, limit = f"{what} for {self.path}", limits.JOURNAL_LINE
        with limit.guard(name):
            line = limit.dumps(files.with_checksum(record), name, ensure_ascii=False) + b"\n"
        limit.check(len(line), name)
        return line

    def _write(self, lines: bytes) -> None:
        """First it removes what a crash has left of a line."""
        data = self._missing + lines
        limits.JOURNAL.check(self._log.size + len(data), f"{self.path} with its new lines")
        if self._cut:
            size, rest = self._cut
            warnings.warn(
                f"{self.path} is cut short, in a line that begins {rest!r}; going on with the "
                f"{len(self.history.labels)} answers before that",
                stacklevel=1,
            )
            self._log.truncate(size)
            self._cut = None
        if data:
            self._log.append(data)
            self._missing = b""


class _Replayed(NamedTuple):
    history: History | None
    """What the whole lines say, if there are any."""
    size: int
    """Of those lines."""
    is_open: bool
    """Whether the last of them lacks its line end."""
    rest: bytes
    """The start of what a crash has left behind them."""


def _replay(path: Path, file: BinaryIO) -> _Replayed:
    history, size, is_open, rest = None, 0, False, b""
    with files.naming(path):
        limits.JOURNAL.check(os.fstat(file.fileno()).st_size, path)
        for number, found in enumerate(limits.JOURNAL_LINE.lines(file, path), 1):
            with limits.JOURNAL_LINE.guard(name := f"line {number} of {path}"):
                # A power cut can leave zeros in place of an append.
                kept = found.rstrip(b"\0") or (b"" if size else found)
                line = kept if size else kept.removeprefix(codecs.BOM_UTF8)
                if _is_cut_short(line, _RECORD_STARTS if history else (_HEADER_START,)):
                    kept, line = kept[: len(kept) - len(line)], b""
                size, rest = size + len(kept), found[len(kept) : len(kept) + _BYTES_SHOWN]
                is_open = not kept.endswith(_LINE_ENDS) if kept else is_open
                if not line or line.isspace():
                    continue
                if history:
                    _apply(history, line, name)
                else:
                    history = _begin(path, line, name)
            files.require_version(path, history.version, VERSION)
    return _Replayed(history, size, is_open, rest)


def _apply(history: History, line: bytes, name: str) -> None:
    try:
        with limits.JOURNAL_LINE.guard(name):
            history.apply(_verified(limits.JOURNAL_LINE.loads(line, name)))
    except limits.Exceeded as error:
        raise type(error)(str(error) if name in str(error) else f"{name}: {error}") from None
    except (ValueError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
        raise ValueError(f"{name} is damaged ({error}); repair or remove that line") from None


def _begin(path: Path, line: bytes, name: str) -> History:
    try:
        if json.detect_encoding(line) != "utf-8":  # json reads others, but appends are UTF-8.
            raise ValueError("it has another encoding")
        header = limits.JOURNAL_LINE.loads(line, name)
        if header["format"] != FORMAT:
            raise ValueError("it names another format")
        version = int(header["version"])
        size = int(_verified(header)["pool_size"]) if version <= VERSION else 0
    except (ValueError, TypeError, KeyError, RuntimeError, OverflowError) as error:
        raise ValueError(
            f"{path} is not an {FORMAT} in UTF-8, or its first line is damaged ({error})"
        ) from None
    return History(version, size)


def _verified(record: Any) -> Any:
    if isinstance(record, dict) and not files.fits_checksum(record):
        raise ValueError('it does not fit its "crc"; delete that key from a line that you edit')
    return record


def _is_cut_short(line: bytes, starts: tuple[bytes, ...]) -> bool:
    """Whether an interrupted append can have left `line`: it begins as ours do, and is open."""
    if line.endswith(_LINE_ENDS):
        return False
    if not any(line[: len(start)] == start[: len(line)] for start in starts):
        return False
    # Only braces count, so that a forgotten ] in a line that a person typed is no cut.
    return 0 not in limits.json_depths(line, b"{}")
