"""An oracle for a person with a spreadsheet."""

import csv
import io
import itertools
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from instep._support import checks, files
from instep.active import _labels
from instep.active._cells import Vocabulary, as_text, folded
from instep.active._oracle import some
from instep.active._sheet import SIZE_LIMIT, read_sheet

VERSION = 1

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_TO_TRUST_A_CUT_LINE = 5.0
_PROBLEMS_SHOWN = 20


class CsvOracle:
    """An oracle for `Loop` that asks a person, through CSV files. Local.

    It writes each query to `sheet-001.csv`, `sheet-002.csv` and so on, prints the path to standard
    error, and takes the labels each time that file is saved. It reports a faulty row there too, and
    waits for its correction. After a restart it goes on with the same sheet.

    With neither `classes` nor `parse`, a label is an int, or else a float, or else the text.

    Args:
        folder: Where the sheets go; made if missing.
        classes: Names. A label is typed as a name, in any letter case, and given as its index.
        describe: `describe(id)` returns a text, or a dict of columns, that tells the person what
            to look at.
        parse: Instead of `classes`, a function from the typed text to the label. Its ValueError is
            reported with the row.
        skip: The word that skips a sample, and gives the label None.

    Attributes:
        folder: As given, made absolute.

    Raises:
        TypeError, ValueError: An argument is wrong.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        classes: Iterable[Any] | None = None,
        describe: Callable[[int], Any] | None = None,
        parse: Callable[[str], Any] | None = None,
        skip: str = "skip",
    ) -> None:
        self.folder = checks.folder("folder", folder)
        self._vocabulary = Vocabulary(classes, skip, parse)
        self._describe = None if describe is None else checks.function("describe", describe)

    def __call__(self, ids: Iterable[int]) -> Iterator[tuple[int, Any]]:
        """Writes or finds the sheet for the samples `ids`.

        Returns:
            An iterator of `(id, label)` that waits for the person, and ends when all are labelled.
            A label that is retyped before that comes again.

        Raises:
            ValueError: A sheet's record is damaged or of a newer instep, or `describe` gives a
                column `id` or `label`, or more than a sheet can hold.
            OSError: The sheet cannot be written.
        """
        wanted = list(dict.fromkeys(checks.integer("an id", id) for id in ids))
        if not wanted:
            return iter(())
        path, known = self._sheet_for(wanted)
        _say(f"waiting for {len(wanted)} labels in {path}\n  labels: {self._vocabulary}")
        if others := len(known) - len(wanted):
            _say(f"the other {others} rows are not asked for now; changes to them have no effect")
        return self._watch(path, wanted, known)

    def _sheet_for(self, wanted: list[int]) -> tuple[Path, set[int]]:
        """The sheet that these ids were asked in before, or a new one; and all its ids."""
        files.make_folder(self.folder)
        names = [re.fullmatch(r"\.?sheet-(\d+)\..*", path.name) for path in self.folder.iterdir()]
        numbers = sorted({int(name[1]) for name in names if name}, reverse=True)
        for number in numbers:
            path, record = self._paths(number)
            if record.exists() and (known := _read_record(record)).issuperset(wanted):
                if not path.exists():
                    files.create(path, self._blank_sheet(wanted))
                return path, known
        blank = self._blank_sheet(wanted)
        # People delete and mistype rows, so the sheet itself cannot say what was asked.
        asked = json.dumps(files.with_checksum({"version": VERSION, "ids": wanted})).encode()
        for number in itertools.count(max(numbers, default=0) + 1):
            path, record = self._paths(number)
            if files.create(record, asked):  # Or else another job has just taken that number.
                break
        try:
            files.create(path, blank)
        except OSError:
            record.unlink()
            raise
        return path, set(wanted)

    def _paths(self, number: int) -> tuple[Path, Path]:
        return self.folder / f"sheet-{number:03}.csv", self.folder / f".sheet-{number:03}.json"

    def _blank_sheet(self, ids: list[int]) -> bytes:
        details: list[Any] = [self._describe(id) if self._describe else {} for id in ids]
        details = [each if isinstance(each, Mapping) else {"sample": each} for each in details]
        columns = list(dict.fromkeys(name for each in details for name in each))
        if taken := [name for name in columns if folded(str(name)) in ("id", "label")]:
            raise ValueError(f"describe returned a column {taken[0]!r}, which the sheet has itself")
        file = io.StringIO()
        csv.writer(file).writerow(["id", "label", *map(as_text, columns)])
        # Quoted, so that a spreadsheet that also splits at semicolons finds no formula behind one.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC if columns else csv.QUOTE_MINIMAL)
        for id, each in zip(ids, details, strict=True):
            writer.writerow([id, "", *(as_text(each.get(name)) for name in columns)])
        text = file.getvalue()
        data = text.encode("ascii" if text.isascii() else "utf-8-sig", errors="replace")
        if len(data) > SIZE_LIMIT // 4:  # The rest is room for the labels, and for UTF-16.
            raise ValueError(
                f"a sheet for {len(ids)} samples would exceed the limit of {SIZE_LIMIT >> 22} MiB "
                "for a blank one; describe them more briefly, or use an oracle of your own"
            )
        return data

    def _watch(self, path: Path, wanted: list[int], known: set[int]) -> Iterator[tuple[int, Any]]:
        given: dict[int, Any] = {}
        said = ""
        for data, is_old in _saves(path):
            sheet = read_sheet(data, known, self._vocabulary)
            absent = [id for id in wanted if id not in sheet.listed and id not in given]
            held_back = sheet.maybe_cut is not None and (bool(absent) or not is_old)
            for id in wanted:
                if id not in sheet.labels or (held_back and id == sheet.maybe_cut):
                    continue
                if id not in given or not _labels.same(id, given[id], sheet.labels[id]):
                    if id in given:
                        _say(f"{path.name}: the label of id {id} is corrected")
                    given[id] = sheet.labels[id]
                    yield id, given[id]
            if len(given) == len(wanted) and not sheet.problems and not held_back:
                _say(f"{path.name}: all {len(wanted)} labels are in")
                return
            problems = sheet.problems[:_PROBLEMS_SHOWN]
            if hidden := len(sheet.problems) - len(problems):
                problems.append(f"and {hidden} more")
            if absent and (sheet.listed or not problems):
                problems.append(f"there is no row for the ids {some(absent)}")
            news = f"{path.name}: {len(given)} of {len(wanted)} labels are in"
            if problems:
                news = "\n  ".join([f"{news}; correct this and save again:", *problems])
            if news != said and (given or problems):
                _say(said := news)


def _saves(path: Path) -> Iterator[tuple[bytes, bool]]:
    """Yields each content once it has stopped changing, and again, with True, once it is old."""
    last: bytes | str | None = None
    since, times_yielded = 0.0, 0
    workbooks = {path.with_suffix(suffix) for suffix in (".xlsx", ".xls", ".ods", ".txt")}
    while True:
        now: bytes | str
        try:
            with path.open("rb") as file:
                now = file.read(SIZE_LIMIT + 1)
        except OSError as error:  # Editors replace the file as they save, and shares drop out.
            now = f"cannot read {path} ({error.strerror}); waiting for it"
        if now != last:
            last, since, times_yielded = now, time.monotonic(), 0
        elif times_yielded == 0 or (
            times_yielded == 1 and time.monotonic() - since >= _SECONDS_TO_TRUST_A_CUT_LINE
        ):
            times_yielded += 1
            if isinstance(now, bytes):
                yield now, times_yielded == 2
            elif times_yielded == 2:
                _say(now)
        for workbook in list(filter(os.path.exists, workbooks)):
            workbooks.remove(workbook)
            _say(f"{workbook.name} is not read; save the labels as CSV in {path.name}")
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _read_record(path: Path) -> set[int]:
    with files.naming(path):
        data = path.read_bytes()
    try:
        record = json.loads(data)
        version = checks.integer("version", record["version"])
        if version <= VERSION and files.fits_checksum(record):
            return {checks.count("an id", id) for id in record["ids"]}
    except (ValueError, TypeError, KeyError, RecursionError):
        version = VERSION
    files.require_version(path, version, VERSION)
    raise ValueError(f"{path} is damaged; remove it to get a new sheet in place of its own")


def _say(text: str) -> None:
    print(f"instep: {text}", file=sys.stderr, flush=True)
