"""The private parts of torch.distributed that instep uses."""

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

CPU = torch.device("cpu")
BACKEND = "instep"
_COLLECTIVE = re.compile(r"_?(all|broadcast|reduce|gather|scatter|(monitored_)?barrier|send|recv)")
_LOADS_BACKENDS_LAZILY = hasattr(dist.Backend, "_ensure_backend_registered")  # Not older torch.


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return c10d._get_process_group_store(group)


def cpu_backend(group: dist.ProcessGroup) -> Any:
    """What carries the group's CPU tensors; None if nothing does."""
    return group._get_backend(CPU) if CPU in group._device_types else None


def has_device_backend(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether the group's backend for `device` keeps tensors there, whatever its name."""
    kind = torch.device(device.type)
    if kind == CPU or kind not in group._device_types:
        return False
    bound = group.bound_device_id
    if bound is not None and device.index not in (None, bound.index):  # NCCL would refuse.
        return False
    backend = group._get_backend(kind)
    return backend is not cpu_backend(group) and backend.name() not in ("gloo", BACKEND)


def backend_names(group: dist.ProcessGroup) -> set[str]:
    return {group._get_backend(device).name() for device in group._device_types}


def all_gather_into(
    whole: torch.Tensor, own: torch.Tensor, group: dist.ProcessGroup | None
) -> None:
    """Newer torch has renamed it, and warns of the old name."""
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(whole, own, group=group)


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """That of the first backend that shows one, or else torch's default."""
    for device in group._device_types:
        with contextlib.suppress(AttributeError, RuntimeError):
            return group._get_backend(device).options._timeout  # type: ignore[no-any-return]
    return dist.default_pg_timeout


def calls_made(group: dist.ProcessGroup) -> int:
    """Grows with each collective, on the backends that count them."""
    total = 0
    for device in group._device_types:
        with contextlib.suppress(RuntimeError):
            total += group._get_backend(device)._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return total


def all_groups() -> list[dist.ProcessGroup]:
    return list(c10d._world.pg_map)


def abort_device_backends(group: dist.ProcessGroup) -> None:
    """After a failure. NCCL's kernels would wait for ever, and so would the device's reads."""
    for device in group._device_types:
        if has_device_backend(group, device):
            group._get_backend(device).abort()


def drop_default_group() -> None:
    """With all others, whether or not they have failed."""
    if dist.is_initialized():
        for group in all_groups():
            abort_device_backends(group)
        dist.destroy_process_group()


def before_collectives(check: Callable[[], None]) -> None:
    """From now on, each collective or message of torch.distributed calls `check` first."""

    def checked(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            check()
            return method(*args, **kwargs)

        return call

    for name in filter(_COLLECTIVE.match, list(vars(dist.ProcessGroup))):
        setattr(dist.ProcessGroup, name, checked(getattr(dist.ProcessGroup, name)))


def gloo_group(
    store: dist.Store, rank: int, size: int, address: str, timeout: timedelta
) -> dist.ProcessGroup:
    """A real Gloo group on `address`, which torch's list of groups does not know.

    It connects two ranks when they first exchange data.
    """
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address, lazy_init=True)]
    options._timeout = timeout
    options._threads = 2  # So that a transfer starts while the one before it ends.
    gloo = dist.ProcessGroupGloo(store, rank, size, options)
    group = dist.ProcessGroup(store, rank, size)
    group._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, gloo)
    return group


def is_registered() -> bool:
    return BACKEND.upper() in dist.Backend._plugins


def replace_gloo(create: Callable[..., Any]) -> None:
    if "GLOO" in dist.Backend._plugins or _LOADS_BACKENDS_LAZILY:
        dist.Backend._plugins["GLOO"] = dist.Backend._BackendPlugin(create, True)
        # DDP's logger casts a backend of Gloo's type to Gloo's class, unchecked.
        dist.Backend.backend_type_map["gloo"] = dist.ProcessGroup.BackendType.CUSTOM
        return

    # Older torch makes Gloo groups itself, without looking for a plugin.
    make_group = c10d._new_process_group_helper

    @functools.wraps(make_group)
    def make_renamed_group(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(make_group).bind(*args, **kwargs)
        call.arguments["backend"] = re.sub(r"\bgloo\b", BACKEND, call.arguments["backend"])
        return make_group(*call.args, **call.kwargs)

    c10d._new_process_group_helper = make_renamed_group
    dist.Backend.default_device_backend_map["cpu"] = BACKEND


def supply_default_backend() -> None:
    """DDP asks a group's default backend for buckets. Older torch gives "cpu:instep" none."""
    if _LOADS_BACKENDS_LAZILY:
        return
    make_group = c10d._new_process_group_helper

    @functools.wraps(make_group)
    def make_group_with_default(*args: Any, **kwargs: Any) -> Any:
        group, store = make_group(*args, **kwargs)
        if (
            isinstance(group, dist.ProcessGroup)  # Not so on a rank outside it.
            and group._device_types == [CPU]
            and cpu_backend(group).name() == BACKEND
        ):
            group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        return group, store

    c10d._new_process_group_helper = make_group_with_default


def skip_flight_recorder() -> None:
    """From torch 2.15 it adds half to a small call's time. instep names late ranks itself."""
    if "TORCH_FR_BUFFER_SIZE" not in os.environ:
        getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add(BACKEND)


def let_ddp_allocate_from_backend() -> None:
    """The variable would change NCCL's buckets too, so it is left alone where there is a GPU."""
    if not torch.cuda.device_count():
        os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")


@functools.cache
def skip_debug_wrapper() -> None:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL puts a check over Gloo before each call. instep's backend
    checks more, and a rank that waits in Gloo's check would be beyond its watch."""
    wrap = c10d._create_process_group_wrapper

    @functools.wraps(wrap)
    def wrap_others(wrapped_pg: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapped_pg if wrapped_pg.name() == BACKEND else wrap(wrapped_pg, *args, **kwargs)

    c10d._create_process_group_wrapper = wrap_others  # type: ignore[assignment]
