"""Finds the communicator for `group=`: torch's group, the launcher's ranks, or this process."""

import contextlib

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from instep import _core
from instep._comm.communicator import Communicator
from instep._job import callbacks, job, joining, stores
from instep._support.errors import Error
from instep._torch import adapter, c10d

Group = dist.ProcessGroup | None


def communicator_of(group: Group) -> Communicator:
    """Collective the first time that it sees a group; after that a look-up."""
    if get_worker_info() is not None:
        raise Error(
            "a DataLoader worker cannot make collective calls; make this one in the main process"
        )
    callbacks.require_allowed(is_insteps=True)
    return communicator_for(group)


def communicator_for(group: Group) -> Communicator:
    """Without asking whether a collective call is allowed here."""
    group, own = checked(group), job.current()
    if own.replacement is not None:
        return own.replacement
    if group is None:
        return launched_communicator()
    if group not in own.communicators:
        own.communicators[group] = Communicator(backend_group(group) or _join_beside(group), group)
    return own.communicators[group]


def acting_alone(comm: Communicator | None) -> contextlib.AbstractContextManager[None]:
    """Local. In the block, which runs a callback, instep's calls act as in a plain process."""
    own = job.current()
    if own.alone is None:
        comm = comm or communicator_for(None)
        own.alone = Communicator(
            joining.join(
                dist.HashStore(), 0, 1, name="alone", job_ranks=[comm.rank], world=comm.core
            )
        )
    return own.replaced_by(own.alone)


def checked(group: Group) -> Group:
    """The torch group that `group=` means; None if torch has none."""
    if group is None:
        return dist.GroupMember.WORLD
    if isinstance(group, dist.ProcessGroup):
        return group
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of `group`")
    raise TypeError(f"group must be a torch process group, not {type(group).__name__}")


def position(group: Group) -> tuple[int, int]:
    """This rank and the number of ranks among which work is dealt, without any communication."""
    comm, member = job.current().replacement, job.current().member
    if comm is None and member and member.is_replaying:
        return 0, 1
    return position_in_job(group) if comm is None else (comm.rank, comm.size)


def position_in_job(group: Group) -> tuple[int, int]:
    if (member := job.current().member) and not member.is_admitted:
        return len(member.view.members), len(member.view.members) + 1  # So never rank 0.
    if (known := checked(group)) is not None:
        return known.rank(), known.size()
    launch = _core.read_launch()
    return (0, 1) if launch is None else (launch.rank, launch.size)


def calls_made(group: Group) -> int:
    """Local. Grows with each collective in `group`; stays 0 while this process is on its own."""
    known, own = checked(group), job.current()
    if own.replacement or own.member or (known is not None and known.size() == 1):
        return 0
    comm = own.launched if known is None else own.communicators.get(known)
    return (comm.calls_made if comm else 0) + (0 if known is None else c10d.calls_made(known))


def existing_world() -> _core.Group | None:
    world = dist.GroupMember.WORLD
    if world is None:
        return None
    comm = job.current().communicators.get(world)
    return backend_group(world) if comm is None else comm.core


def launched_communicator() -> Communicator:
    own = job.current()
    if own.launched is not None:
        return own.launched
    launch = _core.read_launch()
    if launch is None or launch.size == 1:
        own.plain = own.plain or Communicator(_core.join_by_launcher())
        return own.plain
    if (store := stores.open_store(launch)) is not None:
        store = dist.PrefixStore("private", store)
        own.launched = Communicator(joining.join(store, launch.rank, launch.size, name="default"))
    else:
        own.launched = Communicator(_core.join_by_launcher())
        own.leave_at_exit()
    return own.launched


def backend_group(group: dist.ProcessGroup) -> _core.Group | None:
    """The core's group, if instep is the backend. Sharing it has both kinds of call checked."""
    if not adapter.is_loaded() or c10d.cpu_backend(group) is None:
        return None
    handle = torch.ops.instep.group_of(group.boxed())
    return None if handle is None else _core.group_with(handle)


def _join_beside(group: dist.ProcessGroup) -> _core.Group:
    store = c10d.store_of(group)
    if group is dist.GroupMember.WORLD:
        return joining.join(store, group.rank(), group.size(), name="default")
    return joining.join(
        store,
        group.rank(),
        group.size(),
        name=group.group_name,
        job_ranks=dist.get_process_group_ranks(group),
        world=existing_world(),
    )
