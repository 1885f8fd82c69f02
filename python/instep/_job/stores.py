"""The store through which the ranks that a launcher started first meet."""

import functools
import os
import socket
from datetime import timedelta

import torch.distributed as dist

from instep import _core

_LOOPBACK = "127.0.0.1"
_STORE_TIMEOUT = timedelta(minutes=30)  # torch's own default, for whatever else uses the store.


def open_store(launch: _core.Launch) -> dist.Store | None:
    """The store that the launcher names or implies, once it is up."""
    if launch.store is None:
        return None
    connect = functools.partial(_connect, *launch.store, os.getpid())
    _core.reach_store(launch, connect)
    return connect()


@functools.cache  # Rank 0's server must outlive every group, and torch may share it later.
def _connect(host: str, port: int, serves: bool, _pid: int) -> dist.Store:
    return dist.TCPStore(
        host, port, None, serves, _STORE_TIMEOUT, wait_for_workers=False, multi_tenant=True
    )


def serve_on_loopback() -> dist.TCPStore:
    """A store for one host. Left to itself, torch would listen on every interface."""
    listener = socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        _LOOPBACK,
        port,
        None,
        True,
        _STORE_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def connect_on_loopback(port: int) -> dist.Store:
    return dist.TCPStore(_LOOPBACK, port, None, False, _STORE_TIMEOUT, wait_for_workers=False)
