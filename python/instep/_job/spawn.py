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

from instep import _core
from instep._job import by_value, stores
from instep._support import checks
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


class Joined:
    """What a rank sends once `init()` has returned."""


def spawn(fn: Callable[..., Any], ranks: int, *args: Any, keep_going: bool = False) -> list[Any]:
    """Runs `init()` and then `fn(*args)` in `ranks` new processes of this host. Local.

    It works in a notebook, and needs no `__main__` guard. Unless `OMP_NUM_THREADS` is set, the
    usable cores are divided among the ranks.

    Args:
        fn: What each rank runs. It, its arguments and its result must pickle; functions and
            classes that are in no importable file travel by value.
        ranks: The number of processes.
        *args: The same for every rank.
        keep_going: If a rank fails, let the others live on, and return its error as its result.
            A rank that fails before it has joined still ends those that wait for it in `init()`.

    Returns:
        The ranks' results, in rank order.

    Raises:
        instep.Error: The first cause of a failure, once the other ranks are ended. For an exception
            in `fn` it is a `RemoteError`, whose `__cause__` is that exception.
    """
    checks.function("fn", fn)
    ranks = checks.integer("ranks", ranks, 1)
    job = _pickle_job(fn, args)
    store = stores.serve_on_loopback()  # Here, so that it outlives any rank.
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
    threads = max(1, _core.usable_cores() // ranks)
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
    joined: set[int] = set()
    deadline = float("inf")
    while running and time.monotonic() < deadline:
        # A rank's forked workers may keep its pipe open, so its exit is looked for as well.
        wait([link for _, link in running.values() if not link.closed], _SECONDS_BETWEEN_LOOKS)
        for rank, (process, link) in list(running.items()):
            status = process.poll()
            while not link.closed and link.poll():
                try:
                    outcome = pickle.loads(link.recv_bytes())
                except (EOFError, ConnectionError):
                    link.close()
                    break
                if isinstance(outcome, Joined):
                    joined.add(rank)
                elif isinstance(outcome, Failed):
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
        if absent := sorted(errors.keys() - joined):
            # A rank that never joined cannot be told from a slow one, except from here.
            for rank in running.keys() - joined - errors.keys():
                running.pop(rank)[0].kill()
                errors[rank] = PeerLostError(
                    f"lost rank {absent[0]} before it joined: {errors[absent[0]]}", ranks=absent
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
