"""Starts a job's ranks from a script or a notebook."""

import contextlib
import io
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple

from instep._job import by_value, launch
from instep._support.errors import Error, PeerLostError, RemoteError

_SECONDS_TO_FOLLOW_A_FAILURE = 3.0
_SECONDS_BETWEEN_LOOKS = 0.05

# The path comes first, so that the child finds instep and the user's modules as the parent did.
_BOOTSTRAP = """
import sys
from multiprocessing.connection import Connection
link = Connection(int(sys.argv[1]))
sys.path[:], sys.argv[:] = link.recv()
from instep._job.spawned import main
main(link)
"""


class Failed(NamedTuple):
    """A rank's exception: as text, and pickled if it can be."""

    traceback: str
    pickled: bytes | None


def spawn(fn: Callable[..., Any], ranks: int, *args: Any, keep_going: bool = False) -> list[Any]:
    """Runs `init()` and `fn(*args)` in `ranks` new processes, and returns their results. Local.

    If a rank fails, the others are ended and the first cause is raised. With `keep_going` they
    live on instead, and a failed rank's result is its error.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    if isinstance(ranks, bool) or not isinstance(ranks, int):
        raise TypeError(f"ranks must be an integer, not {type(ranks).__name__}")
    if ranks < 1:
        raise ValueError(f"ranks must be at least 1, not {ranks}")
    job = _pickle_job(fn, args)
    store = launch.serve_on_loopback()  # Here, so that it outlives any rank.
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(_child(rank, ranks, store.port)) for rank in range(ranks)]
        for _, link in children:
            with contextlib.suppress(OSError):  # Its death shows below.
                link.send_bytes(job)
        results, errors = _collect(children, keep_going)
    if errors and not keep_going:
        raise min(errors.values(), key=_distance_from_cause)
    return [errors[rank] if rank in errors else results[rank] for rank in range(ranks)]


def _pickle_job(fn: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    """Also sends the names of what __main__ defined, so that ranks can pickle instances of it."""
    from_main: dict[str, Any] = {}

    class Pickler(by_value.Pickler):
        def reducer_override(self, value: Any) -> Any:
            name = getattr(value, "__name__", None) if callable(value) else None
            if isinstance(name, str) and vars(sys.modules["__main__"]).get(name) is value:
                from_main[name] = value
            return super().reducer_override(value)

    file = io.BytesIO()
    pickler = Pickler(file)
    pickler.dump((fn, args))
    pickler.dump(dict(from_main))
    return file.getvalue()


Child = tuple[subprocess.Popen[bytes], Connection]


@contextlib.contextmanager
def _child(rank: int, ranks: int, port: int) -> Iterator[Child]:
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True}
    settings = {"OMP_NUM_THREADS": threads, **os.environ, **place, **store}
    link, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno())],
            env={name: str(value) for name, value in settings.items()},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
        )
    try:
        link.send((sys.path, sys.argv))
        yield process, link
    finally:
        process.kill()
        process.wait()
        link.close()


def _collect(children: list[Child], keep_going: bool) -> tuple[dict[int, Any], dict[int, Error]]:
    results: dict[int, Any] = {}
    errors: dict[int, Error] = {}
    running = dict(enumerate(children))
    deadline = float("inf")
    while running and time.monotonic() < deadline:
        # A rank's forked workers may keep its pipe open, so its exit is looked for as well.
        silent = {rank: link for rank, (_, link) in running.items() if not link.closed}
        wait(list(silent.values()), _SECONDS_BETWEEN_LOOKS)
        for rank, (process, link) in list(running.items()):
            status = process.poll()
            if rank in silent and link.poll():
                with link, contextlib.suppress(EOFError, ConnectionError):
                    outcome = pickle.loads(link.recv_bytes())
                    if isinstance(outcome, Failed):
                        errors[rank] = _error_of(rank, outcome)
                    else:
                        results[rank] = outcome
            if status is not None:
                del running[rank]
                if rank not in results and rank not in errors:
                    how = (
                        f"was killed by signal {-status}"
                        if status < 0
                        else f"exited with status {status}"
                    )
                    errors[rank] = PeerLostError(
                        f"rank {rank} {how} before it returned", ranks=[rank]
                    )
        if errors and not keep_going:
            deadline = min(deadline, time.monotonic() + _SECONDS_TO_FOLLOW_A_FAILURE)
    return results, errors


def _error_of(rank: int, failed: Failed) -> Error:
    original = None
    with contextlib.suppress(Exception):  # Not every exception survives a pickle.
        original = pickle.loads(failed.pickled or b"")
    if isinstance(original, Error):
        return original
    error = RemoteError(f"rank {rank} failed:\n{failed.traceback}", ranks=[rank])
    error.__cause__ = original
    return error


def _distance_from_cause(error: Error) -> int:
    """A rank's own exception explains the errors of those who waited for it."""
    if error.__cause__ is not None:
        return 0
    return 2 if isinstance(error, PeerLostError) else 1
