"""Reads and writes one sheet for the page, beside other tabs, other servers and spreadsheets.

An answer is None, {"skip": True}, {"classes": names} or {"text": text}; a cell that cannot be read
is {"fault": text}. Each answer also goes to a log beside the sheet. Where the sheet differs from
the log, another program has saved over it, and the page can offer it back.
"""

import contextlib
import csv
import io
import time
from collections.abc import Iterator
from typing import Any

from instep._support import files, limits
from instep.active._labelling import sheet_folder
from instep.active._labelling.cells import CellError, as_text, readings, tidy
from instep.active._labelling.sheet import Header, Sheet, encoded, read_sheet
from instep.active._labelling.sheet_folder import Folder, Record
from instep.active._labelling.vocabulary import NO_CLASS, Vocabulary
from instep.active._people import first_problems

LOG_VERSION = 1

_LONGEST_ANSWER = 10_000
_SECONDS_OF_A_SAVE = 0.25
_SECONDS_FOR_THE_LOCK = 5.0

Answer = dict[str, Any] | None


class Conflict(Exception):
    """Nothing was written, since that could have overwritten what somebody else said."""


class Editor:
    def __init__(self, folder: Folder, number: int, record: Record) -> None:
        self.record = record
        self.edition = files.unique_name()
        """Of the record, which tabs fetch only once."""
        self._path = folder.sheet(number)
        self._log_path = folder.log_path(number)
        form = record.form
        parse = str if form.get("parses") else None
        task = form.get("task", "classification")
        self._vocabulary = Vocabulary(form.get("classes"), form.get("skip", "skip"), parse, task)
        self._known = set(record.ids)
        self._data: bytes | None = None
        self._log = b""
        self._logged: dict[int, Answer] = {}
        self._answers: dict[int, Answer] = {}
        self._sheet = Sheet()
        # The text in pieces, so that an answer costs no more than joining them.
        self._pieces: list[str] = []
        self._places: dict[int, list[tuple[int, list[str]]]] = {}
        self.stamp = ""
        """Changes with anything that `state` returns."""

    def summary(self) -> dict[str, Any]:
        self._refresh()
        done = sum(1 for each in self._answers.values() if each and "fault" not in each)
        counts = {"done": done, "total": len(self._known), "overwritten": len(self._overwritten())}
        return {"stamp": self.stamp, **counts}

    def state(self) -> dict[str, Any]:
        self._refresh()
        vocabulary = self._vocabulary
        return {
            "stamp": self.stamp,
            "form": {"kind": vocabulary.kind, "classes": vocabulary.names, "skip": vocabulary.skip},
            "answers": dict(self._answers),
            "overwritten": self._overwritten(),
            "problems": first_problems(self._sheet.problems),
        }

    def samples(self) -> dict[str, Any]:
        """What is to be seen. `describe`'s columns replace what `show` has not given."""
        record, header, details = self.record, self._sheet.header, {}
        for id, (row, *_) in self._sheet.rows.items() if header else ():
            if header and not record.samples.get(str(id), {}).get("shown"):
                own = header.id_column, header.label_column
                details[id] = "\n".join(tidy(c) for at, c in enumerate(row.cells) if at not in own)
        shown = {"samples": record.samples, "details": details}
        return {"edition": self.edition, "ids": record.ids, **shown}

    def write(self, changes: list[tuple[int, Answer, Answer]]) -> dict[str, Any]:
        """Each is an id, the answer that the tab showed, and the new one. All or none are made."""
        with self._locked_log() as log:
            limits.SHEET_ANSWERS.check(log.size, self._log_path)
            with files.naming(self._log_path), log.reader() as file:
                self._refresh(file.read())
            before, header = self.stamp, self._sheet.header
            if header is None:
                raise Conflict(f"{self._path.name} cannot be read: {self._sheet.problems[-1]}")
            for id, was, _ in changes:
                if id not in self._known:
                    raise CellError(f"{self._path.name} has no sample {id}")
                if was != self._answers.get(id):
                    raise Conflict(f"sample {id} was changed elsewhere meanwhile")
            cells = {id: self._cell(new, header) for id, was, new in changes if new != was}
            # Before the sheet changes. Escapes make a line at most six times its request's size.
            limits.SHEET_ANSWERS.check(log.size + 6 * limits.PAGE_REQUEST.size, self._log_path)
            if cells:
                self._store(cells, header)
            answers = {id: self._answers.get(id) for id, _, _ in changes}
            entry = {"version": LOG_VERSION, "answers": answers}
            line = limits.SHEET_ANSWERS.dumps(entry, self._log_path)
            log.append(b"\n%b\n" % line)  # The first line end closes what a crash has left.
            self._refresh()
        return {"before": before, "stamp": self.stamp, "answers": answers}

    def _overwritten(self) -> dict[int, Answer]:
        logged = self._logged.items() if self._sheet.header else ()
        return {id: answer for id, answer in logged if answer != self._answers.get(id)}

    @contextlib.contextmanager
    def _locked_log(self) -> Iterator[files.Log]:
        deadline = time.monotonic() + _SECONDS_FOR_THE_LOCK
        while True:
            try:
                log = files.Log(self._log_path)
                break
            except files.Busy:
                if time.monotonic() > deadline:
                    raise Conflict("another instep label does not let go of this sheet") from None
                time.sleep(0.01)
        with contextlib.closing(log):
            yield log

    def _refresh(self, log: bytes | None = None) -> None:
        if log is None:
            log = limits.SHEET_ANSWERS.read(self._log_path) if self._log_path.exists() else b""
        log = log[: log.rfind(b"\n") + 1]
        if not log.startswith(self._log):
            self._log, self._logged = b"", {}
        for line in filter(None, log[len(self._log) :].splitlines()):
            self._replay(line)
        self._log, data = log, sheet_folder.read_start(self._path)
        while data != self._data:
            is_fresh = abs(time.time() - self._path.stat().st_mtime) < _SECONDS_OF_A_SAVE
            time.sleep(_SECONDS_OF_A_SAVE * is_fresh)  # A spreadsheet may still be writing.
            self._load(data)
            data = sheet_folder.read_start(self._path)
        self.stamp = f"{self.edition}-{files.checksum(data):x}-{len(log):x}"

    def _replay(self, line: bytes) -> None:
        try:
            entry = limits.SHEET_ANSWERS.loads(line, self._log_path)
            version, answers = int(entry["version"]), dict(entry.get("answers", {}))
        except limits.Exceeded:
            raise
        except (ValueError, TypeError, KeyError, OverflowError):
            return  # Cut short, and so never confirmed.
        files.require_version(self._log_path, version, LOG_VERSION)
        self._logged.update({int(id): answer for id, answer in answers.items()})

    def _load(self, data: bytes) -> None:
        self._data, self._sheet = data, (sheet := read_sheet(data, self._known, self._vocabulary))
        self._answers = {id: {"fault": cell} for id, cell in sheet.cells.items()}
        self._answers.update({id: self._answer(label) for id, label in sheet.labels.items()})
        self._pieces, self._places, end = [], {}, 0
        for row, id in sorted((row, id) for id, rows in sheet.rows.items() for row in rows):
            self._pieces += [sheet.text[end : row.start], sheet.text[row.start : row.end]]
            self._places.setdefault(id, []).append((len(self._pieces) - 1, row.cells))
            end = row.end
        self._pieces.append(sheet.text[end:])

    def _answer(self, label: Any) -> Answer:
        if label is None:
            return {"skip": True}
        if names := self._vocabulary.names:
            return {
                "classes": [names[at] for at in (label if isinstance(label, list) else [label])]
            }
        return {"text": str(label)}

    def _cell(self, answer: Answer, header: Header) -> str:
        """Spelt so that it reads the same after a spreadsheet has loaded and saved it."""
        match answer:
            case None:
                return ""
            case {"skip": True} if self._vocabulary.skip:
                text = self._vocabulary.skip
            case {"classes": list(names)}:
                text = "; ".join(map(str, names)) or NO_CLASS
            case {"text": str(typed)} if 0 < len(tidy(typed)) <= _LONGEST_ANSWER:
                text = " ".join(typed.split())
            case _:
                raise CellError("that is no answer")
        if self._vocabulary.kind.startswith("number") and readings(text):
            cell = text + "0" * (len(readings(text)) > 1 and "," not in text)  # 1.234 is not 1234.
        else:
            cell = as_text(text)
        if not cell.isprintable() and not self._vocabulary.names:
            raise CellError("the answer holds a character that cannot be printed")
        self._vocabulary.read(cell, header.delimiter)
        return cell

    def _store(self, cells: dict[int, str], header: Header) -> None:
        pieces = self._pieces.copy()
        for id, cell in cells.items():
            for place, old in self._places.get(id, ()):
                pieces[place] = _row(old, id, cell, header)
            if id not in self._places:
                pieces.append(
                    "\n" * (not "".join(pieces).endswith("\n")) + _row([], id, cell, header)
                )
        data = encoded("".join(pieces).replace("\n", "\r\n"))
        if len(data) > limits.SHEET.size:
            raise CellError(f"the sheet would exceed {limits.SHEET}")
        if not sheet_folder.replace(
            self._path, data, lambda path: sheet_folder.read_start(path) != self._data
        ):
            raise Conflict(f"{self._path.name} was saved elsewhere at the same moment")
        if self._sheet.problems or not cells.keys() <= self._places.keys():
            self._load(data)
            return
        self._data, self._pieces = data, pieces
        for id, cell in cells.items():
            label = cell and self._vocabulary.read(cell, header.delimiter)
            self._answers[id] = self._answer(label) if cell else None


def _row(old: list[str], id: int, label: str, header: Header) -> str:
    cells: list[Any] = [*old, *[""] * (header.width - len(old))]
    cells[header.id_column], cells[header.label_column] = id, label
    file = io.StringIO()
    quoting: Any = csv.QUOTE_NONNUMERIC if len(cells) > 2 or ";" in label else csv.QUOTE_MINIMAL
    csv.writer(file, delimiter=header.delimiter, lineterminator="\n", quoting=quoting).writerow(
        cells
    )
    return file.getvalue()
