"""Makes instep a torch.distributed backend."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from instep import _core
from instep._job import job, joining, lookup
from instep._torch import c10d, mixed_groups

FOR_EVER = timedelta(days=3650)  # torch has no way to say "no timeout".
_LONGEST_FOR_OTHERS = timedelta(days=24)  # Gloo counts milliseconds in 32 bits.

_replaces_gloo = False
_timed_worlds: "weakref.WeakSet[Any]" = weakref.WeakSet()  # A later job does not inherit.


def register() -> None:
    if not c10d.is_registered():
        dist.Backend.register_backend(
            c10d.BACKEND, _create, extended_api=True, devices=["cpu", "cuda"]
        )
        c10d.supply_default_backend()
        c10d.skip_flight_recorder()


def replace_gloo() -> None:
    global _replaces_gloo
    register()
    c10d.replace_gloo(_create)
    _replaces_gloo = True


def replaces_gloo() -> bool:
    return _replaces_gloo


@contextlib.contextmanager
def adopting(core: _core.Group, device: torch.device | None) -> Iterator[None]:
    """The default group that is made in the block takes these ranks, which have already joined.

    Its barriers and its subgroups' wait for `device`, as those of that device's backend would.
    """
    own = job.current()
    own.joined, own.device = core, device
    if device is not None:
        mixed_groups.stand_in_for_nccl(_bound_device)
    try:
        yield
    finally:
        own.joined = None


def _bound_device() -> torch.device | None:
    return job.current().device


def _timeout_for_others() -> timedelta | None:
    """None leaves it to torch. NCCL's watchdog is all that ends a hardware fault."""
    world = dist.GroupMember.WORLD
    timeout = (job.current().timeout if world in _timed_worlds else None) or FOR_EVER
    return None if timeout == FOR_EVER else min(timeout, _LONGEST_FOR_OTHERS)


def set_default_timeout(timeout: timedelta) -> None:
    """For the default group and all others without a timeout of their own, also later ones."""
    own = job.current()
    if timeout != FOR_EVER or _timeout_for_others() is not None:
        mixed_groups.set_inherited_timeouts(min(timeout, _LONGEST_FOR_OTHERS))
    own.timeout = timeout
    _timed_worlds.add(dist.GroupMember.WORLD)
    mixed_groups.supply_timeouts(_timeout_for_others)
    for group in c10d.all_groups():
        core = lookup.backend_group(group)
        if core is not None and _core.handle_of(core) not in own.own_timeouts:
            torch.ops.instep.set_timeout(group.boxed(), _milliseconds(timeout))


def _milliseconds(timeout: timedelta) -> int:
    return round(timeout.total_seconds() * 1000)


def _create(options: Any, _backend_options: object) -> Any:
    c10d.skip_debug_wrapper()
    mixed_groups.keep_custom_backends_apart()
    c10d.let_ddp_allocate_from_backend()
    job_ranks, own = options.global_ranks_in_group, job.current()
    if not job_ranks:  # These may be left from an earlier job in this process.
        own.timeout, own.device = None, None if own.joined is None else own.device
    holder = dist.ProcessGroup(options.store, options.group_rank, options.group_size)
    _join(holder, options.group_id, job_ranks, options.timeout)
    return c10d.cpu_backend(holder)


def _join(
    holder: dist.ProcessGroup, name: str, job_ranks: Sequence[int], timeout: timedelta
) -> None:
    """Puts a backend into `holder`, which has the members' store. `job_ranks` is for a subgroup."""
    own, is_subgroup = job.current(), bool(job_ranks) and dist.is_initialized()
    # torch puts its own default in the place of a timeout that is left out.
    inherits = not is_subgroup or timeout in (dist.default_pg_timeout, own.timeout)
    if inherits and own.timeout is not None:
        timeout = own.timeout
    group, own.joined = own.joined, None
    if group is None:
        group = joining.join(
            holder.get_group_store(),
            holder.rank(),
            holder.size(),
            name=name if is_subgroup else "default",
            job_ranks=job_ranks,
            world=lookup.existing_world() if is_subgroup else None,
            timeout=timeout,
            needs_adapter=True,
        )
    if not inherits:
        own.own_timeouts.add(_core.handle_of(group))
    _implement_join()
    torch.ops.instep.install_backend(holder.boxed(), _core.handle_of(group), _milliseconds(timeout))
    if own.device is not None:
        torch.ops.instep.await_in_barriers(holder.boxed(), own.device)


@functools.cache
def _implement_join() -> torch.library.Library:
    """The operator through which the adapter splits a group. It lasts as long as the result."""

    def join(holder: Any, name: str, job_ranks: list[int], milliseconds: int) -> None:
        timeout = timedelta(milliseconds=milliseconds)
        _join(dist.ProcessGroup.unbox(holder), name, job_ranks, timeout)

    library = torch.library.Library("instep", "IMPL")
    library.impl("join", join, "CompositeImplicitAutograd")
    return library
