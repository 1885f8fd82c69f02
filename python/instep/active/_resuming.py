"""Brings a journal in line with the pool, the classes and the initial labels of today's script."""

from collections.abc import Mapping
from typing import Any

from instep._support.warn import warn
from instep.active import _identity, _labels, _tasks
from instep.active._history import History
from instep.active._journal import VERSION, Journal
from instep.active._people import say, some


def resume(
    journal: Journal,
    pool: Any,
    classes: list[str] | None,
    initial: Mapping[int, Any],
    task: str,
    same_ids: bool | None,
) -> None:
    """`initial` holds encoded labels."""
    history = journal.history
    journal.append(_new_classes(journal, classes) + _new_pool(journal, pool, same_ids))
    if initial and not history.queries:
        digests = _identity.digests(pool, initial)
        # One line, so that a kill leaves all of them or none.
        journal.append([{"round": 0, "initial": list(initial.items()), "digests": digests}])
    if changed := [id for id, label in initial.items() if not _ever_had(history, id, label, task)]:
        raise ValueError(
            f"initial differs from {journal.path} for samples {some(changed)}; pass what "
            "the run began with, or nothing, or start a new run in another folder"
        )
    answers = history.answers().items()
    history.news = {id: _tasks.checked_label(task, id, label) for id, label in answers}


def _ever_had(history: History, id: int, label: Any, task: str) -> bool:
    ticket = history.tickets.get(id, "")
    had = [history.labels[ticket]] if ticket in history.labels else []
    had = [_tasks.checked_label(task, id, each) for each in had + history.overruled.get(ticket, [])]
    return any(_labels.same(id, each, _labels.decode(label)) for each in had)


def _new_classes(journal: Journal, classes: list[str] | None) -> list[dict[str, Any]]:
    if classes in (None, journal.history.classes):
        return []
    try:
        journal.history.in_classes(classes or [])
    except ValueError as error:
        raise ValueError(
            f"in {journal.path}, {error}. Keep it in the list until those samples are labelled "
            'anew, or rename it in the journal\'s last "classes" line'
        ) from None
    return [{"classes": classes}]


def _new_pool(journal: Journal, pool: Any, same_ids: bool | None) -> list[dict[str, Any]]:
    history, size = journal.history, len(pool)
    inside = {ticket: id for ticket, id in history.ids.items() if id < size}
    now = dict(zip(inside, _identity.digests(pool, inside.values()), strict=True))
    places = _locate(history, pool, now)
    lost = [ticket for ticket in history.ids if ticket not in places]
    has_moved = any(history.ids.get(ticket, id) != id for ticket, id in places.items())
    taken = set(places.values())
    # An id says which sample it is only while nothing suggests that the pool has been rearranged.
    staying = [
        ticket
        for ticket in lost
        if ticket in inside and inside[ticket] not in taken and not has_moved
        if same_ids or (history.digests[ticket] is None and size == history.pool_size)
    ]
    aside = sorted(set(lost) - set(staying))
    ids = some(sorted(history.ids[ticket] for ticket in aside))
    are_withdrawn = bool(places) and history.pool_size - size >= len(aside)
    if same_ids is not False and len(aside) > len(places) + len(staying) and not are_withdrawn:
        raise ValueError(
            f"{journal.path} is the journal of a pool of {history.pool_size} samples, but this "
            f"pool has {size}, and its samples {ids} are found nowhere in it. If only their "
            "content has changed, as with a new transform, pass same_ids=True with the pool in its "
            "old order. If they are gone, same_ids=False sets their labels aside"
        )
    if aside:
        warn(
            f"samples {ids} of the journal are found nowhere in the pool. Their labels are set "
            "aside until they return"
        )
    moved: dict[str, int | None] = dict.fromkeys(aside)
    moved.update((ticket, id) for ticket, id in places.items() if id != history.ids.get(ticket))
    digests = {t: now[t] for t in staying if now[t] not in (None, history.digests[t])}
    record = {"version": VERSION, "pool_size": size, "moved": moved, "digests": digests}
    is_same = (history.version, history.pool_size) == (VERSION, size) and not moved and not digests
    return [] if is_same else [record]


def _locate(history: History, pool: Any, now: Mapping[str, str | None]) -> dict[str, int]:
    """The ids of the samples that the pool still has. `now` is what lies at their old ids."""
    known = {ticket: digest for ticket, digest in history.digests.items() if digest}
    places = {each: history.ids[each] for each in known if now.get(each) == known[each]}
    sought = {ticket: digest for ticket, digest in known.items() if ticket not in places}
    # Samples that had left the pool before are no reason to search it at every start.
    if sought and (len(pool) != history.pool_size or not sought.keys().isdisjoint(history.ids)):
        say(f"the pool has changed; looking through it for {len(sought)} samples of the journal")
        taken = set(places.values())
        places |= _identity.search(pool, sought, (id for id in range(len(pool)) if id not in taken))
    return places
