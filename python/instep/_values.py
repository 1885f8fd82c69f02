"""Collective calls on any picklable value."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

from instep._lookup import Group, team_of

T = TypeVar("T")


def barrier(*, group: Group = None) -> None:
    """Returns once every rank has called it."""
    team_of(group).core.barrier("barrier()")


def broadcast(value: T, *, root: int = 0, group: Group = None) -> T:
    """The root's `value`, on every rank."""
    return cast(T, team_of(group).broadcast("broadcast", value, root))


def gather(value: T, *, root: int = 0, group: Group = None) -> list[T] | None:
    """Every rank's `value` in rank order on `root`, and None elsewhere."""
    return team_of(group).gather("gather", value, root)


def all_gather(value: T, *, group: Group = None) -> list[T]:
    """Every rank's `value` in rank order, on every rank."""
    return team_of(group).all_gather("all_gather", value)


def scatter(values: Sequence[T] | None, *, root: int = 0, group: Group = None) -> T:
    """This rank's item of the root's `values`. The other ranks' `values` are ignored."""
    team = team_of(group)
    items: list[T] = []
    with team.together("scatter") as call:
        call.terms["root"] = root = team.check_rank(root)
        if team.rank == root:
            if values is None or isinstance(values, (str, bytes, Mapping)):
                raise TypeError(f"values must be a list on the root, not {type(values).__name__}")
            items = list(values)
            if len(items) != team.size:
                raise ValueError(f"values has {len(items)} items for {team.size} ranks")
    return cast(T, team.move("scatter", "scatter", root, items)[0])


def once(fn: Callable[[], T], *, per: str = "job", group: Group = None) -> T:
    """Runs `fn()` on one rank of the job, or of each host, and returns its value on all."""
    team = team_of(group)
    with team.together("once", per=per):
        if per not in ("job", "host"):
            raise ValueError(f'per must be "job" or "host", not {per!r}')
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    hosts = team.core.hosts if per == "host" else [list(range(team.size))]
    served = next(ranks for ranks in hosts if team.rank in ranks)
    with team.together("once"):
        value = fn() if team.rank == served[0] else None
    if len(hosts) == 1:
        return cast(T, team.broadcast("once", value))
    values = [value if rank in served[1:] else None for rank in range(team.size)]
    received = team.all_to_all("once", values)
    return cast(T, value if team.rank == served[0] else received[served[0]])
