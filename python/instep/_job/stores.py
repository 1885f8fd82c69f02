"""The store through which the ranks that a launcher started first meet."""

import contextlib
import functools
import ipaddress
import socket
from datetime import timedelta

import torch.distributed as dist

from instep import _core
from instep._job import job

_LOOPBACK = "127.0.0.1"
_STORE_TIMEOUT = timedelta(minutes=30)  # torch's own default, for whatever else uses the store.


def open_store(launch: _core.Launch) -> dist.Store | None:
    """The store that the launcher names or implies, once it is up."""
    if launch.store is None:
        return None
    connect = functools.partial(_open_once, *launch.store)
    _core.reach_store(launch, connect)
    return connect()


def serve_on_loopback() -> dist.TCPStore:
    """A store for one host, on a free port."""
    return _open(_LOOPBACK, 0, serves=True)


def connect_on_loopback(port: int) -> dist.Store:
    return _open(_LOOPBACK, port, serves=False)


def _open_once(host: str, port: int, serves: bool) -> dist.Store:
    stores = job.current().stores
    if (host, port) not in stores:
        stores[host, port] = _open(host, port, serves)
    return stores[host, port]


def _open(host: str, port: int, serves: bool) -> dist.TCPStore:
    listener = _private_listener(host, port) if serves else None
    return dist.TCPStore(
        host,
        listener.getsockname()[1] if listener else port,
        None,
        serves,
        _STORE_TIMEOUT,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach() if listener else None,
    )


def _private_listener(host: str, port: int) -> socket.socket | None:
    """A store has no password, and torch would listen on every interface even for loopback.

    A host's own name may resolve to loopback here and still be reached by others, so it is left to
    torch. So is a port that is taken: torch shares a store of this process, or says who has it.
    """
    with contextlib.suppress(ValueError, OSError):
        address = ipaddress.ip_address(_LOOPBACK if host == "localhost" else host)
        if address.is_loopback:
            family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
            return socket.create_server(
                (str(address), port), family=family, backlog=socket.SOMAXCONN
            )
    return None
