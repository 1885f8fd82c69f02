"""The store through which the ranks that a launcher started first meet."""

import functools
import os
import re
import socket
import sys
import time
from datetime import timedelta

import torch.distributed as dist

from instep import _core
from instep._support import errors

_LOOPBACK = "127.0.0.1"
_STORE_TIMEOUT = timedelta(minutes=30)  # torch's own default, for whatever else uses the store.
_FIRST_REPORT_SECONDS = 60.0


def master_address(launch: _core.Launch) -> tuple[str, int] | None:
    """Where the job's store is, if the environment says or implies it."""
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    nodes = os.environ.get("SLURM_STEP_NODELIST")
    if nodes and launch.spans_hosts:
        host = host or first_host(nodes)
        job, step = (int(os.environ.get(f"SLURM_{name}_ID", 0)) for name in ("JOB", "STEP"))
        port = port or str(20000 + (job * 31 + step) % 10000)  # Below the ephemeral ports.
    if not host or not port:
        return None
    if not port.isdigit() or not 0 < int(port) < 65536:
        raise ValueError(f'MASTER_PORT is "{port}", which is not a port')
    return host, int(port)


def first_host(nodes: str) -> str:
    """Of a Slurm list such as "gpu[03-05,09],cpu1"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]


def open_store(launch: _core.Launch, host: str, port: int, timeout: float | None) -> dist.Store:
    serves = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if not serves:
        _await_listener(host, port, timeout)
    return _connect(host, port, serves, os.getpid())


@functools.cache  # Rank 0's server must outlive every group, and torch may share it later.
def _connect(host: str, port: int, serves: bool, _pid: int) -> dist.Store:
    return dist.TCPStore(
        host, port, None, serves, _STORE_TIMEOUT, wait_for_workers=False, multi_tenant=True
    )


def _await_listener(host: str, port: int, timeout: float | None) -> None:
    """torch's own wait has a deadline and ignores Ctrl-C."""
    start, next_report = time.monotonic(), _FIRST_REPORT_SECONDS
    while True:
        try:
            socket.create_connection((host, port), timeout=5).close()
            return
        except OSError as error:
            if isinstance(error, socket.gaierror) and error.errno != socket.EAI_AGAIN:
                raise ValueError(f'MASTER_ADDR is "{host}", which does not resolve') from error
            waited = time.monotonic() - start
            text = f"waited {waited:.0f} s for rank 0 to open the job's store at {host}:{port}"
            if timeout is not None and waited >= timeout:
                raise errors.TimeoutError(text, ranks=[0]) from error
            if waited >= next_report:
                next_report *= 2
                print(f"instep: {text}, and waits on", file=sys.stderr)
            time.sleep(min(0.2, 0.01 + waited / 10))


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
