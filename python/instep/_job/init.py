"""Setting a job up, and its ranks."""

import functools
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from instep import _core
from instep._comm.communicator import Communicator
from instep._job import backend, gpus, guarding, job, joining, lookup, stores
from instep._job.lookup import Group
from instep._support import checks
from instep._torch import c10d


def init(*, timeout: float | None = None, guard: bool | None = None) -> None:
    """Sets up torch's default process group, or adopts the one that exists. Collective.

    The ranks are those that torchrun, mpirun, srun or `instep.spawn` started; a plain process is a
    job of one rank. CPU tensors go to instep. With GPUs, the local rank's is selected, unless the
    program has chosen; if each rank then has its own, CUDA tensors go to NCCL, which is bound to
    that GPU. Calling it again changes only what its arguments name.

    Args:
        timeout: Seconds that bound every wait, also in subgroups that have no timeout of their
            own. By default a living rank is awaited for ever, except by NCCL: 30 minutes.
        guard: By default the calls of Gloo's groups are checked too. True adds those of NCCL and
            other backends, as INSTEP_GUARD=1 does, and False checks only instep's own backend.

    Raises:
        ValueError: If `timeout` is not positive, or the launcher's variables make no sense.
        instep.Error: If a rank dies, disagrees or is too late while the group forms.

    Notes:
        - With NCCL, `dist.barrier()` also waits for the GPU's current stream. Without it,
          collectives on CUDA tensors always block, and `recv` refuses them.
        - With NCCL, `dist.get_backend()` says "nccl"; `dist.get_backend_config()` names both.
        - If any rank of a machine has chosen another GPU than the first, all its ranks keep theirs.
        - In a job that was set up on NCCL alone, instep's calls bring their own CPU channel. The
          ranks join it at the first such call, or here; a rank that dies before that only looks
          late.
    """
    if guard is not None:
        checks.instance("guard", guard, int, "True, False or None")
    limit = backend.FOR_EVER
    if timeout is not None:
        limit = timedelta(seconds=min(checks.seconds("timeout", timeout), limit.total_seconds()))
    if timeout is not None or not dist.is_initialized():
        _core.set_timeout(None if limit == backend.FOR_EVER else limit.total_seconds())
        if not dist.is_initialized():
            launch = _core.read_launch()
            place = (launch.rank, launch.size, launch.local_rank) if launch else (0, 1, 0)
            store = dist.PrefixStore("instep_init", _store(launch))
            create_default_group(store, store, *place, limit, limit)
        backend.set_default_timeout(limit)
    if job.current().member:  # Its group is there, and has no calls for the guard to check.
        return
    lookup.communicator_of(None)
    if job.current().replacement is None:  # A callback acts alone.
        guarding.choose(guard)


def create_default_group(
    meeting: joining.Store,
    store: dist.Store,
    own_rank: int,
    size: int,
    local_rank: int,
    timeout: timedelta,
    meeting_timeout: timedelta,
) -> Communicator:
    """The ranks meet first, through `meeting`, since they must choose their backends alike."""
    core = joining.join(
        meeting, own_rank, size, name="default", timeout=meeting_timeout, needs_adapter=True
    )
    comm = Communicator(core)
    device = gpus.select(comm, local_rank)
    create = functools.partial(dist.init_process_group, store=store, rank=own_rank, world_size=size)
    with backend.adopting(core, device):
        if device is None:
            create(c10d.BACKEND, timeout=timeout)
        else:
            _create_beside_nccl(comm, create, device, timeout)
    return lookup.communicator_for(dist.group.WORLD)


def _create_beside_nccl(
    comm: Communicator, create: Callable[..., None], device: torch.device, timeout: timedelta
) -> None:
    """NCCL connects here, and would wait for a rank that has failed. So it does on a thread."""
    if timeout == backend.FOR_EVER:  # NCCL's watchdog is all that ends a hardware fault.
        timeout = dist.default_pg_timeout

    def connect() -> None:
        torch.cuda.set_device(device.index)
        name = f"cpu:{c10d.BACKEND},{gpus.KIND}:{gpus.BACKEND}"
        create(name, timeout=timeout, device_id=gpus.binding(device))

    try:
        comm.core.watch(connect, "init()")
    except BaseException as error:
        comm.abandon(f"could not connect to NCCL: {error!r}")
        raise
    with comm.agree("init"):  # No rank leaves while another still watches it.
        pass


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
    return lookup.position_in_job(group)[0]


def world_size(*, group: Group = None) -> int:
    """The number of ranks; 1 in a plain process. Local; it works before `init()` too.

    Args:
        group: A torch process group that this rank is in. By default, the whole job.
    """
    return lookup.position_in_job(group)[1]


def stragglers(*, group: Group = None) -> list[float]:
    """For each rank, the seconds for which others have waited for it to make a collective call.

    Local, once instep's backend, the guard or any of instep's calls has joined the ranks. A span of
    time counts once, however many ranks waited in it. A wait counts when it has ended.

    Args:
        group: A torch process group whose ranks to list; by default all. The figures cover all of
            their groups.

    Notes:
        - Messages do not count, nor on one host do waits of under 0.5 ms on instep's backend.
        - Under the guard, the time at which the CPU makes a call counts. So a slow GPU shows only
          once it holds up its CPU, as at `loss.item()`.
    """
    known = lookup.checked(group)
    if known is None or (guard := job.current().guard) is None:
        return lookup.communicator_for(group).core.seconds_awaited()
    seconds = guard.seconds_awaited()
    return [seconds[each] for each in dist.get_process_group_ranks(known)]
