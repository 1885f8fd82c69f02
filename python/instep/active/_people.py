"""What the oracles that ask people have in common. People answer late, and change their minds."""

import abc
import contextlib
import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from instep._support import checks
from instep.active import _labels
from instep.active._labels import Erased
from instep.active._tasks import Guess

_IDS_SHOWN = 10
_PROBLEMS_SHOWN = 20


@dataclass
class Query:
    wanted: dict[str, int]
    """The ids of the samples to label, by their tickets."""
    known: Container[str] | None = None
    """All tickets of the run. None outside a Loop, where an id is its own ticket."""
    guesses: Mapping[str, Guess | None] = field(default_factory=dict)
    task: str = "classification"
    wait: bool = True


class Answer(NamedTuple):
    ticket: str
    source: str
    """The sheet or the project."""
    words: str
    """They change whenever the person changes the answer."""
    label: Any


class PersonOracle(abc.ABC):
    classes: list[str] | None

    def __call__(self, ids: Iterable[int]) -> Iterator[tuple[int, Any]]:
        """Asks for the labels of the samples `ids`, or finds where they were asked for before.

        Returns:
            An iterator of `(id, label)` that waits for the person, and ends when all are labelled.
            A label that is changed before that comes again.
        """
        wanted = {str(id): id for id in (checks.integer("an id", id) for id in ids)}
        return _changes(self._follow(Query(wanted)), wanted) if wanted else iter(())

    @abc.abstractmethod
    def _follow(self, query: Query) -> Iterator[list[Answer]]:
        """Yields what people say, also of earlier samples, until the wanted ones are labelled.

        Without `query.wait` it ends once it has seen what there is. An answer may come again.
        """


def _changes(looks: Iterator[list[Answer]], wanted: dict[str, int]) -> Iterator[tuple[int, Any]]:
    given: dict[int, Any] = {}
    for answers in looks:
        for ticket, _, _, label in answers:
            if (id := wanted.get(ticket)) is None or label is Erased:
                continue
            if id not in given or not _labels.same(id, given[id], label):
                given[id] = label
                yield id, label


def some(ids: Sequence[int]) -> str:
    more = f" and {len(ids) - _IDS_SHOWN} more" if len(ids) > _IDS_SHOWN else ""
    return ", ".join(map(str, ids[:_IDS_SHOWN])) + more


def first_problems(problems: list[str]) -> list[str]:
    hidden = len(problems) - _PROBLEMS_SHOWN
    return problems[:_PROBLEMS_SHOWN] + [f"and {hidden} more"] * (hidden > 0)


def say(text: str) -> None:
    print(f"instep: {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def needs_extra(purpose: str) -> Iterator[None]:
    """For a block of imports."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {error.name}: pip install 'instep[label]'", name=error.name
        ) from None
