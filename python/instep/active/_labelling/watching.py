"""Follows the saves of a folder's sheets, and tells the person how far they are."""

import contextlib
import os
import re
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from instep.active._labelling import sheet_folder
from instep.active._labelling.sheet import Sheet, read_sheet
from instep.active._labelling.vocabulary import Vocabulary
from instep.active._labels import Erased
from instep.active._people import Answer, Query, first_problems, say, some

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_TO_TRUST_A_CUT_LINE = 5.0
_SECONDS_BETWEEN_COUNTS = 10.0


class Saves:
    """One sheet. A content counts once it has stopped changing."""

    def __init__(self, path: Path, ids: Collection[int], vocabulary: Vocabulary) -> None:
        self.path, self.ids, self.vocabulary = path, ids, vocabulary
        self.sheet: Sheet | None = None
        """A new object whenever there is something new."""
        self.is_old = False
        self.complaint = ""
        self._content: bytes | str | None = None
        self._since = 0.0
        self._is_read = False
        self._workbooks = {path.with_suffix(each) for each in (".xlsx", ".xls", ".ods", ".txt")}

    def look(self) -> bool:
        """Whether another look at the same content would find nothing new."""
        content: bytes | str
        try:
            content = sheet_folder.read_start(self.path)
        except OSError as error:  # Editors replace the file as they save, and shares drop out.
            content = f"cannot read {self.path} ({error.strerror}); waiting for it"
        if content != self._content:
            self._content, self._since, self._is_read = content, time.monotonic(), False
            return False
        is_old = time.monotonic() - self._since >= _SECONDS_TO_TRUST_A_CUT_LINE
        if isinstance(content, str):
            self.complaint = content * is_old
            return True
        if not self._is_read or (self.sheet and self.sheet.maybe_cut and is_old != self.is_old):
            self.sheet = read_sheet(content, self.ids, self.vocabulary)
            self.is_old, self._is_read, self.complaint = is_old, True, ""
        return self.is_old or not (self.sheet and self.sheet.maybe_cut)

    def workbooks(self) -> list[str]:
        names = sorted(path.name for path in filter(os.path.exists, self._workbooks))
        return [f"{name} is not read; save the labels as CSV in {self.path.name}" for name in names]


class Followed:
    """One sheet during one query."""

    def __init__(self, saves: Saves, tickets: dict[int, str], wanted: Collection[str]) -> None:
        self.saves, self._tickets = saves, tickets
        self.wanted = {id for id, ticket in tickets.items() if ticket in wanted}
        self._given: set[int] = set()
        self._seen: Sheet | None = None
        self._problems: list[str] = []
        self.is_finished = False

    def news(self) -> list[Answer]:
        sheet = self.saves.sheet
        if sheet is None or sheet is self._seen:
            return []
        self._seen = sheet
        absent = sorted(self.wanted - sheet.rows.keys() - self._given)
        held_back = sheet.maybe_cut if absent or not self.saves.is_old else set()
        answers = []
        for id in (id for id in sheet.rows if id not in held_back):
            label: Any = Erased
            if id in sheet.labels:
                label = self.saves.vocabulary.for_loop(sheet.labels[id])
                self._given.add(id)
            elif id in sheet.cells and id not in self.wanted:
                continue  # What spoils the cell of an earlier query does not cost its label.
            else:
                self._given.discard(id)
            answers.append(
                Answer(self._tickets[id], self.saves.path.name, sheet.cells.get(id, ""), label)
            )
        self.is_finished = self.wanted <= self._given and not sheet.problems and not held_back
        self._problems = first_problems(sheet.problems)
        if absent and (sheet.rows or not sheet.problems):
            self._problems.append(f"there is no row for the ids {some(absent)}")
        return answers

    def report(self) -> list[str]:
        """Of an earlier sheet, only its faults."""
        name, count = self.saves.path.name, len(self.wanted)
        if count and self.is_finished:
            return [f"{name}: all {count} labels are in"]
        progress = f"{len(self.wanted & self._given)} of {count} labels are in" if count else ""
        if self._problems:
            first = f"{name}: {progress}{progress and '; '}correct this and save again:"
            lines = ["\n  ".join([first, *self._problems])]
        else:
            lines = [f"{name}: {progress}"] if self.wanted & self._given else []
        return lines + ([*self.saves.workbooks(), self.saves.complaint] if count else [])


class Reporter:
    """Says each thing once in the job's log, and keeps what holds now in the folder."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._said: list[str] = []
        self._written = ""
        self._next_count = 0.0

    def report(self, lines: list[str], vocabulary: Vocabulary) -> None:
        lines = list(filter(None, lines))
        for line in (line for line in lines if line not in self._said):
            if re.search(r"\d of \d+ labels are in$", line):  # A page saves with every key.
                if time.monotonic() < self._next_count:
                    continue
                self._next_count = time.monotonic() + _SECONDS_BETWEEN_COUNTS
            say(line)
        self._said = lines
        classes = "".join(f"  {name}\n" for name in vocabulary.names or ())
        text = "\n".join(lines or ["no labels are asked for now"])
        text += f"\n\nType in the column label: {vocabulary}\n"
        text += classes and f"\nAll classes:\n{classes}"
        if text != self._written:
            with contextlib.suppress(OSError):  # The log has it too.
                sheet_folder.replace(self._path, text.encode(errors="replace"))
                self._written = text


def watch(
    sheets: list[Followed], query: Query, reporter: Reporter, heading: str
) -> Iterator[list[Answer]]:
    """The last of `sheets` has the wanted samples, if there are any."""
    last, start = sheets[-1], time.monotonic()
    while True:
        is_calm = all([each.saves.look() for each in sheets])  # noqa: C419 (each must look)
        yield [answer for each in sheets for answer in each.news()]
        lines = [line for each in sheets for line in each.report()]
        reporter.report([heading * (not last.is_finished), *lines], last.saves.vocabulary)
        may_leave = last.is_finished or not query.wait
        # A person who keeps saving does not keep the job.
        if may_leave and (is_calm or time.monotonic() - start > 2 * _SECONDS_TO_TRUST_A_CUT_LINE):
            return
        time.sleep(_SECONDS_BETWEEN_LOOKS)
