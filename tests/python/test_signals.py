"""Signal handlers that use a group while their rank waits in it."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import instep
from harness import expect, launch, run

WAITS = {
    "collective": lambda: dist.all_reduce(torch.ones(1)),
    "queued": lambda: dist.all_reduce(torch.ones(1), async_op=True).wait(),
    "own": instep.barrier,
    "message": lambda: dist.recv(torch.ones(1), 1),
}


def on_sigterm_soon(handler):
    signal.signal(signal.SIGTERM, lambda *_: handler())
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("then_raises", [True, False])
def test_a_handler_may_destroy_the_group(wait, then_raises, tmp_path):
    def leave():
        dist.destroy_process_group()
        if then_raises:
            raise InterruptedError

    def job():
        if dist.get_rank() == 1:
            while not (tmp_path / "left").exists():  # So rank 0 cannot have waited for this one.
                time.sleep(0.02)
            return dist.barrier()
        on_sigterm_soon(leave)
        with pytest.raises(InterruptedError if then_raises else instep.Error):
            WAITS[wait]()
        (tmp_path / "left").touch()

    first, second = launch(job, 2, limit=20)
    assert first.error is None, first.traceback
    expect([second], instep.PeerLostError, [0])


@pytest.mark.parametrize("call", [dist.barrier, instep.barrier])
def test_a_handlers_call_inside_another_of_that_group_is_refused_and_harms_nothing(call):
    def job():
        refusals = []

        def handler():
            with pytest.raises(instep.Error, match="a signal handler called barrier") as caught:
                call()
            refusals.append(caught.value)

        on_sigterm_soon(handler) if dist.get_rank() == 0 else time.sleep(1)
        dist.all_reduce(total := torch.ones(1))
        return len(refusals), total.item()

    assert run(job, 2, limit=20) == [(1, 2), (0, 2)]


def test_handlers_may_meet_in_another_group(hosts):
    def job():
        group, sums = dist.new_group(), []
        on_sigterm_soon(lambda: sums.append(instep.combine(1, group=group)))
        time.sleep(dist.get_rank())
        dist.barrier()
        return sums

    assert run(job, 2, hosts=hosts, limit=20) == [[2], [2]]


def test_a_handler_that_waits_alone_in_another_group_is_a_deadlock(hosts):
    def job():
        group = dist.new_group()
        on_sigterm_soon(lambda: dist.barrier(group)) if dist.get_rank() == 0 else time.sleep(1)
        dist.all_reduce(torch.ones(1 << 22))  # Too large for the other rank to finish alone.

    expect(launch(job, 2, hosts=hosts, limit=30), instep.DeadlockError, None)
