"""Reads and writes one sheet for the page, beside other tabs, other servers and spreadsheets.

An answer goes to the log, and then to the sheet. Where the sheet differs from the log, another
program has saved over it, and the page can offer it back. A cell that cannot be read is the answer
{"fault": text}.
"""

import contextlib
import csv
import io
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from instep._support import files, limits
from instep.active._labelling import sheet_folder
from instep.active._labelling.answer_log import AnswerLog, PageAnswer
from instep.active._labelling.cells import CellError, tidy
from instep.active._labelling.page.claims import Claims
from instep.active._labelling.sheet import Header, Sheet, encoded, read_sheet
from instep.active._labelling.sheet_folder import Folder, Polled, Record
from instep.active._labelling.vocabulary import Vocabulary
from instep.active._people import first_problems, now

_LONGEST_ANSWER = 10_000
_SECONDS_OF_A_SAVE = 0.25
_SECONDS_FOR_THE_LOCK = 5.0


class Change(NamedTuple):
    id: int
    was: PageAnswer
    """What the tab showed."""
    answer: PageAnswer
    replaces: bool
    """Whether the person means to replace somebody else's answer."""


class Conflict(Exception):
    """Nothing was written, since that could have overwritten what somebody else said."""


class Editor:
    def __init__(self, folder: Folder, number: int, record: Record) -> None:
        self.record = record
        self.edition = files.unique_name()
        """Of the record, which tabs fetch only once."""
        self._path = folder.sheet(number)
        self._log, self._claims_path = (
            AnswerLog(folder.log_path(number)),
            folder.claims_path(number),
        )
        self._file = Polled(self._path)
        form = record.form
        parse = str if form.get("parses") else None
        task = form.get("task", "classification")
        self._vocabulary = Vocabulary(form.get("classes"), form.get("skip", "skip"), parse, task)
        self._known = set(record.ids)
        self._data: bytes | None = None
        self._answers: dict[int, PageAnswer] = {}
        self._summary: dict[str, Any] = {}
        self._sheet = Sheet()
        # The text in pieces, so that an answer costs no more than joining them.
        self._pieces: list[str] = []
        self._places: dict[int, list[tuple[int, list[str]]]] = {}
        self.stamp = ""
        """Changes with anything that `state` returns."""

    def summary(self) -> dict[str, Any]:
        if self._file.may_have_changed() or self._summary.get("stamp") != self.stamp:
            self._summary = {}
            self._refresh()
            done, overwritten = sum(map(_is_done, self._answers.values())), len(self._overwritten())
            counts = {"done": done, "total": len(self._known), "overwritten": overwritten}
            self._summary = {"stamp": self.stamp, **counts}
        return self._summary

    def state(self) -> dict[str, Any]:
        self._refresh()
        vocabulary = self._vocabulary
        return {
            "stamp": self.stamp,
            "form": {"kind": vocabulary.kind, "classes": vocabulary.names, "skip": vocabulary.skip},
            "answers": dict(self._answers),
            "authors": {id: by for id in self._answers if (by := self._author(id))},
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
        samples = record.samples
        if not record.form.get("guesses", True):
            samples = {id: {**each, "guess": None} for id, each in samples.items()}
        shown = {"samples": samples, "details": details}
        return {"edition": self.edition, "ids": record.ids, **shown}

    def claim(self, tab: str, by: str, id: int | None, start: int | None) -> dict[str, Any]:
        """Holds `id` for the tab or, with `start`, an open sample from that place on."""
        with self._locked_log() as log:
            claims = Claims(self._claims_path, tab)
            if start is not None:
                self._refresh(log)
                ids = self.record.ids[start:] + self.record.ids[:start]
                id = claims.choose([id for id in ids if not _is_done(self._answers.get(id))])
            claims.hold(id, by)
        return {"id": id, "others": claims.others, "stamp": self.stamp}

    def write(self, changes: list[Change], by: str | None) -> dict[str, Any]:
        """All or none are made."""
        with self._locked_log() as log:
            self._refresh(log)
            before, header = self.stamp, self._sheet.header
            if header is None:
                raise Conflict(f"{self._path.name} cannot be read: {self._sheet.problems[-1]}")
            for change in changes:
                self._require_free(change, by)
            spelt = {each.id: self._spelt(each.answer, header) for each in changes}
            answers = {id: answer for id, (answer, _) in spelt.items()}
            cells = {id: x for id, (new, x) in spelt.items() if new != self._answers.get(id)}
            if cells and self._sheet.garbled - cells.keys():  # Writing would make that for good.
                raise Conflict(f"{self._path.name} has garbled labels; first save it in UTF-8")
            # An answer that is only confirmed or restored stays its author's.
            new = {id: answer for id, answer in answers.items() if answer != self._logged(id)}
            self._append(log, self._log.line(new, cells, by, now()), cells, answers, header)
            self._refresh(log)
        return {"before": before, "stamp": self.stamp, "answers": answers}

    def _require_free(self, change: Change, by: str | None) -> None:
        id, author = change.id, self._author(change.id)
        if id not in self._known:
            raise CellError(f"{self._path.name} has no sample {id}")
        if change.was != self._answers.get(id):
            who = f"by {author}" if author else "elsewhere"
            raise Conflict(f"sample {id} was changed {who} meanwhile")
        if _is_done(change.was) and author != by and not change.replaces:
            raise Conflict(f"sample {id} has an answer of {author or 'somebody else'}")

    def _append(
        self,
        log: files.Log,
        line: bytes,
        cells: dict[int, str],
        answers: dict[int, PageAnswer],
        header: Header,
    ) -> None:
        size = log.size
        limits.SHEET_ANSWERS.check(size + len(line), self._log.path)
        log.append(line)
        try:
            self._refresh_log(log)
            if cells:
                self._store(cells, answers, header)
        except BaseException:
            log.truncate(size)
            raise

    def _logged(self, id: int) -> PageAnswer:
        return self._log.last[id].answer if id in self._log.last else None

    def _author(self, id: int) -> str | None:
        """None for an answer from a spreadsheet."""
        answer = self._answers.get(id)
        return self._log.last[id].by if answer and answer == self._logged(id) else None

    def _overwritten(self) -> dict[int, PageAnswer]:
        logged = self._log.last.items() if self._sheet.header else ()
        return {id: each.answer for id, each in logged if each.answer != self._answers.get(id)}

    @contextlib.contextmanager
    def _locked_log(self) -> Iterator[files.Log]:
        deadline = time.monotonic() + _SECONDS_FOR_THE_LOCK
        while True:
            try:
                log = files.Log(self._log.path)
                break
            except files.Busy:
                if time.monotonic() > deadline:
                    raise Conflict("another instep label does not let go of this sheet") from None
                time.sleep(0.01)
        with contextlib.closing(log):
            yield log

    def _refresh_log(self, log: files.Log | None) -> None:
        if log is None:
            return self._log.refresh()
        limits.SHEET_ANSWERS.check(log.size, self._log.path)
        with files.naming(self._log.path), log.reader() as file:
            self._log.refresh(file.read())

    def _refresh(self, log: files.Log | None = None) -> None:
        data, size = sheet_folder.read_start(self._path), self._log.size
        self._refresh_log(log)  # After the sheet, so that it has all that the sheet shows.
        if size != self._log.size and data == self._data:  # Two texts can have one spelling.
            self._load(data)
        while data != self._data:
            # Unless it is another page's, the save may still be going on.
            is_fresh = abs(time.time() - self._path.stat().st_mtime) < _SECONDS_OF_A_SAVE
            time.sleep(_SECONDS_OF_A_SAVE * (is_fresh and size == self._log.size))
            self._load(data)
            data = sheet_folder.read_start(self._path)
            self._refresh_log(log)
        self.stamp = f"{self.edition}-{files.checksum(data):x}-{self._log.size:x}"

    def _load(self, data: bytes) -> None:
        vocabulary = self._vocabulary
        sheet = read_sheet(data, self._known, vocabulary, self._log.by_cell)
        self._data, self._sheet = data, sheet
        self._answers = {id: {"fault": cell} for id, cell in sheet.cells.items()}
        self._answers.update({id: vocabulary.answer_for(x) for id, x in sheet.labels.items()})
        self._pieces, self._places, end = [], {}, 0
        for row, id in sorted((row, id) for id, rows in sheet.rows.items() for row in rows):
            self._pieces += [sheet.text[end : row.start], sheet.text[row.start : row.end]]
            self._places.setdefault(id, []).append((len(self._pieces) - 1, row.cells))
            end = row.end
        self._pieces.append(sheet.text[end:])

    def _spelt(self, answer: PageAnswer, header: Header) -> tuple[PageAnswer, str]:
        """The answer in its usual form, and its cell."""
        if answer is None:
            return None, ""
        label = self._vocabulary.of_answer(answer)
        if isinstance(label, str) and len(label) > _LONGEST_ANSWER:
            raise CellError(f"an answer may have at most {_LONGEST_ANSWER} characters")
        cell = self._vocabulary.cell_for(label, header.delimiter)
        return self._vocabulary.answer_for(label), cell

    def _store(self, cells: dict[int, str], answers: dict[int, PageAnswer], header: Header) -> None:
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
        self._answers.update(answers)


def _is_done(answer: PageAnswer) -> bool:
    return answer is not None and "fault" not in answer


def _row(old: list[str], id: int, label: str, header: Header) -> str:
    cells: list[Any] = [*old, *[""] * (header.width - len(old))]
    cells[header.id_column], cells[header.label_column] = id, label
    file = io.StringIO()
    quoting: Any = csv.QUOTE_NONNUMERIC if len(cells) > 2 or ";" in label else csv.QUOTE_MINIMAL
    csv.writer(file, delimiter=header.delimiter, lineterminator="\n", quoting=quoting).writerow(
        cells
    )
    return file.getvalue()
