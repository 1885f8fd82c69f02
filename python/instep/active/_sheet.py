"""Reads the labels from a sheet's bytes, as Excel, LibreOffice or a text editor saved them."""

import codecs
import csv
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from instep.active import _labels
from instep.active._cells import CellError, Vocabulary, folded, read_id, tidy

SIZE_LIMIT = 16 << 20

_NUMBERS_THAT_RULE_OUT_A_TEXT = 3
_DELIMITERS = ",;\t|"
_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass
class Sheet:
    labels: dict[int, Any] = field(default_factory=dict)
    """Those of the rows without a problem."""
    listed: set[int] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)
    maybe_cut: int | None = None
    """The id whose label ends the file, if that label may be only half written."""


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


class _SheetError(ValueError):
    """Nothing from here on can be read."""


def read_sheet(data: bytes, known: Container[int], vocabulary: Vocabulary) -> Sheet:
    sheet = Sheet()
    first_rows: dict[int, tuple[int, str, Any]] = {}
    refused: set[int] = set()
    try:
        lines = re.split("\r*\n|\r", _decode(data))
        header = _find_header(lines)
        for row, cells, ends_file in _records(lines, header):
            id_cell, label_cell = _cell(cells, header, "id"), _cell(cells, header, "label")
            if _is_remark(id_cell, label_cell):
                continue
            id = None
            try:
                id = read_id(id_cell, known)
                sheet.listed.add(id)
                if not label_cell:
                    continue
                if vocabulary.guesses_types:
                    _refuse_split_number(cells, header)
                label = vocabulary.read(label_cell, header.delimiter)
                first_row, first_cell, first = first_rows.setdefault(id, (row, label_cell, label))
                if not _labels.same(id, first, label):
                    raise CellError(
                        f"id {id} has the label {label_cell!r}, but row {first_row} gives it "
                        f"{first_cell!r}"
                    )
                is_last_cell = len(cells) == header.names.index("label") + 1
                if ends_file and is_last_cell and vocabulary.could_go_on(label_cell):
                    sheet.maybe_cut = id
                sheet.labels[id] = label
            except CellError as error:
                sheet.problems.append(f"row {row}: {error}")
                refused.update(() if id is None else (id,))
    except _SheetError as error:
        sheet.problems.append(str(error))
    texts = [id for id, label in sheet.labels.items() if isinstance(label, str)]
    numbers = sum(isinstance(label, int | float) for label in sheet.labels.values())
    if vocabulary.guesses_types and numbers >= _NUMBERS_THAT_RULE_OUT_A_TEXT * len(texts):
        refused.update(texts)
        sheet.problems += [
            f"row {row}: {cell!r} is not a number, as the other labels are (for labels that are "
            "text, the script must pass parse=str)"
            for row, cell, _ in map(first_rows.__getitem__, texts)
        ]
    sheet.labels = {id: label for id, label in sheet.labels.items() if id not in refused}
    return sheet


def _decode(data: bytes) -> str:
    if len(data) > SIZE_LIMIT:
        raise _SheetError(f"the file is larger than the limit of {SIZE_LIMIT >> 20} MiB")
    if data.startswith(_WORKBOOKS):
        raise _SheetError("the file is a workbook; save it as CSV")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    if encoding is None and data[:2].count(0) == 1:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        is_cut_utf8 = error.end == len(data) and not data[: error.start].isascii()
        if encoding or is_cut_utf8:
            raise _SheetError("the file is not whole, or not text; save it as UTF-8 CSV") from None
        text = data.decode("cp1252", errors="replace")  # Excel's plain "CSV" in the West.
    if "\0" in text:
        raise _SheetError("the file is not whole, or not text; save it as UTF-8 CSV")
    return text.removesuffix("\x1a")  # DOS's end of file.


def _name(cell: str) -> str:
    return folded(tidy(cell)).strip("#*: ")


def _find_header(lines: list[str]) -> _Header:
    for number, line in enumerate(lines):
        if "label" not in folded(line) or len(line) > csv.field_size_limit():
            continue
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = [_name(cell) for cell in cells]
            if "id" in names and "label" in names:
                if twice := [name for name in ("id", "label") if names.count(name) > 1]:
                    raise _SheetError(f"row {number + 1}: two columns are called {twice[0]}")
                return _Header(number, delimiter, names)
    raise _SheetError("no row has the column names id and label")


def _records(lines: list[str], header: _Header) -> Iterator[tuple[int, list[str], bool]]:
    """From the header on: row number, cells, and whether the file ends without a line end there."""
    body = [f"{line}\n" for line in (*lines[header.line :], "")]
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True)
    row = header.line
    try:
        for row, cells in enumerate(reader, header.line + 1):
            if cells and reader.line_num == len(body):  # It ran into the blank line added above.
                raise _SheetError(f"row {row}: a quotation mark is opened and never closed")
            yield row, cells, reader.line_num == len(body) - 1
    except csv.Error as error:
        raise _SheetError(f"row {row + 1}: {error}") from None


def _cell(cells: list[str], header: _Header, name: str) -> str:
    column = header.names.index(name)
    return tidy(cells[column]) if column < len(cells) else ""


def _is_remark(id_cell: str, label_cell: str) -> bool:
    """A blank row, a note, or the header again: nothing that could be a sample's row."""
    if _name(id_cell) == "id":
        return _name(label_cell) in ("label", "")
    if id_cell.startswith("#"):
        return not label_cell or not any(map(str.isdigit, id_cell))
    return not label_cell and not id_cell[:1].isdigit()


def _refuse_split_number(cells: list[str], header: _Header) -> None:
    """Typed into a text editor, 2,5 becomes two cells."""
    if header.delimiter == "," and len(cells) > len(header.names):
        column = header.names.index("label")
        typed = ",".join(cells[column : column + 2]).strip()
        if re.fullmatch(r"[+-]?\d+,\d+", typed):
            raise CellError(f"the label {typed!r} is split at its comma; type it without one")
