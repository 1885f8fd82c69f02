"""An oracle for a person with a spreadsheet."""

import csv
import io
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from instep.active import _labels
from instep.active._cells import Vocabulary, as_text, folded
from instep.active._journal import sync_folder
from instep.active._oracle import some
from instep.active._sheet import SIZE_LIMIT, read_sheet

VERSION = 1

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_TO_TRUST_A_CUT_LINE = 5.0
_PROBLEMS_SHOWN = 20


class CsvOracle:
    """Writes each query to a sheet in `folder`, and yields the labels as that file is saved.

    With `classes`, a label is typed as a name and given as its index. With `parse` it is that
    function's result for the typed text. With neither it is a number, or else the text. The word
    `skip` gives None.
    `describe(id)` returns a text, or a dict of columns, that tells the person what to look at.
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
        if describe is not None and not callable(describe):
            raise TypeError(f"describe must be callable, not {type(describe).__name__}")
        self.folder = Path(folder).absolute()
        self._vocabulary = Vocabulary(classes, skip, parse)
        self._describe = describe

    def __call__(self, ids: Iterable[int]) -> Iterator[tuple[int, Any]]:
        wanted = list(dict.fromkeys(_labels.whole_number(id, "an id") for id in ids))
        if not wanted:
            return iter(())
        path, known = self._sheet_for(wanted)
        _say(f"waiting for {len(wanted)} labels in {path}\n  labels: {self._vocabulary}")
        if others := len(known) - len(wanted):
            _say(f"the other {others} rows are not asked for now; changes to them have no effect")
        return self._watch(path, wanted, known)

    def _sheet_for(self, wanted: list[int]) -> tuple[Path, set[int]]:
        """The sheet that these ids were asked in before, or a new one; and all its ids."""
        self.folder.mkdir(parents=True, exist_ok=True)
        names = [re.fullmatch(r"\.?sheet-(\d+)\..*", path.name) for path in self.folder.iterdir()]
        numbers = sorted({int(name[1]) for name in names if name}, reverse=True)
        for number in numbers:
            path, record = self._paths(number)
            if record.exists() and (known := _read_record(record)).issuperset(wanted):
                if not path.exists():
                    _write_whole(path, self._blank_sheet(wanted))
                return path, known
        path, record = self._paths(max(numbers, default=0) + 1)
        blank = self._blank_sheet(wanted)
        # People delete and mistype rows, so the sheet itself cannot say what was asked.
        _write_whole(record, json.dumps({"version": VERSION, "ids": wanted}).encode())
        _write_whole(path, blank)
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
    try:
        record = json.loads(path.read_bytes())
        if record["version"] <= VERSION:
            return set(record["ids"])
    except (ValueError, TypeError, KeyError):
        raise ValueError(f"{path} is damaged; remove it to get a new sheet") from None
    raise ValueError(
        f"{path} has version {record['version']}, but this instep reads only up to version "
        f"{VERSION}; upgrade instep"
    )


def _write_whole(path: Path, data: bytes) -> None:
    unfinished = path.with_name(".unfinished")
    with unfinished.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)
    sync_folder(path.parent)


def _say(text: str) -> None:
    print(f"instep: {text}", file=sys.stderr, flush=True)
