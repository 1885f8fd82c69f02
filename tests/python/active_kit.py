"""What the tests of labelling by people share."""

import csv

import pytest

from instep.active import Loop
from instep.active._labelling import label_studio, watching


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(watching, "_SECONDS_BETWEEN_LOOKS", 0.02)
    monkeypatch.setattr(watching, "_SECONDS_TO_TRUST_A_CUT_LINE", 0.3)
    monkeypatch.setattr(label_studio, "_SECONDS_BETWEEN_LOOKS", 0.05)


def visit(folder, pool, oracle, predict_fn=None, **options):
    """Runs a script until it must wait. Returns its last round, if any, and the open ids."""
    defaults = {"budget": 4, "per_round": 2, "strategy": "margin" if predict_fn else "random"}
    options = {**defaults, "wait": False, **options}
    loop, last = Loop(pool, journal=folder / "journal", oracle=oracle, **options), None
    for last in loop:
        last.query(predict_fn)
    return last, loop.pending


def cells(sheet):
    """Its labels by id."""
    rows = csv.DictReader(sheet.read_text("utf-8-sig").splitlines())
    return {int(row["id"]): row["label"] for row in rows}


def fill(sheet, *labels):
    """Saves labels into the first rows, as a spreadsheet would. Returns the sheet's ids."""
    typed = cells(sheet)
    typed.update(zip(list(typed), labels, strict=False))
    with sheet.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("id", "label"), *typed.items()])
    return list(typed)
