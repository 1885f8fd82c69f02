"""Shows the guard what bypasses torch's dispatcher: groups' lives, layers, graphs and waits."""

import contextlib
import functools
import os
import re
import weakref
from collections.abc import Callable, Collection
from datetime import timedelta
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from instep._torch.c10d import has_device_backend
from instep._torch.patching import after_import, wrap, wrap_by_name

Ranks = dict[int, int]

_ops = torch.ops.instep_guard
_graph_calls: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module)\b\.?")


class _ObservedGroups(dict[Any, Ranks]):
    """Stands in for torch's table of each group's ranks, which every way to make a group fills."""

    on_group: Callable[[dist.ProcessGroup], None]
    on_removal: Callable[[dist.ProcessGroup], None]
    on_end: Callable[[], None]

    def __setitem__(self, group: Any, ranks: Ranks) -> None:
        super().__setitem__(group, ranks)
        if _is_plain(group):
            self.on_group(group)

    def __delitem__(self, group: Any) -> None:
        super().__delitem__(group)
        if _is_plain(group):
            self.on_removal(group)

    def clear(self) -> None:
        self.on_end()
        super().clear()


def _is_plain(group: Any) -> TypeGuard[dist.ProcessGroup]:
    """A subclass has methods of its own, and a rank outside a group gets a number for it."""
    return type(group) is dist.ProcessGroup


def observe_groups(
    on_group: Callable[[dist.ProcessGroup], None],
    on_removal: Callable[[dist.ProcessGroup], None],
    on_end: Callable[[], None],
) -> None:
    """`on_end` runs when the default group is destroyed, and with it all others."""
    observed = _ObservedGroups(c10d._pg_group_ranks)
    observed.on_group, observed.on_removal, observed.on_end = on_group, on_removal, on_end
    c10d._pg_group_ranks = observed


def groups() -> list[dist.ProcessGroup]:
    """Oldest first."""
    return list(filter(_is_plain, c10d._pg_group_ranks))


def add_group(group: dist.ProcessGroup, name: str) -> None:
    ranks = c10d._pg_group_ranks[group]
    backends = [group._get_backend(device) for device in group._device_types]
    in_order = sorted(ranks, key=ranks.__getitem__)
    apart = group.bound_device_id is None and any(map(connects_lazily, backends))
    _ops.add_group(group.boxed(), name, in_order, apart)
    for backend in (each for each in backends if each.name() != "gloo"):
        # The newer NCCL backend's watchdog ends the process at a network error, and names nobody.
        with contextlib.suppress(AttributeError, RuntimeError):
            backend.register_abort_hook(id(_ops), lambda: _ops.await_verdict())  # type: ignore[attr-defined]


def connects_lazily(backend: Any) -> bool:
    """Without a bound device, the older NCCL backend has other communicators for batches."""
    return type(backend).__name__ == "ProcessGroupNCCL"


def observe_founding(is_watched: Callable[[Collection[str]], bool]) -> None:
    """`is_watched` gets the names of a new subgroup's backends."""

    def found(make: Callable[..., Any], given: dict[str, Any]) -> Any:
        ranks = given["global_ranks_in_group"]
        if len(ranks) < 2 or given["group_rank"] is None:
            return make(**given)
        names = set(c10d.BackendConfig(given["backend"]).get_device_backend_map().values())
        if not is_watched(names):
            return make(**given)
        milliseconds = round(given["timeout"].total_seconds() * 1000)
        connects = given["device_id"] is not None or any(map(_connects_at_once, names))
        try:
            _ops.begin_founding(given["group_name"], ranks, milliseconds, connects)
            return make(**given)
        finally:
            _ops.end_founding()

    wrap_by_name(c10d, "_new_process_group_helper", found)


def _connects_at_once(backend: str) -> bool:
    if backend == "gloo":
        return os.environ.get("TORCH_GLOO_LAZY_INIT", "0").lower() in ("0", "n", "no", "f", "false")
    default = "1" if torch.__version__ >= "2.15" else "0"
    is_newer = (os.environ.get("TORCH_DIST_USE_NCCL2") or default) == "1"
    return backend == "nccl2" or (backend == "nccl" and is_newer)


