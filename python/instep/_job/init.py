"""Setting a job up, and a rank's place in it."""

import math
import numbers
from datetime import timedelta

import torch
import torch.distributed as dist

from instep import _core
from instep._job import launch as _launch
from instep._job import lookup
from instep._job.lookup import Group
from instep._torch import backend as _backend

_FOR_EVER = timedelta(days=3650)  # torch has no way to say "no timeout".


def init(*, timeout: float | None = None) -> None:
    """Sets up torch's default group under torchrun, mpirun, srun or alone, or adopts it.

    CUDA tensors go to NCCL. `timeout`, in seconds, bounds every wait.
    """
    if timeout is not None:
        if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
        if not timeout > 0:
            raise ValueError(f"timeout must be positive, not {timeout}")
        timeout = None if math.isinf(timeout) else min(timeout, _FOR_EVER.total_seconds())
    if timeout is not None or not dist.is_initialized():
        lookup.timeout = timeout
        _core.set_timeout(timeout)
    limit = _FOR_EVER if timeout is None else timedelta(seconds=timeout)
    if not dist.is_initialized():
        _create_default_group(limit)
    elif timeout is not None and (world := dist.group.WORLD) is not None:
        lookup.limit_backend(world, limit)
    lookup.communicator_of(None)


def _create_default_group(timeout: timedelta) -> None:
    launch = _core.read_launch()
    backend = _backend.NAME
    if torch.cuda.is_available() and dist.is_nccl_available():
        torch.cuda.set_device((launch.local_rank if launch else 0) % torch.cuda.device_count())
        backend = f"cpu:{backend},cuda:nccl"
    dist.init_process_group(
        backend,
        store=dist.PrefixStore("instep_init", _store(launch)),
        rank=launch.rank if launch else 0,
        world_size=launch.size if launch else 1,
        timeout=timeout,
    )


def _store(launch: _core.Launch | None) -> dist.Store:
    if launch is None or launch.size == 1:
        return dist.HashStore()
    if address := _launch.master_address(launch):
        return _launch.open_store(launch, *address, lookup.timeout)
    # mpirun and srun name no store, so on one host rank 0 opens one and tells the others.
    comm = lookup.launched_communicator()
    with comm.agree("init"):
        served = _launch.serve_on_loopback() if comm.rank == 0 else None
    port = comm.broadcast("init", served and served.port)
    return served or _launch.connect_on_loopback(port)


def rank(*, group: Group = None) -> int:
    """This process's rank. Local."""
    return lookup.position(group)[0]


def world_size(*, group: Group = None) -> int:
    """The number of ranks. Local."""
    return lookup.position(group)[1]
