"""Finds the communicator for `group=`: torch's group, the launcher's ranks, or this process."""

import os
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils.data import get_worker_info

from instep import _core
from instep._comm.communicator import Communicator
from instep._job import joining, leaving
from instep._job import launch as _launch
from instep._support.errors import Error
from instep._torch import adapter

Group = dist.ProcessGroup | None

timeout: float | None = None  # Of instep.init().

_communicators: "weakref.WeakKeyDictionary[dist.ProcessGroup, Communicator]" = (
    weakref.WeakKeyDictionary()
)
_launched: Communicator | None = None
_alone: dict[int, Communicator] = {}  # By process id, since a forked child needs its own.


def communicator_of(group: Group) -> Communicator:
    """Collective the first time that it sees a group; after that a look-up."""
    if get_worker_info() is not None:
        raise Error(
            "a DataLoader worker cannot make collective calls; make this one in the main process"
        )
    group = checked(group)
    if group is None:
        return launched_communicator()
    comm = _communicators.get(group)
    if comm is None:
        comm = _communicators[group] = Communicator(_backend_group(group) or _join_beside(group))
    return comm


def checked(group: Group) -> Group:
    """The torch group that `group=` means; None if torch has none."""
    if group is None:
        return c10d.GroupMember.WORLD
    if isinstance(group, dist.ProcessGroup):
        return group
    if isinstance(group, int) and group == c10d.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of `group`")
    raise TypeError(f"group must be a torch process group, not {type(group).__name__}")


def position(group: Group) -> tuple[int, int]:
    """This rank and the number of ranks, without any communication."""
    if (known := checked(group)) is not None:
        return known.rank(), known.size()
    launch = _core.read_launch()
    return (0, 1) if launch is None else (launch.rank, launch.size)


def existing_world() -> _core.Group | None:
    world = c10d.GroupMember.WORLD
    if world is None:
        return None
    return _communicators[world].core if world in _communicators else _backend_group(world)


def launched_communicator() -> Communicator:
    global _launched
    if _launched is not None:
        return _launched
    launch = _core.read_launch()
    if launch is None or launch.size == 1:
        if os.getpid() not in _alone:
            _alone[os.getpid()] = Communicator(_core.join_by_launcher())
        return _alone[os.getpid()]
    if address := _launch.master_address(launch):
        store = dist.PrefixStore("private", _launch.open_store(launch, *address, timeout))
        _launched = Communicator(joining.join(store, launch.rank, launch.size, name="default"))
    else:
        _launched = Communicator(_core.join_by_launcher())
        leaving.watch_child()
    return _launched


def _backend_group(group: dist.ProcessGroup) -> _core.Group | None:
    """Sharing the backend's own group lets its calls be checked against instep's."""
    if not adapter.is_loaded() or joining.CPU not in group._device_types:
        return None
    pointer = torch.ops.instep.group_of(group.boxed())
    return _core.Group.at(pointer) if pointer else None


def _join_beside(group: dist.ProcessGroup) -> _core.Group:
    store = c10d._get_process_group_store(group)
    if group is c10d.GroupMember.WORLD:
        return joining.join(store, group.rank(), group.size(), name="default")
    return joining.join(
        store,
        group.rank(),
        group.size(),
        name=group.group_name,
        job_ranks=dist.get_process_group_ranks(group),
        world=existing_world(),
    )


def limit_backend(group: dist.ProcessGroup, limit: timedelta) -> None:
    """Gives torch's own calls a new timeout, if instep carries them."""
    if _backend_group(group) is not None:
        torch.ops.instep.set_timeout(group.boxed(), round(limit.total_seconds() * 1000))
