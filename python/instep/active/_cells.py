"""What one cell of a sheet means, however a spreadsheet or a person spelt it."""

import re
import unicodedata
from collections.abc import Callable, Container, Iterable
from decimal import Decimal
from typing import Any

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\u202a\u202c"))
_PLAIN_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d{0,30})?|[.,]\d{1,30})(e[+-]?\d{1,2})?")
_GROUPED_NUMBER = re.compile(
    r"(?P<whole>[+-]?[1-9]\d{0,2}(?P<mark>[., '\u2019])\d{3}((?P=mark)\d{3}){0,9})"
    r"((?!(?P=mark))[.,](?P<fraction>\d{1,30}))?"
)
_ACCOUNTANTS_NEGATIVE = re.compile(r"\(\d[\d.,' ]*\)|\d[\d.,' ]*-")
_NO_VALUE = re.compile(r"#?n/a|#[a-z/0]+[!?]|##+|err:\d+|nan|[+-]?inf(inity)?|\?+")
_CONVERTED_BY_SPREADSHEETS = re.compile(
    r"\s*([=+\-@].*|[\d\s.,:/%$()e+-]*\d[\d\s.,:/%$()+-]*|true|false"
    r"|(\d+\W?)?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W?\d*)\s*",
    re.IGNORECASE | re.DOTALL,
)
_CLASSES_SHOWN = 20


class CellError(ValueError):
    """Says, for the person who fills in the sheet, what is wrong with a cell."""


def as_text(value: Any) -> Any:
    """Marks a string that a spreadsheet would run as a formula, or turn into a number or date."""
    if isinstance(value, int | float):
        return value
    text = "" if value is None else str(value)
    return f"'{text}" if _CONVERTED_BY_SPREADSHEETS.fullmatch(text) else text


def tidy(cell: str) -> str:
    """Without the spaces around it, and without the marks that keep it text in a spreadsheet."""
    cell = unicodedata.normalize("NFC", cell.translate(_INVISIBLE)).strip()
    if quoted := re.fullmatch(r"""="(.*)"|'(.*)'""", cell):
        return (quoted[1] or quoted[2] or "").strip()
    return cell[1:] if cell[:1] == "'" and as_text(cell[1:]) == cell else cell


def folded(text: str) -> str:
    """The same for all letter cases, kinds of space, and what autocorrect makes of ' and -."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return re.sub("[\u2010-\u2014\u2212]", "-", text).replace("\u2019", "'")


def readings(cell: str) -> list[Decimal]:
    """The numbers that a cell can mean. 1,234 has two: with a fraction, and with thousands."""
    text, found = folded(cell), []
    if _PLAIN_NUMBER.fullmatch(text):
        found.append(Decimal(text.replace(",", ".")))
    if grouped := _GROUPED_NUMBER.fullmatch(text):
        whole = grouped["whole"].replace(grouped["mark"], "")
        found.append(Decimal(f"{whole}.{grouped['fraction'] or 0}"))
    return found


def read_id(cell: str, known: Container[int]) -> int:
    ids = [int(number) for number in readings(cell) if number == int(number)]
    ids = [id for id in ids if id in known]
    if not ids:
        raise CellError(f"the id {cell!r} is not one of this sheet's" if cell else "there is no id")
    if len(ids) > 1:
        raise CellError(f"the id {cell!r} could be {ids[0]} or {ids[1]}; type only its digits")
    return ids[0]


class Vocabulary:
    """Turns what was typed into a label: a class's index, `parse`'s result, a number or text."""

    def __init__(
        self, classes: Iterable[Any] | None, skip: str, parse: Callable[[str], Any] | None = None
    ) -> None:
        if parse is not None and (classes is not None or not callable(parse)):
            raise TypeError("parse must be a function, and is for labels without classes")
        self._parse = parse
        self.guesses_types = classes is None and parse is None
        if isinstance(classes, str | bytes | set | frozenset):
            raise TypeError(f"classes must be a list of names, not a {type(classes).__name__}")
        if not isinstance(skip, str) or not tidy(skip):
            raise ValueError(f"skip must be a word, not {skip!r}")
        self.names = None if classes is None else [tidy(str(name)) for name in classes]
        if self.names is not None and not (self.names and all(self.names)):
            raise ValueError("classes must hold at least one name, and no blank one")
        self._exact: dict[str, int] = {}
        self._loose: dict[str | Decimal, list[int]] = {}
        for index, name in enumerate(self.names or ()):
            if self._exact.setdefault(name, index) != index:
                raise ValueError(f"classes holds {name!r} twice")
            self._loose.setdefault(self._key(name), []).append(index)
        self._skip = None if self._key(skip) in self._loose else skip

    def __str__(self) -> str:
        names = self.names or ["a number or text"]
        more = ", ..." if len(names) > _CLASSES_SHOWN else ""
        skip = f"; or {self._skip} to leave the sample out" if self._skip else ""
        return ", ".join(names[:_CLASSES_SHOWN]) + more + skip

    def read(self, cell: str, delimiter: str) -> Any:
        if cell in self._exact:
            return self._exact[cell]
        if self._skip and folded(cell) == folded(self._skip):
            return None
        if self._parse is not None:
            try:
                return self._parse(cell)
            except (ValueError, LookupError) as error:
                raise CellError(f"{cell!r} is not a label ({error})") from None
        if self.names is None:
            return _free_label(cell, delimiter)
        matches = self._loose.get(self._key(cell), [])
        if len(matches) != 1:
            raise CellError(f"{cell!r} is not a class; type one of: {self}")
        return matches[0]

    def could_go_on(self, cell: str) -> bool:
        """Whether `cell` may be only the start of what was typed."""
        start = folded(cell)
        words = [folded(word) for word in (*(self.names or ()), self._skip or "")]
        return self.names is None or any(word != start and word.startswith(start) for word in words)

    @staticmethod
    def _key(text: str) -> str | Decimal:
        numbers = readings(text)
        return numbers[0] if len(numbers) == 1 else folded(text)


def _free_label(cell: str, delimiter: str) -> int | float | str:
    if _NO_VALUE.fullmatch(folded(cell)):
        raise CellError(f"{cell!r} stands for a missing value, and is not a label")
    if "\n" in cell:
        raise CellError("the label runs over several lines; is a quotation mark left open?")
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