@functools.cache
def observe_layers() -> None:
    """FSDP2's calls for two layers of one size are alike in all else."""

    def for_layer(method: Callable[..., Any], unit: Any, *args: Any, **kwargs: Any) -> Any:
        outer = _ops.exchange_subject(_WRAPPERS.sub("", unit._module_fqn or "").rstrip("."))
        try:
            return method(unit, *args, **kwargs)
        finally:
            _ops.exchange_subject(outer)

    def patch(module: ModuleType) -> None:
        for name in ("unshard", "post_backward"):
            wrap(module.FSDPParamGroup, name, for_layer)

    after_import("torch.distributed.fsdp._fully_shard._fsdp_param_group", patch)


@functools.cache
def observe_devices() -> torch.library.Library:
    """The result holds an operator's kernel, and so must last."""
    wrap(dist.ProcessGroup, "_start_coalescing", _start_coalescing)
    wrap(dist.ProcessGroup, "_end_coalescing", _end_coalescing)
    wrap(c10d, "_add_ephemeral_timeout_for_all_pgs", _extend_timeouts)
    for owner in (torch.accelerator, torch.cuda, torch.cuda.Stream, torch.cuda.Event):
        wrap(owner, "synchronize", _synchronize)
    for module, name in (
        (torch.cuda, "CUDAGraph"),
        (torch.xpu, "XPUGraph"),
        (torch.accelerator, "Graph"),
    ):
        if hasattr(module, name):
            observe_graphs(getattr(module, name))
    library = torch.library.Library("instep_guard", "IMPL")
    library.impl("dump", _dump_flight_recorder, "CompositeImplicitAutograd")
    return library


def _dump_flight_recorder() -> None:
    """To the file that torch's watchdog would have written, had the guard not come first."""
    if (dump := _flight_recorder()) is None or os.environ.get("TORCH_NCCL_DUMP_ON_TIMEOUT") == "0":
        return
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    names = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
    prefix = next(filter(None, map(os.environ.get, names)), f"{cache}/torch/comm_lib_trace_rank_")
    file = Path(f"{prefix}{dist.get_rank()}")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(dump())


def _flight_recorder() -> Callable[[], bytes] | None:
    """The older NCCL backend has its own. Newer torch keeps one for each other backend."""
    private: Any = torch._C._distributed_c10d
    for group in list(getattr(c10d._world, "pg_flight_recorder_hooks", ())):
        for device in group._device_types:
            backend = group._get_backend(device)
            if has_device_backend(group, device) and not connects_lazily(backend):
                return functools.partial(private._dump_fr_trace, backend=backend.name())
    return getattr(private, "_dump_nccl_trace", None)


def observe_graphs(kind: type) -> None:
    wrap(kind, "capture_begin", _capture_begin)
    # Newer torch ends a capture in two steps, which a program may also call itself.
    for name in ("capture_end", "capture_end_pre"):
        if hasattr(kind, name):
            wrap(kind, name, _capture_end)
    wrap(kind, "replay", _replay)


def _start_coalescing(start: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    start(group, *args, **kwargs)
    if type(group) is dist.ProcessGroup:
        _ops.begin_coalescing(group.boxed())


def _end_coalescing(end: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    if type(group) is not dist.ProcessGroup:
        return end(group, *args, **kwargs)
    work = None
    try:
        work = end(group, *args, **kwargs)
    finally:
        guarded = _ops.end_coalescing(group.boxed(), None if work is None else work.boxed())
    return None if guarded is None else dist.Work.unbox(guarded)


def _extend_timeouts(extend: Callable[[timedelta], None], timeout: timedelta) -> None:
    extend(timeout)
    _ops.extend_timeouts(round(timeout.total_seconds() * 1000))


def _synchronize(synchronize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    _ops.begin_synchronize()
    try:
        synchronize(*args, **kwargs)
    finally:
        _ops.end_synchronize()


def _capture_begin(begin: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    _ops.begin_capture()
    try:
        begin(*args, **kwargs)
    except BaseException:
        _ops.end_capture()
        raise
    _graph_calls.pop(args[0], None)


def _capture_end(end: Callable[..., None], graph: Any) -> None:
    try:
        end(graph)
    finally:
        if (calls := _ops.end_capture()) is not None:
            _graph_calls[graph] = calls


def _replay(replay: Callable[..., None], graph: Any) -> None:
    if (calls := _graph_calls.get(graph)) is None:
        return replay(graph)
    _ops.begin_replay(calls)
    try:
        replay(graph)
    finally:
        _ops.end_replay(calls)
