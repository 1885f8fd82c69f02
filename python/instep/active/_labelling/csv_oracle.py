"""An oracle for a person with a browser or a spreadsheet."""

import contextlib
import csv
import io
import itertools
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from instep._support import checks, files, limits
from instep.active._labelling import sheet_folder
from instep.active._labelling.cells import as_text, fitted, folded, tidy
from instep.active._labelling.sheet import encoded
from instep.active._labelling.sheet_folder import Folder, Record
from instep.active._labelling.shown import is_image, parts_shown
from instep.active._labelling.vocabulary import Vocabulary
from instep.active._labelling.watching import Followed, Reporter, Saves, watch
from instep.active._people import Answer, PersonOracle, Query

_CHARACTERS_SHOWN = 100


class CsvOracle(PersonOracle):
    """An oracle for `Loop` that asks a person, through CSV files. Local.

    It writes each query to `sheet-001.csv`, `sheet-002.csv` and so on, and takes the labels each
    time a sheet is saved, by a spreadsheet or by the page of `instep label FOLDER`. It reports
    progress and faulty rows to standard error and in `STATUS.txt`. After a restart it goes on with
    the same sheet. A label that is changed or erased later, in any sheet, changes in the loop too.

    With neither `classes` nor `parse`, a label is an int, or else a float, or else the text.

    Args:
        folder: Where the sheets go; made if missing.
        classes: Names. A label is typed as a name, in any letter case, and given as its index; for
            the task "multilabel", as a tensor with a 1 or a 0 for each class.
        describe: `describe(id)` returns a text, or a dict of columns, that tells the person what
            to look at.
        parse: Instead of `classes`, a function from the typed text to the label. Its ValueError is
            reported with the row.
        skip: The word that skips a sample, and gives the label None.
        show: `show(id)` returns what the person must see: an image (tensor, array, PIL image or
            path), a `Scan`, a text, or a list of those. It is stored in `folder`.
        guesses: If False, nobody sees the model's guess.

    Attributes:
        folder: As given, made absolute.
        classes: The names as a list of strings, or None.

    Raises:
        TypeError, ValueError: An argument is wrong. When it is asked: a sheet's record is damaged
            or of a newer instep, or `describe` or `show` returns what a sheet cannot hold.
        OSError: When it is asked, a file cannot be written.

    Notes:
        - An image is `(height, width)`, with up to 4 channels before or after. Three are colours,
          and a fourth is opacity only if it looks so. `uint8` is shown as it is, values from 0 to 1
          as black to white; others, and masks, are stretched. Values that 8 bits cannot hold, and
          channels that are no colours, open in the viewer of a `Scan`.
        - The copies in `samples/` and `scans/` have no metadata, and no wider permissions than the
          files that `show` named.
        - A text of `describe` that a spreadsheet would take for a formula, number or date gets a
          leading `'`. The page shows those columns if there is no `show`. It writes sheets in
          UTF-8, and learns the complaints of `parse` from the job.
        - For "multilabel", type `cat; dog` or `(none)`. A class named as `skip` takes precedence.
          Type `[1.1]` for a class that a spreadsheet would confuse with another, such as `1.10`.
        - A sheet may be in UTF-8, UTF-16 or UTF-32; in Windows-1252, a label must be ASCII or a
          class. It may have commas, semicolons, tabs or `|`, a title, and blank, repeated, extra or
          reordered rows and columns.
          Numbers and classes that a spreadsheet has reformatted, as `3,0` for 3 or `2-Jan` for
          `1-2`, are understood.
        - Reported and awaited are an unknown id or class, two labels for one id, an open quotation
          mark, and missing rows. With neither `classes` nor `parse`, so are an ambiguous number
          (`1,234`), a missing value (`#N/A`), and text where three quarters of the labels are
          numbers.
        - In a file without a byte-order mark, text such as `???` counts as garbled; type `'???'`.
        - A file is read once it has not changed for 0.25 s. A last label without a line end, if it
          could go on, waits until all rows are there and 5 s have passed.
        - An answer of the page is taken as it was given, until its cell is changed.
        - An erased label of an earlier query returns its sample to the pool; a spoiled one is
          reported, and stays. A sheet keeps its ids when the pool changes, and of two sheets the
          later change counts.
        - Called by a function of your own, this oracle and `LabelStudioOracle` know only ids, and
          have no guesses or corrections. Give each pool its own folder or project then.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        classes: Iterable[Any] | None = None,
        describe: Callable[[int], Any] | None = None,
        parse: Callable[[str], Any] | None = None,
        skip: str = "skip",
        show: Callable[[int], Any] | None = None,
        guesses: bool = True,
    ) -> None:
        self.folder = checks.folder("folder", folder)
        self.classes = Vocabulary(classes, skip, parse).names
        self._skip, self._parse = skip, parse
        self._describe = None if describe is None else checks.function("describe", describe)
        self._show = None if show is None else checks.function("show", show)
        self._files = Folder(self.folder)
        self._reporter = Reporter(self._files.status)
        self._guesses = checks.instance("guesses", guesses, bool, "True or False")
        self._run: object = None
        self._records: dict[int, dict[str, int]] = {}
        """The ids of each sheet, by ticket."""
        self._earlier: dict[int, Followed] = {}
        """The sheets of `_run`."""

    def _accept(self, task: str) -> None:
        super()._accept(task)
        if self.classes and task == "segmentation":
            raise ValueError(
                'a sheet gives one class for a whole sample, but the labels of a "segmentation" '
                "are masks. LabelStudioOracle has a brush; or pass parse in place of classes, and "
                "have people type a mask's path"
            )

    def _show_curve(self, curve: Mapping[str, list[tuple[int, float]]]) -> None:
        with contextlib.suppress(OSError):  # The journal has it too.
            self._files.write_curve(curve)

    def _follow(self, query: Query) -> Iterator[list[Answer]]:
        vocabulary = Vocabulary(self.classes, self._skip, self._parse, query.task)
        if query.known is None or query.known is not self._run:
            self._run, self._records, self._earlier = query.known, {}, {}
        self._take_in_new_sheets(query, vocabulary)
        if not query.wanted:
            sheets = list(self._earlier.values())
            return watch(sheets, query, self._reporter, "") if sheets else iter(())
        number, tickets = self._find(query) or self._create(query)
        self._complete(number, tickets, query)
        before = self._earlier.get(number)
        saves = before.saves if before else Saves(self._files, number, set(tickets), vocabulary)
        if query.known is not None:
            self._earlier[number] = Followed(saves, tickets, ())
        heading = (
            f"waiting for {len(query.wanted)} labels in {self._files.sheet(number)}\n"
            f"  labels: {vocabulary}\n"
            f"  to give them in a browser: instep label {shlex.quote(str(self.folder))}"
        )
        sheets = [each for n, each in self._earlier.items() if n != number]
        sheets.append(Followed(saves, tickets, query.wanted))
        return watch(sheets, query, self._reporter, heading)

    def _take_in_new_sheets(self, query: Query, vocabulary: Vocabulary) -> None:
        """Once for each in a run, so that a query's cost hardly grows with the earlier ones."""
        for number in self._files.numbers():
            if number in self._records or not (record := self._files.record(number)):
                continue
            self._records[number] = tickets = dict(zip(record.tickets, record.ids, strict=True))
            if all(ticket in (query.known or ()) for ticket in tickets):
                self._update(number, query, {})
                saves = Saves(self._files, number, set(record.ids), vocabulary)
                rows = {id: ticket for ticket, id in tickets.items()}
                self._earlier.setdefault(number, Followed(saves, rows, ()))

    def _find(self, query: Query) -> tuple[int, dict[int, str]] | None:
        """The newest sheet that has all wanted samples, and the ticket of each of its ids."""
        by_id = {id: ticket for ticket, id in query.wanted.items()}
        some_ticket, some_id = next(iter(query.wanted.items()))
        for number, ids in sorted(self._records.items(), reverse=True):
            if query.known is not None and some_ticket not in ids and str(some_id) not in ids:
                continue
            tickets = {id: ticket for ticket, id in ids.items()}
            # Outside a Loop, and in a sheet that no run of today has made, the id is all there is.
            if query.known is None or all(
                ticket == str(id) and ticket not in query.known for id, ticket in tickets.items()
            ):
                tickets = {id: by_id.get(id, str(id)) for id in tickets}
            if query.wanted.keys() <= set(tickets.values()):
                return number, tickets
        return None

    def _create(self, query: Query) -> tuple[int, dict[int, str]]:
        tickets = {id: ticket for ticket, id in query.wanted.items()}
        samples = {str(id): self._sample(id, ticket, query) for id, ticket in tickets.items()}
        blank = self._blank_sheet({id: id for id in tickets}, samples)
        asked = Record(list(tickets), list(query.wanted), self._form(query), samples).encoded(
            self.folder
        )
        files.make_folder(self.folder)
        for number in itertools.count(max([0, *self._files.numbers(), *self._records]) + 1):
            # Or else another job has just taken that number.
            if files.create(self._files.record_path(number), asked):
                break
        try:
            files.create(self._files.sheet(number), blank)
        except OSError:
            self._files.record_path(number).unlink()
            raise
        return number, tickets

    def _complete(self, number: int, tickets: dict[int, str], query: Query) -> None:
        """Makes again what is missing of a sheet's files."""
        record = self._files.record(number)
        samples = dict(record.samples) if record else {}
        ids = {id: query.wanted[ticket] for id, ticket in tickets.items() if ticket in query.wanted}
        for id in ids:
            shown = samples.get(str(id), {}).get("shown")
            if self._show and not (shown and all(map(self._files.has, shown))):
                samples[str(id)] = self._sample(ids[id], tickets[id], query)
        self._update(number, query, samples)
        if not self._files.sheet(number).exists():
            files.create(self._files.sheet(number), self._blank_sheet(ids, samples))

    def _update(self, number: int, query: Query, samples: dict[str, dict[str, Any]]) -> None:
        """So that the page offers the classes of today."""
        if old := self._files.record(number):
            new = Record(old.ids, old.tickets, self._form(query), samples or old.samples)
            if new != old:
                sheet_folder.replace(self._files.record_path(number), new.encoded(self.folder))

    def _form(self, query: Query) -> dict[str, Any]:
        parses = self._parse is not None
        form = {"classes": self.classes, "skip": self._skip, "task": query.task, "parses": parses}
        return form | {"guesses": self._guesses}

    def _sample(self, id: int, ticket: str, query: Query) -> dict[str, Any]:
        parts = parts_shown(self._show, id) if self._show else []
        shown = [self._files.store(id, part) for part in parts]
        return {"shown": shown, "guess": query.guesses.get(ticket)}

    def _details(self, id: int, sample: dict[str, Any]) -> dict[Any, Any]:
        details = self._describe(id) if self._describe else {}
        details = dict(details) if isinstance(details, Mapping) else {"sample": details}
        for name, value in details.items():
            if is_image(value):
                raise TypeError(f"describe({id}) returned an image; pass that function as show")
            details[name] = value.tolist() if hasattr(value, "tolist") else value
        texts = [str(value) for value in details.values() if value is not None]
        if sample.get("shown") == [] and any(tidy(str(as_text(fitted(x)))) != x for x in texts):
            sample["shown"] = [{"text": "\n".join(texts)}]  # The page gets what a cell cannot hold.
        if self._show:
            images = self._files.images.name
            parts = (
                p["text"] if "text" in p else f"{images}/{p['image']}"
                for p in sample.get("shown", ())
            )
            details.setdefault("shown", " ".join(" ".join(parts).split())[:_CHARACTERS_SHOWN])
        return details

    def _blank_sheet(self, ids: dict[int, int], samples: Mapping[str, Any]) -> bytes:
        """`ids` maps the sheet's ids to those of today's pool."""
        details = [self._details(now, samples.get(str(id), {})) for id, now in ids.items()]
        columns = list(dict.fromkeys(name for each in details for name in each))
        if taken := [name for name in columns if folded(str(name)) in ("id", "label")]:
            raise ValueError(f"describe returned a column {taken[0]!r}, which the sheet has itself")
        file = io.StringIO()
        csv.writer(file).writerow(["id", "label", *map(_cell, columns)])
        # Quoted, so that a spreadsheet that also splits at semicolons finds no formula behind one.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC if columns else csv.QUOTE_MINIMAL)
        for id, each in zip(ids, details, strict=True):
            writer.writerow([id, "", *(_cell(each.get(name)) for name in columns)])
        data = encoded(file.getvalue())
        if len(data) > (most := limits.SHEET.size // 4):  # Room for labels, and for UTF-16.
            raise ValueError(
                f"a sheet for {len(ids)} samples would exceed the limit of {most >> 20} MiB "
                "for a blank one; describe them more briefly, or use an oracle of your own"
            )
        return data


def _cell(value: Any) -> Any:
    is_plain = value is None or isinstance(value, int | float)
    return as_text(value if is_plain else fitted(str(value)))
