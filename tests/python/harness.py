"""Runs test functions on real processes.

Ranks are forked from a server that has imported torch but never used it, so a job starts in
milliseconds. Each job has a time limit, and none of its processes outlives it.
"""

import contextlib
import gc
import multiprocessing
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import instep
import standin
from _instep_autoload import autoload
from instep._job import by_value
from instep._job.stores import serve_on_loopback

ROOT = Path(__file__).parents[2]
GUARD = {"INSTEP_GUARD": "1"}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch", "torch._dynamo", "torch.distributed.checkpoint", "instep", "pytest", "hypothesis"]
)


@dataclass
class Outcome:
    value: Any = None
    error: BaseException | None = None
    traceback: str = ""
    exit_code: int | None = None
    """Set if the process ended without returning or raising."""


def free_port():
    """Below those that the kernel hands out, which another test could get before this is used."""
    while True:
        port = 10_000 + secrets.randbelow(19_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _rank_main(job, environment, backend, standin_folder, link):
    gc.freeze()  # Collections then neither visit nor copy what the server has imported.
    os.setpgid(0, 0)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    try:
        if standin_folder:
            standin.load(standin_folder)
        autoload()  # torch was imported before the variables were set.
        fn, args = pickle.loads(job)
        if backend == "instep":
            instep.init()
        elif backend is not None:
            dist.init_process_group(backend)
        outcome = Outcome(value=fn(*args))
    except BaseException as error:
        if isinstance(error, SystemExit):
            raise
        outcome = Outcome(error=error, traceback=traceback.format_exc())
        try:
            pickle.loads(by_value.dumps(error))
        except Exception:
            outcome.error = AssertionError(repr(error))
    link.send_bytes(by_value.dumps(outcome))
    # Stay until all have finished, so that no rank's error is a side effect of another's exit.
    with contextlib.suppress(EOFError):
        link.recv()


def launch(
    fn,
    ranks,
    *args,
    backend="instep",
    hosts=1,
    env=None,
    limit=90,
    stop_on_error=False,
    with_standin=False,
):
    """Runs `fn(*args)` on each rank, and returns their Outcomes.

    `backend` is "instep" for instep.init(), a name for torch's own set-up, or None for only the
    launcher's variables. `hosts` deals the ranks over that many pretend hosts, or lists each
    rank's host. The stand-in device is loaded `with_standin`, or if `backend` names it.
    """
    with_standin = with_standin or standin.NAME in (backend or "")
    if with_standin:
        standin.build()
    folder = tempfile.TemporaryDirectory()
    placement = [rank % hosts for rank in range(ranks)] if isinstance(hosts, int) else hosts
    job = by_value.dumps((fn, args))
    store = serve_on_loopback()
    common = {
        **os.environ,
        "WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
        **(env or {}),
    }
    processes, links = [], []
    try:
        for rank in range(ranks):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "INSTEP_HOST": str(placement[rank])}
            link, theirs = _context.Pipe()
            process = _context.Process(
                target=_rank_main,
                args=(job, {**common, **own}, backend, with_standin and folder.name, theirs),
            )
            process.start()
            theirs.close()
            processes.append(process)
            links.append(link)
        outcomes = _collect(processes, links, limit, stop_on_error)
        if None not in outcomes:
            _expect_clean_exits(processes, links, outcomes)
        return outcomes
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With any loader workers.
            process.kill()
            process.join()
            # LLVM's OpenMP runtime leaves this behind for a forked process.
            Path(f"/dev/shm/__KMP_REGISTERED_LIB_{process.pid}_{os.getuid()}").unlink(True)
        folder.cleanup()


def _collect(processes, links, limit, stop_on_error):
    outcomes = [None] * len(processes)
    deadline = time.monotonic() + limit
    failed = False
    while waiting := [rank for rank, outcome in enumerate(outcomes) if outcome is None]:
        if time.monotonic() > deadline:
            if failed:
                break
            seen = "\n".join(outcome.traceback for outcome in outcomes if outcome)
            raise AssertionError(f"ranks {waiting} were still running after {limit} s\n{seen}")
        wait([links[rank] for rank in waiting], 0.05)
        for rank in waiting:
            exit_code = processes[rank].exitcode
            with contextlib.suppress(EOFError, ConnectionError):
                if links[rank].poll():
                    outcomes[rank] = pickle.loads(links[rank].recv_bytes())
            if outcomes[rank] is None and exit_code is not None:
                outcomes[rank] = Outcome(exit_code=exit_code)
        if stop_on_error and not failed and any(o and o.error for o in outcomes):
            failed, deadline = True, time.monotonic() + 1
    return outcomes


def _expect_clean_exits(processes, links, outcomes):
    for link in links:
        link.close()
    for rank, (process, outcome) in enumerate(zip(processes, outcomes, strict=True)):
        if outcome.exit_code is None:
            process.join(20)
            assert process.exitcode == 0, f"rank {rank} then exited with {process.exitcode}"


def run(fn, ranks, *args, **options):
    """Like launch(), but every rank must return; gives their results."""
    outcomes = launch(fn, ranks, *args, stop_on_error=True, **options)
    problems = [
        f"rank {rank}: {outcome.traceback or f'exit code {outcome.exit_code}'}"
        for rank, outcome in enumerate(outcomes)
        if outcome and (outcome.error or outcome.exit_code is not None)
    ]
    assert not problems, "\n".join(problems)
    return [outcome.value for outcome in outcomes]


def expect(outcomes, kind, ranks, *facts):
    for outcome in outcomes:
        assert isinstance(outcome.error, kind), outcome.traceback or outcome
        assert ranks is None or outcome.error.ranks == ranks
        for fact in facts:
            assert fact in str(outcome.error)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def peak_memory():
    """This process's peak resident bytes since reset_peak_memory()."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def reset_peak_memory():
    """Returns the resident bytes now."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


def command(*words, env=None, limit=240, cwd=None, check=True):
    """Runs a program in a session of its own, which is ended with it."""
    with subprocess.Popen(
        [str(word) for word in words],
        env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            out, err = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            process.terminate()  # torchrun ends its ranks, which are in other sessions.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            raise
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert not check or process.returncode == 0, f"exit status {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(words, process.returncode, out, err)


def torchrun(script, ranks, *args, **options):
    """Runs a script, given relative to the repository or absolutely, and returns its output."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return command(*launcher, *address, ROOT / script, *args, **options).stdout
