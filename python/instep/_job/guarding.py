"""Starts the guard with torch's default group, and stops it with that group."""

import functools
import os

import torch
import torch.distributed as dist

from instep import _core
from instep._job import joining, leaving, stores
from instep._support.errors import Error
from instep._torch import c10d, guard_hooks

_jobs: dict[int, _core.Group] = {}  # By process id, since a forked child has none.


@functools.cache
def enable() -> None:
    """Guards the groups that exist, and all later ones. Collective if there are any."""
    leaving.run_first(_stop)
    guard_hooks.observe_groups(_add_group, _stop)


def job() -> _core.Group | None:
    """The group through which the guard's ranks talk, while it runs."""
    return _jobs.get(os.getpid())


def _add_group(group: dist.ProcessGroup, job_ranks: list[int]) -> None:
    is_default = group is dist.GroupMember.WORLD
    if is_default:
        _start(group)
    if job() is not None:
        name = "default" if is_default else group.group_name
        torch.ops.instep_guard.add_group(group.boxed(), name, job_ranks)


def _start(world: dist.ProcessGroup) -> None:
    _stop()
    backend = dist.get_backend(world)
    if backend == "fake":  # Its other ranks do not exist.
        return
    store = _launchers_store() if backend == "mpi" else c10d.store_of(world)
    core = joining.join(
        dist.PrefixStore("guard", store),
        world.rank(),
        world.size(),
        name="default",
        timeout=c10d.timeout_of(world),
        needs_adapter=True,
        needs_network=False,
    )
    torch.ops.instep_guard.start(_core.handle_of(core))
    _jobs[os.getpid()] = core
    guard_hooks.install()


def _launchers_store() -> dist.Store:
    """torch's MPI backend has none."""
    launch = _core.read_launch()
    if launch is None or launch.size == 1:
        return dist.HashStore()
    if (store := stores.open_store(launch)) is None:
        raise Error("to guard the MPI backend, set MASTER_ADDR and MASTER_PORT on every rank")
    return store


def _stop() -> None:
    if _jobs.pop(os.getpid(), None) is not None:
        torch.ops.instep_guard.stop()
