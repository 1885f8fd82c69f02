"""Starts the guard with torch's default group, and stops it with that group."""

import dataclasses
import functools
import weakref
from collections.abc import Collection

import torch
import torch.distributed as dist

from instep import _core
from instep._job import backend, job, joining, stores
from instep._support.errors import Error
from instep._torch import c10d, guard_hooks


@dataclasses.dataclass
class _Choice:
    all_backends: bool = False
    """It holds for this process's later jobs too. Otherwise only `init()` guards, and only Gloo."""
    decided: "weakref.WeakSet[dist.ProcessGroup]" = dataclasses.field(
        default_factory=weakref.WeakSet
    )
    """The default groups for which `init()` has been called."""


_choice = _Choice()


def enable() -> None:
    """Guards all groups that exist, and all later ones. Collective if there are any."""
    _observe()
    if _choice.all_backends and job.current().guard is not None:
        return
    _choice.all_backends = True
    _start()


def choose(guard: bool | None) -> None:
    """Collective, unless it changes nothing. As `init()`'s argument."""
    world = dist.GroupMember.WORLD
    assert world is not None
    is_first = world not in _choice.decided
    _choice.decided.add(world)
    if guard:
        enable()
    elif guard is not None:
        _choice.all_backends = False
        job.current().stop_guard()
    elif is_first and job.current().guard is None and _may_need_one(world):
        _observe()
        _start()


def _may_need_one(world: dist.ProcessGroup) -> bool:
    """Also where no group has Gloo yet: only now are all ranks sure to be there."""
    return world.size() > 1 and dist.get_backend(world) != "mpi" and not backend.replaces_gloo()


@functools.cache
def _observe() -> None:
    guard_hooks.observe_groups(_on_group, _on_removal, lambda: job.current().stop_guard())
    guard_hooks.observe_founding(_watches_founding)


def _on_group(group: dist.ProcessGroup) -> None:
    if group is not dist.GroupMember.WORLD:
        _add(group)
    elif _choice.all_backends:
        _start()


def _add(group: dist.ProcessGroup) -> None:
    if job.current().guard is None:
        return
    if _choice.all_backends or "gloo" in c10d.backend_names(group):
        guard_hooks.observe_layers()
        name = "default" if group is dist.GroupMember.WORLD else group.group_name
        guard_hooks.add_group(group, name)


def _on_removal(group: dist.ProcessGroup) -> None:
    if job.current().guard is not None:
        torch.ops.instep_guard.remove_group(group.boxed())


def _watches_founding(backends: Collection[str]) -> bool:
    """instep's backend watches its own."""
    has_gloo = "gloo" in backends
    if c10d.BACKEND in backends or (has_gloo and backend.replaces_gloo()):
        return False
    return job.current().guard is not None and (has_gloo or _choice.all_backends)


def _start() -> None:
    job.current().stop_guard()
    world, groups = dist.GroupMember.WORLD, guard_hooks.groups()
    if world is None or world not in groups or job.current().member:
        return
    name = dist.get_backend(world)
    if name == "fake":  # Its other ranks do not exist.
        return
    store = _launchers_store() if name == "mpi" else c10d.store_of(world)
    core = joining.join(
        dist.PrefixStore("guard", store),
        world.rank(),
        world.size(),
        name="default",
        timeout=c10d.timeout_of(world),
        needs_adapter=True,
        needs_network=False,
    )
    torch.ops.instep_guard.start(_core.handle_of(core), _choice.all_backends)
    job.current().guard = core
    if _choice.all_backends:
        guard_hooks.observe_devices()
    for group in groups:
        _add(group)


def _launchers_store() -> dist.Store:
    """torch's MPI backend has none."""
    launch = _core.read_launch()
    if launch is None or launch.size == 1:
        return dist.HashStore()
    if (store := stores.open_store(launch)) is None:
        raise Error("to guard the MPI backend, set MASTER_ADDR and MASTER_PORT on every rank")
    return store
