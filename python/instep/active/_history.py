"""What the lines of a journal add up to.

A sample that is asked for gets a ticket: its id at that time and its digest. Sheets and tasks
refer to the ticket, which stays the same wherever the sample goes in the pool.
"""

import reprlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

from instep.active import _labels
from instep.active._labels import Erased


class History:
    def __init__(self, version: int, pool_size: int) -> None:
        self.version, self.pool_size = version, pool_size
        self.classes: list[str] | None = None
        self.queries: list[list[str]] = []
        """The tickets that were asked for each round."""
        self.tickets: dict[int, str] = {}
        """By the id of today. All that follows is by ticket."""
        self.ids: dict[str, int] = {}
        """Without the samples that have left the pool."""
        self.digests: dict[str, str | None] = {}
        self.labels: dict[str, Any] = {}
        """None for a skipped sample."""
        self.guesses: dict[str, Any] = {}
        self.said: dict[str, dict[str, str]] = {}
        """The words that each sheet or project last had for the sample."""
        self.overruled: dict[str, list[Any]] = {}
        """The labels that later lines have replaced."""
        self.held: set[str] = set()
        """The validation set."""
        self.spent = 0
        self.rounds_begun: set[int] = set()
        """The queries for training that have an answer, or ask for nothing."""
        self.answered: Counter[str | None] = Counter()
        """How many labelled or skipped samples have each digest."""
        self.news: dict[int, Any] = {}
        """The changes of labels by id, for the Loop to take."""
        self._round_of: dict[str, int] = {}
        self._logged: dict[int, tuple[int, dict[str, float | None]]] = {}

    def answers(self) -> dict[int, Any]:
        return {id: self.labels[ticket] for id, ticket in self.tickets.items() if self.has(id)}

    def held_ids(self) -> list[int]:
        return sorted(self.ids[ticket] for ticket in self.held if ticket in self.ids)

    def curves(self) -> dict[str, list[tuple[int, float]]]:
        found: dict[str, list[tuple[int, float]]] = {}
        for _, (labels, numbers) in sorted(self._logged.items()):
            for name, value in numbers.items():
                if value is not None:
                    found.setdefault(name, []).append((labels, value))
        return found

    def has(self, id: int) -> bool:
        return self.tickets.get(id) in self.labels

    def unanswered(self) -> list[int]:
        last = self.queries[-1] if self.queries else []
        return [self.ids[each] for each in last if each in self.ids and each not in self.labels]

    def in_classes(self, classes: list[str]) -> dict[str, Any]:
        """`labels` as they read with another list. A class that it lacks is a ValueError."""
        places = {name: index for index, name in enumerate(classes)}
        old = self.classes or []
        return {
            ticket: _labels.renumbered(each, old, places) for ticket, each in self.labels.items()
        }

    def apply(self, record: Any) -> None:
        match record:
            case {"round": int(), "query": list(ids)}:
                tickets = self._ask(ids, record)
                self.guesses = dict(zip(tickets, record.get("guesses", ()), strict=False))
                if record.get("validation"):
                    self.held.update(tickets)
                elif not ids:
                    self.rounds_begun.add(len(self.queries) - 1)
            case {"round": int(round), "labels": int(labels), "log": dict(numbers)}:
                before, kept = self._logged.get(round, (labels, {}))
                self._logged[round] = labels, (kept if before == labels else {}) | numbers
            case {"round": 0, "initial": list(pairs)}:
                self._ask([id for id, _ in pairs], record)
                for id, label in pairs:
                    self._answer(id, _labels.decode(label), record)
            case {"id": int(id), "label": label}:
                self._answer(id, _labels.decode(label), record)
            case {"id": int(id), "erased": True}:
                self._answer(id, Erased, record)
            case {"classes": list(classes)}:
                self.labels, self.classes = self.in_classes(classes), classes
            case {"version": int(version), "pool_size": int(size), "moved": dict(moved)}:
                self.version, self.pool_size = version, size
                self.digests.update(record.get("digests", {}))
                self._move(moved)
            case _:
                raise ValueError("it is neither a query nor a label")

    def _ask(self, ids: list[Any], record: Mapping[str, Any]) -> list[str]:
        for id, digest in zip(ids, record.get("digests", [None] * len(ids)), strict=True):
            if self._checked(id) not in self.tickets:
                ticket = f"{id}-{digest}" if "digests" in record else str(id)
                while ticket in self.digests:  # An equal sample had this id before.
                    ticket += "+"
                self.tickets[id], self.ids[ticket], self.digests[ticket] = ticket, id, digest
            self._round_of[self.tickets[id]] = len(self.queries)
        self.queries.append([self.tickets[id] for id in ids])
        return self.queries[-1]

    def _answer(self, id: int, label: Any, record: Mapping[str, Any]) -> None:
        if (ticket := self.tickets.get(id)) is None:
            raise ValueError(f"sample {id} was never asked for")
        if ticket in self.labels:
            self.overruled.setdefault(ticket, []).append(self.labels[ticket])
            self.answered[self.digests[ticket]] -= 1
        self.spent -= self.labels.pop(ticket, None) is not None
        if label is not Erased:
            self.labels[ticket] = label
            self.spent += label is not None
            self.answered[self.digests[ticket]] += 1
            if ticket not in self.held:
                self.rounds_begun.add(self._round_of[ticket])
        if "said" in record:
            source, words = record["said"]
            self.said.setdefault(ticket, {})[source] = words
        self.news[id] = label

    def _move(self, moved: Mapping[str, int | None]) -> None:
        places = {**self.ids, **moved}
        self.ids = {ticket: self._checked(id) for ticket, id in places.items() if id is not None}
        self.tickets = {id: ticket for ticket, id in self.ids.items()}
        self.spent = sum(self.labels.get(ticket) is not None for ticket in self.ids)
        self.answered = Counter(self.digests[each] for each in self.ids if each in self.labels)

    def _checked(self, id: Any) -> int:
        if not isinstance(id, int) or not 0 <= id < self.pool_size:
            raise ValueError(f"{reprlib.repr(id)} is not an id of the pool")
        return id
