"""A rank that runs out of memory in any step of a call tells the others, and the group lives on."""

import contextlib
import ctypes
import gc
import itertools
import resource
from pathlib import Path

import pytest
import torch
from torch import nn

import instep
from harness import run
from instep import federated

MIB = 1 << 20
FLOATS = MIB  # Of each rank's data, which is 4 MiB.
M_MMAP_THRESHOLD = -3


@contextlib.contextmanager
def memory_left(room):
    gc.collect()  # Or an earlier failure's traceback could make room during the call.
    used = int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) * 1024
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    ballast = []  # Fills the gaps in the heap, which would be room too.
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (used + MIB // 2, limits[1]))
        with contextlib.suppress(MemoryError):
            while True:
                ballast.append(bytes(MIB))
        resource.setrlimit(resource.RLIMIT_DATA, (used + room, limits[1]))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def calls():
    rank = instep.rank()
    strided = torch.ones(2 * FLOATS)[::2]  # Has to be copied before it can travel.
    text, ids = "x" * strided.nbytes, torch.arange(rank, FLOATS // 2, 2) * 1000
    rows = torch.ones(len(ids), 4, requires_grad=True)
    wide = nn.Linear(FLOATS // 2, 2)
    wide.weight.data = torch.ones(FLOATS // 2, 2).t()
    one_input = torch.ones(1, FLOATS // 2)

    def backward():
        whole = instep.all_gather_rows(rows, ids)
        torch.autograd.grad(whole, rows, torch.ones(()).expand_as(whole))

    def step():
        instep.global_step(wide, [([rank], one_input)], torch.sum)
        wide.zero_grad()

    return {
        "all_gather": lambda: instep.all_gather([text, strided]),
        "broadcast": lambda: instep.broadcast([text, strided]),
        "scatter": lambda: instep.scatter([text, strided]),
        "once": lambda: instep.once(lambda: strided, per="host"),
        "combine": lambda: instep.combine({"a": strided, "b": ids}, op="mean"),
        "rows": backward,
        "top_k": lambda: instep.top_k(strided[: len(ids)], ids, FLOATS // 8),
        "predict": lambda: instep.predict(lambda _: strided[None], [0, 1], batch_size=1, root=None),
        "assemble": lambda: list(instep.assemble([("a", rank, strided)])),
        "global_step": step,
        "average": lambda: federated.average(wide, 1),
        "gossip": lambda: federated.Gossip(wide).finish(),
    }


def failures_until_it_fits(call, culprit):
    """Gives `culprit` more and more room, so that one allocation after another fails."""
    is_short = instep.rank() == culprit
    for failures in itertools.count():
        outcome = "fine"
        try:
            with memory_left((1 + 3 * failures) * MIB) if is_short else contextlib.nullcontext():
                call()
        except instep.RemoteError as error:
            outcome = f"told by {error.ranks}"
        except (MemoryError, OSError, RuntimeError) as error:
            assert isinstance(error, MemoryError) or "alloc" in str(error)
            outcome = "short"
        outcomes = instep.all_gather(outcome)
        if outcomes == ["fine"] * 2:
            return failures
        assert (outcomes[culprit], outcomes[1 - culprit]) == ("short", f"told by [{culprit}]")


@pytest.mark.parametrize("culprit", [0, 1])
def test_every_call_shares_a_failed_allocation(culprit):
    def job():
        # Freed memory must go back to the system, and a collection must be quick.
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 << 10)
        gc.freeze()
        failures = {}
        for name, call in calls().items():
            call()  # Starts threads and imports modules.
            failures[name] = failures_until_it_fits(call, culprit)
        return failures

    failures = run(job, 2)[0]
    assert all(failures.values()), failures
