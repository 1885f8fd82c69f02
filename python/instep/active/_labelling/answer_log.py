"""The answers that were given on the page, as typed values, with who gave them and when.

An answer is None, {"skip": True}, {"classes": names} or {"text": text}. The page spells it into the
sheet, and for as long as that cell stays as it was spelt, it stands for the answer.
"""

from pathlib import Path
from typing import Any, NamedTuple

from instep._support import files, limits

VERSION = 2

PageAnswer = dict[str, Any] | None


class Given(NamedTuple):
    answer: PageAnswer
    by: str | None
    at: str | None


class AnswerLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.last: dict[int, Given] = {}
        self.by_cell: dict[tuple[int, str], Given] = {}
        """Earlier ones too, since a spreadsheet may save an older copy of the sheet."""
        self._data = b""

    @property
    def size(self) -> int:
        return len(self._data)

    def refresh(self, data: bytes | None = None) -> None:
        """`data` is the file's content, if the caller holds its lock."""
        if data is None:
            data = limits.SHEET_ANSWERS.read(self.path) if self.path.exists() else b""
        data = data[: data.rfind(b"\n") + 1]
        if not data.startswith(self._data):
            self._data, self.last, self.by_cell = b"", {}, {}
        for line in filter(None, data[self.size :].splitlines()):
            self._replay(line)
        self._data = data

    def line(self, given: dict[int, PageAnswer], cells: dict[int, str], by: Any, at: str) -> bytes:
        entry = {"version": VERSION, "by": by, "at": at, "answers": given, "cells": cells}
        # The first line end closes what a crash has left.
        return b"\n%b\n" % limits.SHEET_ANSWERS.dumps(entry, self.path)

    def _replay(self, line: bytes) -> None:
        try:
            entry = limits.SHEET_ANSWERS.loads(line, self.path)
            version, cells = int(entry["version"]), dict(entry.get("cells", {}))
            answers = {int(id): each for id, each in dict(entry.get("answers", {})).items()}
        except limits.Exceeded:
            raise
        except (ValueError, TypeError, KeyError, OverflowError):
            return  # Cut short, and so never confirmed.
        files.require_version(self.path, version, VERSION)
        for id, answer in answers.items():
            self.last[id] = Given(answer, entry.get("by"), entry.get("at"))
            if cell := cells.get(str(id)):
                self.by_cell[id, str(cell).strip()] = self.last[id]
