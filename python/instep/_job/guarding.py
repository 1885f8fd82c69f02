"""Starts the guard with torch's default group, and stops it with that group."""

import functools

import torch
import torch.distributed as dist

from instep import _core
from instep._job import job, joining, stores
from instep._support.errors import Error
from instep._torch import c10d, guard_hooks


@functools.cache
def enable() -> None:
    """Guards the groups that exist, and all later ones. Collective if there are any."""
    guard_hooks.observe_groups(_add_group, lambda: job.current().stop_guard())


def _add_group(group: dist.ProcessGroup, job_ranks: list[int]) -> None:
    is_default = group is dist.GroupMember.WORLD
    if is_default:
        _start(group)
    if job.current().guard is not None:
        name = "default" if is_default else group.group_name
        torch.ops.instep_guard.add_group(group.boxed(), name, job_ranks)


def _start(world: dist.ProcessGroup) -> None:
    job.current().stop_guard()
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
    job.current().guard = core
    guard_hooks.install()


def _launchers_store() -> dist.Store:
    """torch's MPI backend has none."""
    launch = _core.read_launch()
    if launch is None or launch.size == 1:
        return dist.HashStore()
    if (store := stores.open_store(launch)) is None:
        raise Error("to guard the MPI backend, set MASTER_ADDR and MASTER_PORT on every rank")
    return store
