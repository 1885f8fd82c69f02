"""Mends torch's ways with a group that has instep's backend beside NCCL or its like."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as private

from instep._torch import c10d
from instep._torch.patching import wrap, wrap_by_name

_Type = dist.ProcessGroup.BackendType
_inherits: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


@functools.cache
def keep_custom_backends_apart() -> None:
    """A group keeps one backend of each type, and instep's shares its type with "nccl-legacy"."""

    def register(
        original: Callable[..., None],
        group: Any,
        device: Any,
        backend_type: Any,
        backend: Any = None,
    ) -> None:
        names = c10d.backend_names(group)
        own = None if backend is None else backend.name()
        known = names and own not in names and c10d.BACKEND in {own, *names}
        if not known or backend_type != _Type.CUSTOM:
            return original(group, device, backend_type, backend)
        original(group, device, _Type.MPI, backend)  # No code casts a backend of that type.
        if own != c10d.BACKEND:
            group._set_default_backend(_Type.MPI)

    wrap(dist.ProcessGroup, "_register_backend", register)


@functools.cache
def stand_in_for_nccl(bound: Callable[[], torch.device | None]) -> None:
    """While `bound()` gives a device, the default group is a mixed one that is bound to it."""

    def is_mixed(group: Any) -> bool:
        device = bound()
        return (
            device is not None
            and type(group) is dist.ProcessGroup
            and c10d.has_device_backend(group, device)
            and c10d.BACKEND in c10d.backend_names(group)
        )

    def barrier(original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        """torch would give it to the bound device's backend, which checks nothing."""
        for options in (*args, *kwargs.values()):
            if isinstance(options, dist.BarrierOptions) and is_mixed(group):
                options.device = c10d.CPU
        return original(group, *args, **kwargs)

    def get_backend(original: Callable[..., str], group: Any = None) -> str:
        """Libraries compare it with "nccl" to choose their fast paths."""
        name, device = original(group), bound()
        if device is None or not is_mixed(group or dist.GroupMember.WORLD):
            return name
        return dist.Backend(dict(each.split(":") for each in name.split(","))[device.type])

    def split_source(original: Callable[..., Any], group: Any, *rest: Any) -> Any:
        """A split would wait in NCCL, unwatched, even for ranks that are not in the new group."""
        return None if is_mixed(group) else original(group, *rest)

    wrap(dist.ProcessGroup, "barrier", barrier)
    wrap(private, "_get_split_source", split_source)
    wrap(private, "get_backend", get_backend)
    dist.get_backend = private.get_backend


@functools.cache
def supply_timeouts(default: Callable[[], timedelta | None]) -> None:
    """From now on a new group without a timeout of its own gets `default()`, if there is one."""

    def new_group(make: Callable[..., Any], given: dict[str, Any]) -> Any:
        inherits = given["timeout"] is None
        group = make(**{**given, "timeout": default() if inherits else given["timeout"]})
        if isinstance(group, dist.ProcessGroup):
            _inherits[group] = inherits
        return group

    wrap_by_name(private, "_new_group_with_tag", new_group)


def set_inherited_timeouts(timeout: timedelta) -> None:
    """Of all backends but instep's, in the groups that have no timeout of their own."""
    defaults = (dist.default_pg_timeout, private.default_pg_nccl_timeout)  # type: ignore[attr-defined]
    for group in c10d.all_groups():
        if type(group) is not dist.ProcessGroup:
            continue
        is_default = group is dist.GroupMember.WORLD or c10d.timeout_of(group) in defaults
        if not _inherits.setdefault(group, is_default):
            continue
        for backend in map(group._get_backend, group._device_types):
            # The second is its name in older torch.
            setter = getattr(backend, "set_timeout", getattr(backend, "_set_default_timeout", None))
            if setter is not None and backend.name() != c10d.BACKEND:
                with contextlib.suppress(RuntimeError):  # It has no timeout.
                    setter(timeout)
