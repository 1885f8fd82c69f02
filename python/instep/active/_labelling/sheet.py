"""Reads the labels from a sheet's bytes, as Excel, LibreOffice or a text editor saved them."""

import codecs
import csv
import functools
import io
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from instep._support import limits
from instep.active import _labels
from instep.active._labelling.answer_log import Given
from instep.active._labelling.cells import CellError, folded, is_garbled, quoted, read_id, tidy
from instep.active._labelling.vocabulary import Vocabulary

SPARE_ROWS = 10_000
"""A sheet may have this many rows that are not blank, and two more for each of its samples."""

_MOST_PROBLEMS = 10_000
_LONGEST_HEAD = 1 << 16
_NUMBERS_THAT_RULE_OUT_A_TEXT = 3
_DELIMITERS = ",;\t|"
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SAVE_AS = "save it as CSV in UTF-8"
_BLANK = re.compile(r"[\s,;|]*")


class Header(NamedTuple):
    delimiter: str
    width: int
    id_column: int
    label_column: int


class Row(NamedTuple):
    number: int
    start: int
    end: int
    """Its place in the sheet's text."""
    cells: list[str]


@dataclass
class Sheet:
    text: str = ""
    """With LF as its line end."""
    header: Header | None = None
    """None unless the sheet could be read to its end."""
    rows: dict[int, list[Row]] = field(default_factory=dict)
    cells: dict[int, str] = field(default_factory=dict)
    """What is typed for each id that has anything."""
    labels: dict[int, Any] = field(default_factory=dict)
    """Those of the ids without a problem."""
    given: dict[int, Given] = field(default_factory=dict)
    """The page's answers, where the cell still shows one."""
    garbled: set[int] = field(default_factory=set)
    """The ids whose text is in doubt until the sheet is saved in UTF-8."""
    problems: list[str] = field(default_factory=list)
    maybe_cut: set[int] = field(default_factory=set)
    """The ids whose labels would be misread if the file were only half written."""


class _SheetError(ValueError):
    """Nothing from here on can be read."""


def read_sheet(
    data: bytes,
    known: Collection[int],
    vocabulary: Vocabulary,
    given: Mapping[tuple[int, str], Given] | None = None,
) -> Sheet:
    """`given` has the page's answers by id and cell."""
    return _Reader(known, vocabulary, given or {}).read(data)


def encoded(text: str) -> bytes:
    """Excel takes a file for UTF-8 only if it has the mark."""
    return text.encode("ascii" if text.isascii() else "utf-8-sig", errors="replace")


class _Reader:
    def __init__(
        self, known: Collection[int], vocabulary: Vocabulary, given: Mapping[tuple[int, str], Given]
    ) -> None:
        self._given, self._encoding = given, ""
        self._sheet, self._vocabulary = Sheet(), vocabulary
        self._known, self._plain_ids = known, {str(id): id for id in known}
        self._meaning = functools.cache(vocabulary.read)
        self._first_rows: dict[int, int] = {}
        self._refused: set[int | None] = set()

    def read(self, data: bytes) -> Sheet:
        sheet = self._sheet
        try:
            _require_no_other_file(data)
            text, self._encoding = _decode(data)
            sheet.text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
            header, start = _find_header(sheet.text)
            for row in _rows(sheet.text, start, header, SPARE_ROWS + 2 * len(self._known)):
                self._add(row, header)
                if len(sheet.problems) >= _MOST_PROBLEMS:
                    raise _SheetError(f"row {row.number}: too many faults to read on")
            sheet.header = header
        except _SheetError as error:
            sheet.problems.append(str(error))
        if not sheet.text[-1:].isascii():  # Cut within a character, UTF-8 looks like another code.
            sheet.maybe_cut.update(sheet.rows)
        if self._vocabulary.kind == "number or text":
            self._refuse_stray_texts()
        sheet.labels = {id: label for id, label in sheet.labels.items() if id not in self._refused}
        return sheet

    def _add(self, row: Row, header: Header) -> None:
        id_cell, cell = _cell(row, header.id_column), _cell(row, header.label_column)
        id = self._plain_ids.get(id_cell)
        is_empty = not cell or (not cell[0].isalnum() and not tidy(cell))
        try:
            if id is None:
                if _is_remark(tidy(id_cell), tidy(cell)):
                    return
                id = read_id(tidy(id_cell), self._known)
            self._sheet.rows.setdefault(id, []).append(row)
            is_open = row.end > len(self._sheet.text) and len(row.cells) <= header.label_column + 1
            if is_open and self._vocabulary.could_go_on(cell):
                self._sheet.maybe_cut.add(id)
            if not is_empty or (id, cell) in self._given:
                self._add_label(id, cell, row, header)
        except CellError as error:
            self._sheet.problems.append(f"row {row.number}: {error}")
            self._refused.add(id)

    def _add_label(self, id: int, cell: str, row: Row, header: Header) -> None:
        sheet = self._sheet
        first_cell = sheet.cells.setdefault(id, cell)
        first_row = self._first_rows.setdefault(id, row.number)
        if len(row.cells) > header.width:
            _refuse_split_label(row, header, self._vocabulary.kind)
        if given := self._given.get((id, cell)):
            sheet.given[id], label = given, self._vocabulary.of_answer(given.answer)
        else:
            label = self._read_cell(id, cell, header)
        if not _labels.same(id, sheet.labels.setdefault(id, label), label):
            raise CellError(
                f"id {id} has the label {quoted(cell)}, but row {first_row} gives it "
                f"{quoted(first_cell)}"
            )

    def _read_cell(self, id: int, cell: str, header: Header) -> Any:
        is_free = self._vocabulary.kind in ("text", "number or text")
        try:
            if not is_garbled(cell, self._encoding, is_free=is_free):
                return self._meaning(cell, header.delimiter)
        except CellError:
            if not is_garbled(cell, self._encoding, is_free=True):
                raise
        self._sheet.garbled.add(id)
        raise CellError(
            f"{quoted(cell)} is no label, or the file's encoding has garbled it; check it, and "
            f"{_SAVE_AS}"
        )

    def _refuse_stray_texts(self) -> None:
        labels = self._sheet.labels
        texts = [id for id, label in labels.items() if isinstance(label, str)]
        numbers = sum(isinstance(label, int | float) for label in labels.values())
        for id in texts if numbers >= _NUMBERS_THAT_RULE_OUT_A_TEXT * len(texts) else ():
            self._refused.add(id)
            self._sheet.problems.append(
                f"row {self._first_rows[id]}: {quoted(labels[id])} is not a number, as the other "
                "labels are (for labels that are text, the script must pass parse=str)"
            )


