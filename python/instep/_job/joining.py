"""Makes the core's groups from torch's stores."""

import os
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from instep import _core
from instep._job import leaving
from instep._torch import adapter

CPU = torch.device("cpu")
# Every rank is present and ready by the time that Gloo connects.
_GLOO_CONNECT_TIMEOUT = timedelta(minutes=2)


class _Store:
    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)  # type: ignore[arg-type]

    def get(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None


def join(
    store: dist.Store,
    rank: int,
    size: int,
    *,
    name: str,
    job_ranks: Sequence[int] = (),
    world: _core.Group | None = None,
    timeout: timedelta | None = None,
    needs_adapter: bool = False,
) -> _core.Group:
    """`job_ranks` and, if there is one yet, `world` are given for a subgroup."""
    landmark = _host_of(store) or os.environ.get("MASTER_ADDR", "")
    # A store outlives groups, and under torchrun whole attempts, so each meeting has its own keys.
    prefix = f"instep/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    store = dist.PrefixStore(f"{prefix}/{store.add(f'{prefix}/joins/{rank}', 1)}", store)
    seconds = None if timeout is None else timeout.total_seconds()
    group = _core.join_by_store(
        _Store(store), rank, size, name, world, list(job_ranks), landmark, seconds
    )
    leaving.watch_child()
    if needs_adapter or len(group.hosts) > 1:
        try:
            adapter.load()
            group.barrier_without_timeout("the set-up")  # A peer may still be compiling.
            if len(group.hosts) > 1:
                _attach_gloo(group, store)
                group.barrier_without_timeout("the set-up")
        except Exception as error:
            group.abort(f"could not be set up: {error}")
            raise
    return group


def _host_of(store: dist.Store) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else ""


def _attach_gloo(group: _core.Group, store: dist.Store) -> None:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=group.address)]
    options._timeout = _GLOO_CONNECT_TIMEOUT
    options._threads = 1
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), group.rank, group.size, options)
    holder = dist.ProcessGroup(store, group.rank, group.size)
    holder._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, gloo)
    torch.ops.instep.attach_network(holder.boxed(), group.pointer())
