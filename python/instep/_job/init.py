"""Setting a job up, and a rank's place in it."""

from datetime import timedelta

import torch
import torch.distributed as dist

from instep import _core
from instep._job import backend, lookup, stores
from instep._job.lookup import Group
from instep._support import checks
from instep._torch import c10d


def init(*, timeout: float | None = None) -> None:
    """Sets up torch's default process group, or adopts the one that exists. Collective.

    The ranks are those that torchrun, mpirun, srun or `instep.spawn` started; a plain process is a
    job of one rank. CPU tensors go to instep. With a GPU, the local rank's is selected, and CUDA
    tensors go to NCCL. Calling it again changes nothing but the timeout.

    Args:
        timeout: Seconds that bound every wait, also in subgroups that have no timeout of their
            own. By default a living rank is awaited for ever.

    Raises:
        ValueError: If `timeout` is not positive, or the launcher's variables make no sense.
        instep.Error: If a rank dies, disagrees or is too late while the group forms.
    """
    limit = backend.FOR_EVER
    if timeout is not None:
        limit = timedelta(seconds=min(checks.seconds("timeout", timeout), limit.total_seconds()))
    if timeout is not None or not dist.is_initialized():
        _core.set_timeout(None if limit == backend.FOR_EVER else limit.total_seconds())
        if not dist.is_initialized():
            _create_default_group(limit)
        backend.set_default_timeout(limit)
    lookup.communicator_of(None)


def _create_default_group(timeout: timedelta) -> None:
    launch = _core.read_launch()
    name = c10d.BACKEND
    if torch.cuda.is_available() and dist.is_nccl_available():
        torch.cuda.set_device((launch.local_rank if launch else 0) % torch.cuda.device_count())
        name = f"cpu:{name},cuda:nccl"
    dist.init_process_group(
        name,
        store=dist.PrefixStore("instep_init", _store(launch)),
        rank=launch.rank if launch else 0,
        world_size=launch.size if launch else 1,
        timeout=timeout,
    )


def _store(launch: _core.Launch | None) -> dist.Store:
    if launch is None or launch.size == 1:
        return dist.HashStore()
    if (store := stores.open_store(launch)) is not None:
        return store
    # mpirun and srun name no store, so on one host rank 0 opens one and tells the others.
    comm = lookup.launched_communicator()
    with comm.agree("init"):
        served = stores.serve_on_loopback() if comm.rank == 0 else None
    port = comm.broadcast("init", served and served.port)
    return served or stores.connect_on_loopback(port)


def rank(*, group: Group = None) -> int:
    """This process's rank, from 0. Local; it works before `init()` too.

    Args:
        group: A torch process group that this rank is in. By default, the whole job.
    """
    return lookup.position(group)[0]


def world_size(*, group: Group = None) -> int:
    """The number of ranks; 1 in a plain process. Local; it works before `init()` too.

    Args:
        group: A torch process group that this rank is in. By default, the whole job.
    """
    return lookup.position(group)[1]
