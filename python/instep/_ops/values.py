"""Collective calls on any picklable value."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

from instep import _core
from instep._comm.packing import Codec
from instep._job import surviving
from instep._job.lookup import Group, acting_alone, communicator_of
from instep._support import checks

T = TypeVar("T")


@surviving.repeated
def barrier(*, group: Group = None) -> None:
    """Returns once every rank has called it. Collective.

    Args:
        group: A torch process group; by default all ranks.

    Raises:
        instep.Error: A rank is lost, or makes another call.
    """
    communicator_of(group).core.barrier("barrier()")


def broadcast(value: T, *, root: int = 0, group: Group = None) -> T:
    """Gives every rank the root's value. Collective.

    Args:
        value: Anything that pickles. Only the root's is used.
        root: The rank of `group` that sends.
        group: A torch process group; by default all ranks.

    Returns:
        The root's value. Tensors in it arrive as copies on the CPU, without a graph. The root gets
        `value` itself, unless a tensor in it has a graph or is on another device.

    Raises:
        RemoteError: Another rank had a bad `root`, could not pickle or unpickle the value, or had
            no memory for it. That rank gets its own exception, and the group stays usable.
        MismatchError: The ranks name different roots.
    """
    sent: T = surviving.recorded(lambda: communicator_of(group).broadcast("broadcast", value, root))
    return sent


def gather(value: T, *, root: int = 0, group: Group = None) -> list[T] | None:
    """Collects every rank's value on the root. Collective.

    Args:
        value: Anything that pickles. Tensors in it arrive as copies on the CPU, without a graph.
        root: The rank of `group` that receives.
        group: A torch process group; by default all ranks.

    Returns:
        The values in rank order on `root`, and None elsewhere.

    Raises:
        RemoteError: Another rank had a bad `root`, could not pickle or unpickle a value, or had no
            memory for it. That rank gets its own exception, and the group stays usable.
        MismatchError: The ranks name different roots.
    """
    return communicator_of(group).gather("gather", value, root)


def all_gather(value: T, *, group: Group = None) -> list[T]:
    """Collects every rank's value on every rank. Collective.

    Args:
        value: Anything that pickles. Tensors in it arrive as copies on the CPU, without a graph.
        group: A torch process group; by default all ranks.

    Returns:
        The values in rank order.

    Raises:
        RemoteError: Another rank could not pickle or unpickle a value, or had no memory for it.
            That rank gets its own exception, and the group stays usable.
    """
    return communicator_of(group).all_gather("all_gather", value)


def scatter(values: Sequence[T] | None, *, root: int = 0, group: Group = None) -> T:
    """Deals the root's values out, one to each rank. Collective.

    Args:
        values: On the root, a picklable item for each rank. Ignored elsewhere.
        root: The rank of `group` that sends.
        group: A torch process group; by default all ranks.

    Returns:
        This rank's item. Tensors in it arrive as copies on the CPU, without a graph.

    Raises:
        TypeError, ValueError: `values` is no list with an item for each rank, or `root` is bad.
        RemoteError: Another rank had such an error, could not pickle or unpickle an item, or had
            no memory for it. The group stays usable.
        MismatchError: The ranks name different roots.
    """
    comm = communicator_of(group)

    def prepare() -> tuple[list[T], int, str]:
        sender, items = comm.check_root(root), []
        if comm.rank == sender:
            if values is None or isinstance(values, (str, bytes, Mapping)):
                raise TypeError(f"values must be a list on the root, not {type(values).__name__}")
            items = list(values)
            if len(items) != comm.size:
                raise ValueError(f"values has {len(items)} items for {comm.size} ranks")
        return items, sender, f"root={sender}"

    return cast(T, comm.exchange("scatter", "scatter", prepare)[0])


def once(fn: Callable[[], T], *, per: str = "job", group: Group = None) -> T:
    """Runs `fn()` on one rank while the others wait, however long it takes. Collective.

    Args:
        fn: Takes no arguments, and returns anything that pickles. Inside it instep's calls act
            alone, as in a plain process; it makes no call of `torch.distributed`.
        per: "job" runs it on rank 0; "host" on the lowest rank of each host.
        group: A torch process group; by default all ranks.

    Returns:
        `fn`'s value, as from `broadcast`; with per="host", that of this rank's host.

    Raises:
        TypeError, ValueError: `fn` or `per` is bad.
        RemoteError: `fn` raised on another rank, which gets that exception itself. The group stays
            usable.
    """
    if per == "job" and callable(fn):
        return surviving.once(lambda work: _once(work, per, group), fn)
    return surviving.call(lambda: _once(fn, per, group))


def _once(fn: Callable[[], T], per: str, group: Group) -> T:
    comm = communicator_of(group)
    with comm.agree("once", per=per):
        checks.choice("per", per, ("job", "host"))
        checks.function("fn", fn)
    codec = Codec(keeps_own=True)

    def work() -> T:
        with acting_alone(comm):
            return fn()

    _core.once(comm.core, per == "host", work, codec)
    return cast(T, codec.values[0])
