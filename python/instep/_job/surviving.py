"""What each public call does under `instep run`, where ranks are lost and join.

A call that is not marked here is refused. Elsewhere, and inside a callback, the marks do nothing.
"""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from instep._job import by_value, job, lookup
from instep._support.rng import RandomState

if TYPE_CHECKING:
    from instep._job.member import Member

P = ParamSpec("P")
T = TypeVar("T")


def member() -> "Member | None":
    """Under `instep run`, outside any call of instep's."""
    own = job.current()
    is_outermost = own.member and not own.member.is_in_call and own.replacement is None
    return own.member if is_outermost else None


def call(attempt: Callable[[], T], *, is_step: bool = False) -> T:
    """Repeats `attempt` after a loss. A newcomer runs it alone."""
    if (own := member()) is None:
        return attempt()
    if own.is_replaying:
        with lookup.acting_alone(None):
            return attempt()
    with own.impatient() if is_step else contextlib.nullcontext():
        return own.run(attempt)


def recorded(attempt: Callable[[], T], *, is_step: bool = False) -> T:
    """Like `call`, but a newcomer gets the job's result. It is the same on all ranks."""
    if (own := member()) is None:
        return attempt()
    if (key := own.script.next_key()) is None:
        return call(attempt, is_step=is_step)
    if own.is_replaying:
        return cast(T, _replayed(own, key))

    def noting() -> tuple[T, RandomState]:
        return attempt(), RandomState()

    found = call(noting, is_step=is_step)
    if not own.folder.check([f"result.{key}"]):  # Each tries, since any may die now.
        own.folder.create(f"result.{key}", by_value.dumps(found))
    return found[0]


def once(run: Callable[[Callable[[], Any]], Any], fn: Callable[[], T]) -> T:
    """`run` has rank 0 call its argument. All get its draws too, since any may be rank 0 next."""
    if (own := member()) is None:
        return cast(T, run(fn))
    key = own.script.next_key()

    def noting() -> tuple[T, RandomState]:
        if key and (earlier := own.folder.get(f"result.{key}")):
            return pickle.loads(earlier)  # type: ignore[no-any-return]
        found = fn(), RandomState()
        if key:
            own.folder.create(f"result.{key}", by_value.dumps(found))
        return found

    if key and own.is_replaying:
        return cast(T, _replayed(own, key))
    return cast(T, _adopted(call(lambda: run(noting))))


def repeated(fn: Callable[P, T]) -> Callable[P, T]:
    """Marks a public call that `call` serves as it is."""

    @functools.wraps(fn)
    def surviving(*args: P.args, **kwargs: P.kwargs) -> T:
        return call(lambda: fn(*args, **kwargs))

    return surviving


def commit() -> None:
    """For an attempt that has changed things: if this raises, it undoes them."""
    own = job.current()
    if own.member and own.member.is_in_call and own.replacement is None:
        own.member.commit()


def restart_after_a_loss() -> None:
    """For a workflow that resumes from its own files, and whose ranks cannot change."""
    if own := member():
        own.hold(can_restart=True)


def view_number() -> int:
    """It changes whenever the ranks do."""
    own = job.current().member
    return own.view.number if own else 0


def has_had_joins() -> bool:
    own = job.current().member
    return own is not None and own.has_had_joins


def at_work(epoch: int, ids: Callable[[], Sequence[int]] | None) -> None:
    """Names the micro-batch in which this rank would die, or none."""
    if own := job.current().member:
        own.card.work = (
            f"the micro-batch of the samples {list(ids())} of epoch {epoch}" if ids else ""
        )


@contextlib.contextmanager
def plain_pass() -> Iterator[bool]:
    """Around a pass outside `epochs`, where nobody joins. True if a newcomer must skip it."""
    own = member()
    if own is None or (key := own.script.next_key()) is None:
        yield False
        return
    skips = False
    if own.is_replaying:
        if key.isdecimal():  # Without the job's state, it must not run the script to its end.
            own.await_for(lambda: own.script.loop_after(int(key)))
        skips = bool(int(own.await_for(lambda: own.folder.get(f"pass.{key}"))))
    with own.script.section(None):
        before = own.script.calls
        try:
            yield skips
        finally:
            own.folder.create(f"pass.{key}", b"%d" % (own.script.calls - before))


def _replayed(own: "Member", key: str) -> Any:
    return _adopted(pickle.loads(own.await_for(lambda: own.folder.get(f"result.{key}"))))


def _adopted(found: tuple[T, RandomState]) -> T:
    found[1].restore()
    return found[0]
