"""Registers instep as a torch.distributed backend."""

import functools
import inspect
import re
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from instep._job import joining, lookup

NAME = "instep"


def _create(options: Any, _backend_options: object) -> Any:
    job_ranks = options.global_ranks_in_group
    is_subgroup = bool(job_ranks) and dist.is_initialized()
    group = joining.join(
        options.store,
        options.group_rank,
        options.group_size,
        name=options.group_id if is_subgroup else "default",
        job_ranks=job_ranks,
        world=lookup.existing_world() if is_subgroup else None,
        timeout=options.timeout,
        needs_adapter=True,
    )
    # An operator cannot return a backend, but it can put one into a process group.
    holder = dist.ProcessGroup(options.store, group.rank, group.size)
    milliseconds = round(options.timeout.total_seconds() * 1000)
    torch.ops.instep.install_backend(holder.boxed(), group.pointer(), milliseconds)
    return holder._get_backend(joining.CPU)


def register() -> None:
    if NAME.upper() not in dist.Backend._plugins:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def replace_gloo() -> None:
    register()
    plugins = dist.Backend._plugins
    if "GLOO" in plugins or hasattr(dist.Backend, "_ensure_backend_registered"):
        plugins["GLOO"] = dist.Backend._BackendPlugin(_create, True)
    else:
        _rename_gloo_in_new_groups()


def _rename_gloo_in_new_groups() -> None:
    """Older torch makes Gloo groups itself, without looking for a plugin."""
    make_group = c10d._new_process_group_helper

    @functools.wraps(make_group)
    def make_renamed_group(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(make_group).bind(*args, **kwargs)
        call.arguments["backend"] = re.sub(r"\bgloo\b", NAME, call.arguments["backend"])
        return make_group(*call.args, **call.kwargs)

    c10d._new_process_group_helper = make_renamed_group
    dist.Backend.default_device_backend_map["cpu"] = NAME