def _decode(data: bytes) -> tuple[str, str]:
    """The text, and the encoding that it was taken to have."""
    import chardet  # Here, since it takes longer to load than the rest of instep.

    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)["encoding"]
    if found is None:
        raise _SheetError(f"the file is not whole, or not text; {_SAVE_AS}")
    return data.decode(found, errors="replace"), codecs.lookup(found).name


def _require_no_other_file(data: bytes) -> None:
    if len(data) > limits.SHEET.size:
        raise _SheetError(f"the file is larger than {limits.SHEET}")
    if data.startswith(_WORKBOOKS):
        raise _SheetError(f"the file is a workbook; {_SAVE_AS}")


def _name(cell: str) -> str:
    return cell and folded(tidy(cell)).strip("#*: ")


def _after_blank_rows(text: str, start: int) -> int:
    blank = _BLANK.match(text, start)
    return max(start, text.rfind("\n", start, blank.end() if blank else start) + 1)


def _find_header(text: str) -> tuple[Header, int]:
    """And where its line starts."""
    first = _after_blank_rows(text, 0)
    for line in re.compile(".+").finditer(text, first, first + _LONGEST_HEAD):
        if "label" not in line[0].lower():
            continue
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[0]], delimiter=delimiter, skipinitialspace=True))
            names = [_name(cell) for cell in cells]
            if "id" in names and "label" in names:
                if twice := [name for name in ("id", "label") if names.count(name) > 1]:
                    number = text.count("\n", 0, line.start()) + 1
                    raise _SheetError(f"row {number}: two columns are called {twice[0]}")
                columns = names.index("id"), names.index("label")
                return Header(delimiter, len(names), *columns), line.start()
    raise _SheetError(f"no row has the column names id and label; restore them, and {_SAVE_AS}")


def _rows(text: str, start: int, header: Header, most: int) -> Iterator[Row]:
    """From the header on. A last row without a line end reaches past the end of `text`."""
    file = io.StringIO(f"{text}\n\n")
    reader = csv.reader(file, delimiter=header.delimiter, skipinitialspace=True)
    number, end = text.count("\n", 0, start), start
    for _ in range(most + 1):
        start = end
        if not text[start : start + 1].isalnum():  # Runs of blank rows are skipped in one step.
            start = _after_blank_rows(text, start)
            number += text.count("\n", end, start)
        if start >= len(text):
            return
        number += 1
        file.seek(start)
        try:
            cells = next(reader)
        except csv.Error as error:
            raise _SheetError(f"row {number}: {error}") from None
        if (end := file.tell()) > len(text) + 1:  # It ran into the blank line added above.
            raise _SheetError(f"row {number}: a quotation mark is opened and never closed")
        yield Row(number, start, end, cells)
    raise _SheetError(f"the file has more than {most} rows that are not blank")


def _cell(row: Row, column: int) -> str:
    return row.cells[column].strip() if column < len(row.cells) else ""


def _is_remark(id_cell: str, label_cell: str) -> bool:
    """A blank row, a note, or the header again: nothing that could be a sample's row."""
    if _name(id_cell) == "id":
        return _name(label_cell) in ("label", "")
    if id_cell.startswith("#"):
        return not label_cell or not re.search(r"\d", id_cell)
    return not label_cell and not id_cell[:1].isdigit()


def _refuse_split_label(row: Row, header: Header, kind: str) -> None:
    """Typed into a text editor, 2,5 becomes two cells, and so may cat;dog."""
    first, second = (_cell(row, header.label_column + step) for step in (0, 1))
    typed = first + header.delimiter + second
    if kind.startswith("number") and re.fullmatch(r"[+-]?\d+,\d+", typed):
        raise CellError(f"the label {quoted(typed)} is split at its comma; type it without one")
    if kind == "classes" and second:
        raise CellError(f'the label {quoted(typed)} is split in two; type "{first}; {second}"')
