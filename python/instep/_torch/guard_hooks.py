"""Shows the guard what bypasses torch's dispatcher: groups' lives, batches, graphs and waits."""

import functools
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

Ranks = dict[int, int]

_ops = torch.ops.instep_guard
_graph_calls: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class _ObservedGroups(dict[Any, Ranks]):
    """Stands in for torch's table of each group's ranks, which every way to make a group fills."""

    on_group: Callable[[dist.ProcessGroup, list[int]], None]
    on_end: Callable[[], None]

    def __setitem__(self, group: Any, ranks: Ranks) -> None:
        super().__setitem__(group, ranks)
        self.announce(group)

    def announce(self, group: Any) -> None:
        # A subclass has methods of its own, and a rank outside a group gets a number for it.
        if type(group) is dist.ProcessGroup:
            self.on_group(group, sorted(self[group], key=self[group].__getitem__))

    def clear(self) -> None:
        super().clear()
        self.on_end()


def observe_groups(
    on_group: Callable[[dist.ProcessGroup, list[int]], None], on_end: Callable[[], None]
) -> None:
    """`on_group` gets each group with its ranks in the job, oldest first, also those that exist.

    `on_end` runs when the default group has been destroyed.
    """
    groups = _ObservedGroups(c10d._pg_group_ranks)
    groups.on_group, groups.on_end = on_group, on_end
    c10d._pg_group_ranks = groups
    for group in list(groups):
        groups.announce(group)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes the original first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


@functools.cache
def install() -> None:
    """Once the adapter is loaded."""
    _wrap(dist.ProcessGroup, "_start_coalescing", _start_coalescing)
    _wrap(dist.ProcessGroup, "_end_coalescing", _end_coalescing)
    _wrap(c10d, "_add_ephemeral_timeout_for_all_pgs", _extend_timeouts)
    for owner in (torch.accelerator, torch.cuda, torch.cuda.Stream, torch.cuda.Event):
        _wrap(owner, "synchronize", _synchronize)
    for module, name in (
        (torch.cuda, "CUDAGraph"),
        (torch.xpu, "XPUGraph"),
        (torch.accelerator, "Graph"),
    ):
        if hasattr(module, name):
            observe_graphs(getattr(module, name))


def observe_graphs(kind: type) -> None:
    _wrap(kind, "capture_begin", _capture_begin)
    # Newer torch ends a capture in two steps, which a program may also call itself.
    for name in ("capture_end", "capture_end_pre"):
        if hasattr(kind, name):
            _wrap(kind, name, _capture_end)
    _wrap(kind, "replay", _replay)


def _start_coalescing(start: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    start(group, *args, **kwargs)
    if type(group) is dist.ProcessGroup:
        _ops.begin_coalescing(group.boxed())


def _end_coalescing(end: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    if type(group) is not dist.ProcessGroup:
        return end(group, *args, **kwargs)
    _ops.watch_coalesced(group.boxed())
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
