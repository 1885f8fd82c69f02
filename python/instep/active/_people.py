"""What the oracles that ask people have in common. People answer late, and change their minds."""

import abc
import contextlib
import sys
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, NamedTuple

from instep._support import checks
from instep.active import _labels
from instep.active._labels import Erased
from instep.active._tasks import Guess

_IDS_SHOWN = 10
_PROBLEMS_SHOWN = 20
_SECONDS_BETWEEN_CHECKS = 0.1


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
    by: str | None = None
    at: str | None = None
    """Who gave it and when, where the source knows."""


class PersonOracle(abc.ABC):
    classes: list[str] | None
    _guesses: bool

    def __call__(self, ids: Iterable[int]) -> Iterator[tuple[int, Any]]:
        """Asks for the labels of the samples `ids`, or finds where they were asked for before.

        Returns:
            An iterator of `(id, label)` that waits for the person, and ends when all are labelled.
            A label that is changed before that comes again.
        """
        wanted = {str(id): id for id in (checks.integer("an id", id) for id in ids)}
        return _changes(self._follow(Query(wanted)), wanted) if wanted else iter(())

    def _accept(self, task: str) -> None:
        """Raises if people could not give this task's labels here."""
        if self.classes and task == "regression":
            raise ValueError('the labels of a "regression" are numbers; give the oracle no classes')

    def _show_curve(self, curve: Mapping[str, list[tuple[int, float]]]) -> None:  # noqa: B027
        """For an oracle that has a place for it."""

    @abc.abstractmethod
    def _follow(self, query: Query) -> Iterator[list[Answer]]:
        """Yields what people say, also of earlier samples, until the wanted ones are labelled.

        Without `query.wait` it ends once it has seen what there is. An answer may come again.
        """


def _changes(looks: Iterator[list[Answer]], wanted: dict[str, int]) -> Iterator[tuple[int, Any]]:
    given: dict[int, Any] = {}
    for answers in looks:
        for ticket, _, _, label, *_ in answers:
            if (id := wanted.get(ticket)) is None or label is Erased:
                continue
            if id not in given or not _labels.same(id, given[id], label):
                given[id] = label
                yield id, label


class _Interrupted(BaseException):
    """Waiting is in vain. No Exception, so that it passes through a user's oracle."""


_is_in_vain: ContextVar[Callable[[], bool]] = ContextVar("is_in_vain", default=lambda: False)


@contextlib.contextmanager
def interrupted_by(is_in_vain: Callable[[], bool]) -> Iterator[None]:
    """Lets `pause` end the block, also where the user's function calls one of instep's oracles."""
    token = _is_in_vain.set(is_in_vain)
    try:
        with contextlib.suppress(_Interrupted):
            yield
    finally:
        _is_in_vain.reset(token)


def pause(seconds: float) -> None:
    """Sleeps, unless a rank is lost."""
    end = time.monotonic() + seconds
    while not _is_in_vain.get()():
        if (left := end - time.monotonic()) <= 0:
            return
        time.sleep(min(left, _SECONDS_BETWEEN_CHECKS))
    raise _Interrupted


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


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
