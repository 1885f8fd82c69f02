"""Follows the saves of a folder's sheets, and tells the person how far they are."""

import contextlib
import re
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from instep._support import files
from instep.active._labelling import sheet_folder
from instep.active._labelling.answer_log import AnswerLog
from instep.active._labelling.sheet import Sheet, read_sheet
from instep.active._labelling.sheet_folder import Folder, Polled
from instep.active._labelling.vocabulary import Vocabulary
from instep.active._labels import Erased
from instep.active._people import Answer, Query, first_problems, pause, say, some

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_TO_TRUST_A_CUT_LINE = 5.0
_SECONDS_BETWEEN_COUNTS = 10.0


class Saves:
    """One sheet. A content counts once it has stopped changing."""

    def __init__(
        self, folder: Folder, number: int, ids: Collection[int], words: Vocabulary
    ) -> None:
        self.path, self.ids, self.vocabulary = folder.sheet(number), ids, words
        self.sheet: Sheet | None = None
        """A new object whenever there is something new."""
        self.is_old = False
        self.complaint = ""
        self._log, self._file = AnswerLog(folder.log_path(number)), Polled(self.path)
        self._content: tuple[bytes, int] | str | None = None
        self._since = 0.0
        self._is_read = False

    def look(self, *, closely: bool) -> bool:
        """Whether another look at the same content would find nothing new."""
        content = self._read() if self._file.may_have_changed() or closely else self._content
        if content is None or content != self._content:
            self._content, self._since, self._is_read = content, time.monotonic(), False
            return False
        is_old = time.monotonic() - self._since >= _SECONDS_TO_TRUST_A_CUT_LINE
        if isinstance(content, str):
            self.complaint = content * is_old
            return True
        if not self._is_read or (self.sheet and self.sheet.maybe_cut and is_old != self.is_old):
            self.sheet = read_sheet(content[0], self.ids, self.vocabulary, self._log.by_cell)
            self.is_old, self._is_read, self.complaint = is_old, True, ""
        return self.is_old or not (self.sheet and self.sheet.maybe_cut)

    def _read(self) -> tuple[bytes, int] | str:
        try:
            data = sheet_folder.read_start(self.path)
            self._log.refresh()  # The page writes it first, so it has all that the sheet shows.
        except OSError as error:  # Editors replace the file as they save, and shares drop out.
            self._file.forget()
            return f"cannot read {error.filename or self.path} ({error.strerror}); waiting for it"
        return data, self._log.size

    def strays(self) -> list[str]:
        """Copies under another name, such as sheet-001.xlsx, which may hold the labels."""
        found = self.path.parent.glob(f"*{self.path.stem}[!0-9]*")
        names = sorted(
            path.name for path in found if path != self.path and path.name[0] not in ".~"
        )
        return [f"{name} is not read; save the labels as CSV in {self.path.name}" for name in names]


class Followed:
    """One sheet, while it has wanted samples or ever after."""

    def __init__(self, saves: Saves, tickets: dict[int, str], wanted: Collection[str]) -> None:
        self.saves, self._tickets = saves, tickets
        self.wanted = {id for id, ticket in tickets.items() if ticket in wanted}
        self._given: set[int] = set()
        self.seen: Sheet | None = None
        """The last content whose answers were taken."""
        self._problems: list[str] = []
        self.is_finished = False

    def news(self) -> list[Answer]:
        sheet = self.saves.sheet
        if sheet is None or sheet is self.seen:
            return []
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
            words, (typed, by, at) = sheet.cells.get(id, ""), sheet.given.get(id, (None,) * 3)
            if typed and typed.get("text", words) != words:  # Two texts can have one spelling.
                words += f" #{files.json_checksum(typed):08x}"
            answers.append(Answer(self._tickets[id], self.saves.path.name, words, label, by, at))
        self.is_finished = self.wanted <= self._given and not sheet.problems and not held_back
        self._problems = first_problems(sheet.problems)
        if absent and (sheet.rows or not sheet.problems):
            self._problems.append(f"there is no row for the ids {some(absent)}")
        return answers

    def report(self) -> list[str]:
        """Of an earlier sheet, only its faults."""
        if not self.wanted and not self._problems:
            return []
        name, count = self.saves.path.name, len(self.wanted)
        if count and self.is_finished:
            return [f"{name}: all {count} labels are in"]
        progress = f"{len(self.wanted & self._given)} of {count} labels are in" if count else ""
        if self._problems:
            first = f"{name}: {progress}{progress and '; '}correct this and save again:"
            lines = ["\n  ".join([first, *self._problems])]
        else:
            lines = [f"{name}: {progress}"] if self.wanted & self._given else []
        return lines + ([*self.saves.strays(), self.saves.complaint] if count else [])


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
        are_calm = [each.saves.look(closely=bool(each.wanted)) for each in sheets]
        yield [answer for each in sheets for answer in each.news()]
        for each in sheets:  # Only now, since the journal may have failed.
            each.seen = each.saves.sheet
        lines = [line for each in sheets for line in each.report()]
        reporter.report([heading * (not last.is_finished), *lines], last.saves.vocabulary)
        may_leave = last.is_finished or not query.wait
        # A person who keeps saving does not keep the job.
        is_late = time.monotonic() - start > 2 * _SECONDS_TO_TRUST_A_CUT_LINE
        if may_leave and (all(are_calm) or is_late):
            return
        pause(_SECONDS_BETWEEN_LOOKS)
