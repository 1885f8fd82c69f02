"""What one cell of a sheet spells, however a spreadsheet or a person formatted it."""

import re
import unicodedata
from collections.abc import Container, Hashable
from decimal import Decimal
from typing import Any

# A longer text is no number or date, and normalising one can take quadratic time.
_LONGEST_WORD = 100
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u2060\u202a\u202c]+")
_MARKED_AS_TEXT = re.compile(r"""="(.*)"|'(.*)'""")
_LONGEST_CELL = 32_000  # Excel's limit, less a little.
_NOT_FOR_A_FILE = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffd]")
_LOST_LETTERS = re.compile(r"(?<![\w?])\?\?|^\?|\?[A-Za-z]+\b(?!=)")  # But no URL's query.
_DASH = re.compile("[\u2010-\u2014\u2212]")
_PLAIN_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d{0,30})?|[.,]\d{1,30})(e[+-]?\d{1,2})?")
_SIMPLE_NUMBER = re.compile(r"-?\d{1,15}(\.(?:\d?|\d{3,20})[1-9])?")  # The same in any country.
_GROUPED_NUMBER = re.compile(
    r"(?P<whole>[+-]?[1-9]\d{0,2}(?P<mark>[., '\u2019])\d{3}((?P=mark)\d{3}){0,9})"
    r"((?!(?P=mark))[.,](?P<fraction>\d{1,30}))?"
)
_ACCOUNTANTS_NEGATIVE = re.compile(r"\(\d[\d.,' ]*\)|\d[\d.,' ]*-")
_NO_VALUE = re.compile(r"#?n/a|#[a-z/0]+[!?]|##+|err:\d+|nan|[+-]?inf(inity)?|\?+")
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]*"
_CONVERTED_BY_SPREADSHEETS = re.compile(
    rf"[=+\-@].*|(?=.*\d)[\d\s.,:/%$€£()e+-]*[\d.,:/%$€£()+-]|true|false|(\d+\W?)?{_MONTH}\W?\d*",
    re.IGNORECASE | re.DOTALL,
)
_UNIT = re.compile(" ?([%$€£]) ?")
_TIME = re.compile(r"(\d\d?):(\d\d?)(?::00)?( [ap]m)?")
_YEAR = r"(?:\W{1,2}(?:\d\d){1,2})"
_TYPED_DATE = re.compile(r"(\d\d?)[-/.](\d\d?)")
_SAVED_DATES = [re.compile(_TYPED_DATE.pattern + _YEAR), re.compile(r"\d{4}[-/](\d\d?)[-/](\d\d?)")]
_NAMED_DATES = [
    re.compile(rf"(?P<day>\d\d?)\W{{0,2}}{_MONTH}{_YEAR}?"),
    re.compile(rf"{_MONTH}\W?(?P<day>\d\d?){_YEAR}?"),
]


class CellError(ValueError):
    """Says, for the person who fills in the sheet, what is wrong with a cell."""


def as_text(value: Any) -> Any:
    """Marks a string that a spreadsheet would run as a formula, or turn into a number or date."""
    if isinstance(value, int | float):
        return value
    text = "" if value is None else str(value)
    is_converted = _CONVERTED_BY_SPREADSHEETS.fullmatch(text.strip()[:_LONGEST_WORD])
    return f"'{text}" if is_converted else text


def fitted(text: str) -> str:
    """As much of a text as a cell can hold."""
    return _NOT_FOR_A_FILE.sub("\N{OPEN BOX}", text[:_LONGEST_CELL])


def is_garbled(cell: str, encoding: str, *, is_free: bool) -> bool:
    """Whether saving in `encoding` may have changed the cell.

    One code page reads as another, and turns what it lacks into question marks. A class's name
    proves itself, but nothing proves `is_free` text.
    """
    if "\N{REPLACEMENT CHARACTER}" in cell or "\0" in cell:
        return True
    if not is_free or encoding.startswith(("utf-8-sig", "utf-16", "utf-32")):
        return False
    if cell.isascii():
        return bool(_LOST_LETTERS.search(cell)) and not _MARKED_AS_TEXT.fullmatch(cell)
    return encoding != "utf-8"


def visible(cell: str) -> str:
    cell = cell if cell.isascii() else _INVISIBLE.sub("", cell)
    cell = cell.strip()
    return cell if len(cell) > _LONGEST_WORD else unicodedata.normalize("NFC", cell)


