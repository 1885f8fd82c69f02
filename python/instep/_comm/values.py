"""Collective calls on any picklable value."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

from instep._job.lookup import Group, communicator_of

T = TypeVar("T")


def barrier(*, group: Group = None) -> None:
    """Returns once every rank has called it."""
    communicator_of(group).core.barrier("barrier()")


def broadcast(value: T, *, root: int = 0, group: Group = None) -> T:
    """The root's `value`, on every rank."""
    return cast(T, communicator_of(group).broadcast("broadcast", value, root))


def gather(value: T, *, root: int = 0, group: Group = None) -> list[T] | None:
    """Every rank's `value` in rank order on `root`, and None elsewhere."""
    return communicator_of(group).gather("gather", value, root)


def all_gather(value: T, *, group: Group = None) -> list[T]:
    """Every rank's `value` in rank order, on every rank."""
    return communicator_of(group).all_gather("all_gather", value)


def scatter(values: Sequence[T] | None, *, root: int = 0, group: Group = None) -> T:
    """This rank's item of the root's `values`. The other ranks' `values` are ignored."""
    comm = communicator_of(group)
    items: list[T] = []
    with comm.agree("scatter") as call:
        call.terms["root"] = root = comm.check_rank(root)
        if comm.rank == root:
            if values is None or isinstance(values, (str, bytes, Mapping)):
                raise TypeError(f"values must be a list on the root, not {type(values).__name__}")
            items = list(values)
            if len(items) != comm.size:
                raise ValueError(f"values has {len(items)} items for {comm.size} ranks")
    return cast(T, comm.move("scatter", "scatter", root, items)[0])


def once(fn: Callable[[], T], *, per: str = "job", group: Group = None) -> T:
    """Runs `fn()` on one rank of the job, or of each host, and returns its value on all."""
    comm = communicator_of(group)
    with comm.agree("once", per=per):
        if per not in ("job", "host"):
            raise ValueError(f'per must be "job" or "host", not {per!r}')
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    hosts = comm.core.hosts if per == "host" else [list(range(comm.size))]
    served = next(ranks for ranks in hosts if comm.rank in ranks)
    with comm.agree("once"):
        value = fn() if comm.rank == served[0] else None
    if len(hosts) == 1:
        return cast(T, comm.broadcast("once", value))
    values = [value if rank in served[1:] else None for rank in range(comm.size)]
    received = comm.all_to_all("once", values)
    return cast(T, value if comm.rank == served[0] else received[served[0]])
