"""Asks an oracle, checks its answers, and journals them."""

import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from instep._support import checks
from instep.active import _labels
from instep.active._journal import Journal

Oracle = Callable[[list[int]], Iterable[tuple[int, Any]] | Mapping[int, Any]]

_IDS_SHOWN = 10


def some(ids: Sequence[int]) -> str:
    more = f" and {len(ids) - _IDS_SHOWN} more" if len(ids) > _IDS_SHOWN else ""
    return ", ".join(map(str, ids[:_IDS_SHOWN])) + more


def consult(oracle: Oracle, ids: list[int], journal: Journal) -> None:
    asked = set(ids)
    answers: Any = oracle(list(ids))
    if isinstance(answers, Mapping):
        answers = answers.items()
    if not isinstance(answers, Iterable):
        raise TypeError(
            f"the oracle must return or yield (id, label) pairs, not {reprlib.repr(answers)}"
        )
    if isinstance(answers, Collection):
        _record_at_once(answers, asked, journal)
    else:
        for answer in answers:
            journal.add_labels(dict([_checked(answer, asked)]))
    if missing := [id for id in ids if id not in journal.answers]:
        raise ValueError(
            f"the oracle gave no label for samples {some(missing)}; its other labels are "
            "journalled. The label None skips a sample"
        )


def _record_at_once(answers: Collection[Any], asked: set[int], journal: Journal) -> None:
    """One sync for all. A bad answer does not cost the good ones behind it."""
    labels: dict[int, Any] = {}
    disputed: set[int] = set()
    errors: list[Exception] = []
    for answer in answers:
        try:
            id, label = _checked(answer, asked)
            if repr(labels.setdefault(id, label)) != repr(label):
                disputed.add(id)
                raise ValueError(f"the oracle returned two different labels for sample {id}")
        except (TypeError, ValueError) as error:
            errors.append(error)
    journal.add_labels({id: label for id, label in labels.items() if id not in disputed})
    if errors:
        raise errors[0]


def _checked(answer: Any, asked: set[int]) -> tuple[int, Any]:
    try:
        id, label = answer
    except (TypeError, ValueError):
        raise TypeError(
            f"the oracle must return or yield (id, label) pairs, but gave {reprlib.repr(answer)}"
        ) from None
    id = checks.integer("an id from the oracle", id)
    if id not in asked:
        raise ValueError(
            f"the oracle gave the label {reprlib.repr(label)} for sample {id}, which it was not "
            "asked for"
        )
    return id, _labels.encode(id, label)