def tidy(cell: str) -> str:
    """Without the spaces around it, and without the marks that keep it text in a spreadsheet."""
    cell = visible(cell)
    if marked := _MARKED_AS_TEXT.fullmatch(cell):
        return (marked[1] or marked[2] or "").strip()
    return cell[1:] if cell[:1] == "'" and as_text(cell[1:]) == cell else cell


def folded(text: str) -> str:
    """The same for all letter cases, kinds of space, and what autocorrect makes of ' and -."""
    if len(text) > _LONGEST_WORD:
        return text.lower()
    if text.isascii():
        return " ".join(text.lower().split())
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return _DASH.sub("-", text).replace("\u2019", "'")


def readings(cell: str) -> list[Decimal]:
    """The numbers that a cell can mean. 1,234 has two: with a fraction, and with thousands."""
    text, found = folded(cell), []
    if _PLAIN_NUMBER.fullmatch(text):
        found.append(Decimal(text.replace(",", ".")))
    if grouped := _GROUPED_NUMBER.fullmatch(text):
        whole = grouped["whole"].replace(grouped["mark"], "")
        found.append(Decimal(f"{whole}.{grouped['fraction'] or 0}"))
    return found


def values_of(text: str, *, is_typed: bool) -> set[Hashable]:
    """What a spreadsheet may hold for a text that was typed into it, or else saved by it."""
    text = folded(text)
    if len(text) > _LONGEST_WORD:
        return {text}
    unit = "".join(_UNIT.findall(text))
    values: set[Hashable] = {text, *((unit, number) for number in readings(_UNIT.sub("", text)))}
    if time := _TIME.fullmatch(text):
        hour = int(time[1]) % 12 + 12 * (time[3] == " pm") if time[3] else int(time[1])
        values.add(("time", hour, int(time[2])))
    for pattern in [_TYPED_DATE] if is_typed else _SAVED_DATES:
        if date := pattern.fullmatch(text):  # Which is the month depends on the country.
            values |= {("date", int(date[1]), int(date[2])), ("date", int(date[2]), int(date[1]))}
    for pattern in _NAMED_DATES:
        if date := pattern.fullmatch(text):
            values.add(("date", _MONTHS.index(date["month"]) + 1, int(date["day"])))
    return values


def may_be_reformatted(text: str) -> bool:
    """Whether it is spelt as a spreadsheet spells a number, a truth value or a date."""
    return bool(re.fullmatch(r"-?(0|[1-9]\d*)([.,]\d*[1-9])?|TRUE|FALSE|\d\d?-[A-Z][a-z]{2}", text))


def read_id(cell: str, known: Container[int]) -> int:
    ids = [int(number) for number in readings(cell) if number == int(number)]
    ids = [id for id in ids if id in known]
    if not ids:
        raise CellError(
            f"the id {quoted(cell)} is not one of this sheet's" if cell else "there is no id"
        )
    if len(ids) > 1:
        raise CellError(f"the id {cell!r} could be {ids[0]} or {ids[1]}; type only its digits")
    return ids[0]


def number_or_text(cell: str, delimiter: str) -> int | float | str:
    if simple := _SIMPLE_NUMBER.fullmatch(cell):
        return float(cell) if simple[1] else int(cell)
    if "\n" in cell:
        raise CellError("the label runs over several lines; is a quotation mark left open?")
    if len(cell) > _LONGEST_WORD:
        return cell
    if _NO_VALUE.fullmatch(folded(cell)):
        raise CellError(f"{cell!r} stands for a missing value, and is not a label")
    if _ACCOUNTANTS_NEGATIVE.fullmatch(cell):
        raise CellError(f"if {cell!r} is a negative number, type it with the minus sign first")
    numbers = readings(cell)
    if not numbers:
        return cell
    # Spreadsheets use semicolons where the comma is the decimal mark, and the point groups digits.
    if len(numbers) > 1 and ("," in cell or delimiter == ";"):
        fraction, whole = numbers[0], int(numbers[1])
        raise CellError(f"{cell!r} could be {fraction}0 or {whole}; type one of those two")
    return int(numbers[0]) if numbers[0] == int(numbers[0]) else float(numbers[0])


def quoted(cell: str) -> str:
    """For a message."""
    return repr(cell[:_LONGEST_WORD]) + ("..." if len(cell) > _LONGEST_WORD else "")
