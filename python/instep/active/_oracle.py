"""Asks an oracle, checks its answers, and journals them."""

import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from instep._support import checks
from instep.active import _labels, _tasks
from instep.active._history import History
from instep.active._journal import Journal
from instep.active._labels import Erased
from instep.active._people import Answer, PersonOracle, Query, now, pause, say, some

Oracle = Callable[[list[int]], Iterable[tuple[int, Any]] | Mapping[int, Any]]


def person_behind(oracle: Any) -> PersonOracle | None:
    """A subclass with a `__call__` of its own is asked as any function is."""
    is_ours = isinstance(oracle, PersonOracle) and type(oracle).__call__ is PersonOracle.__call__
    return oracle if is_ours else None


def consult(oracle: Oracle, journal: Journal, task: str, budget: int, wait: bool) -> list[int]:
    """Takes corrections, and has the last query finished. Returns the ids that are left open."""
    history = journal.history

    def open_ids() -> list[int]:
        # A resumed run may have a smaller budget than the one that made the query.
        return history.unanswered()[: max(0, budget - history.spent)]

    person, ids = person_behind(oracle), open_ids()
    if person and not ids:
        _ask_person(person, ids, journal, task, wait=False)
    while ids := open_ids():
        if person:
            _ask_person(person, ids, journal, task, wait=wait)
        else:
            _ask_function(oracle, ids, journal, task)
        if missing := [id for id in ids if not history.has(id)]:
            if not wait:
                return open_ids()
            if not person:
                raise ValueError(
                    f"the oracle gave no label for samples {some(missing)}; its other labels are "
                    "journalled. The label None skips a sample"
                )
    return []


def _ask_person(
    person: PersonOracle, ids: list[int], journal: Journal, task: str, *, wait: bool
) -> None:
    history = journal.history
    wanted = {history.tickets[id]: id for id in ids}
    query = Query(wanted, history.digests, history.guesses, task, wait)
    for answers in person._follow(query):
        records = (_news(each, query, history) for each in answers)
        journal.append([record for record in records if record])


def _news(answer: Answer, query: Query, history: History) -> dict[str, Any] | None:
    """Only changed words count, so that a correction in the journal itself holds."""
    ticket, source, words, label, by, at = answer
    signature = {**({"by": by} if by else {}), "at": at or now()}
    id, said = history.ids.get(ticket), history.said.get(ticket, {})
    has_label = ticket in history.labels
    is_awaited = ticket in query.wanted and not has_label
    if id is None or not (is_awaited or ((has_label or said) and words != said.get(source, ""))):
        return None
    if label is Erased:
        if not (has_label and said.get(source)):
            return None
        say(f"the label of sample {id} is taken back")
        return {"id": id, "erased": True, "said": [source, ""], **signature}
    label = _tasks.checked_label(query.task, id, label)
    # Format version 1 kept no words. If it has replaced this very label, that was said later.
    if not said and any(_labels.same(id, label, x) for x in history.overruled.get(ticket, ())):
        label = history.labels.get(ticket, label)
    if has_label and not _labels.same(id, label, history.labels[ticket]):
        say(f"the label of sample {id} is corrected")
    return {"id": id, "label": _labels.encode(id, label), "said": [source, words], **signature}


def _ask_function(oracle: Oracle, ids: list[int], journal: Journal, task: str) -> None:
    asked = set(ids)
    answers: Any = oracle(list(ids))
    if isinstance(answers, Mapping):
        answers = answers.items()
    if not isinstance(answers, Iterable):
        raise TypeError(
            f"the oracle must return or yield (id, label) pairs, not {reprlib.repr(answers)}"
        )
    if isinstance(answers, Collection):
        _record_at_once(answers, asked, journal, task)
    else:
        for answer in answers:
            id, label = _checked(answer, asked, task)
            journal.append([{"id": id, "label": label}])
            pause(0)


def _record_at_once(answers: Collection[Any], asked: set[int], journal: Journal, task: str) -> None:
    """One sync for all. A bad answer does not cost the good ones behind it."""
    labels: dict[int, Any] = {}
    disputed: set[int] = set()
    errors: list[Exception] = []
    for answer in answers:
        try:
            id, label = _checked(answer, asked, task)
            if repr(labels.setdefault(id, label)) != repr(label):
                disputed.add(id)
                raise ValueError(f"the oracle returned two different labels for sample {id}")
        except (TypeError, ValueError) as error:
            errors.append(error)
    journal.append([{"id": id, "label": each} for id, each in labels.items() if id not in disputed])
    if errors:
        raise errors[0]


def _checked(answer: Any, asked: set[int], task: str) -> tuple[int, Any]:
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
    return id, _labels.encode(id, _tasks.checked_label(task, id, label))
