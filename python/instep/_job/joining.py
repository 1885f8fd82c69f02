"""Lends the core what it needs of torch to join ranks: a store, the adapter, and Gloo."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from instep import _core
from instep._job import job
from instep._torch import adapter, c10d

# The core decides when to give up. Gloo counts milliseconds in 32 bits, so this is about its most.
_GLOO_TIMEOUT = timedelta(days=24)


class Store(Protocol):
    """The part of torch's store that joining uses."""

    def set(self, key: str, value: Any, /) -> None: ...
    def get(self, key: str, /) -> bytes | None: ...
    def check(self, keys: list[str], /) -> bool: ...


def join(
    store: Store,
    rank: int,
    size: int,
    *,
    name: str,
    job_ranks: Sequence[int] = (),
    world: _core.Group | None = None,
    timeout: timedelta | None = None,
    needs_adapter: bool = False,
    needs_network: bool = True,
) -> _core.Group:
    """`job_ranks` and, if there is one yet, `world` are given for a subgroup."""
    joiner = _Joiner(store, needs_adapter, needs_network)
    server = _tcp_store_under(store)
    store_host = server.host if server else os.environ.get("MASTER_ADDR", "")
    seconds = None if timeout is None else timeout.total_seconds()
    job.current().leave_at_exit()
    return _core.join_by_store(
        joiner, rank, size, name, world, list(job_ranks), store_host, seconds
    )


@dataclass
class _Joiner:
    """The core calls these on threads that it can leave behind."""

    store: Store
    needs_adapter: bool
    needs_network: bool

    def set(self, key: str, value: bytes) -> None:
        self.store.set(key, value)

    def get(self, key: str) -> bytes | None:
        return self.store.get(key) if self.store.check([key]) else None

    def prepare(self, spans_hosts: bool) -> None:
        if self.needs_adapter or spans_hosts:
            adapter.load()


def open_network(host: int, hosts: int, address: str) -> int:
    """For the core, on a thread that it can leave behind. It passes the addresses on itself."""
    gloo = c10d.gloo_group(dist.HashStore(), host, hosts, address, _GLOO_TIMEOUT)
    handle: int = torch.ops.instep.hand_over_network(gloo.boxed())
    return handle


def _tcp_store_under(store: Store) -> dist.TCPStore | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, dist.TCPStore) else None
