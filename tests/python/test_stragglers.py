"""Who has kept the others waiting, on instep's backend and under the guard."""

import json
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist

import instep
from harness import GUARD, command, run

BACKENDS = pytest.mark.parametrize(
    ("backend", "device"), [("instep", "cpu"), ("gloo", "cpu"), ("standin", "standin")]
)


def guard_unless_own(backend):
    return {} if backend == "instep" else GUARD


@BACKENDS
def test_the_late_rank_is_charged_once_for_each_span(backend, device, hosts):
    def job():
        value, pair = torch.ones(1).to(device), dist.new_group([1, 2])
        for _ in range(3):
            dist.barrier()
        before, began = instep.stragglers(), time.monotonic()
        for _ in range(2):
            dist.barrier()
            time.sleep(0.4 * (dist.get_rank() == 2))
            for work in [dist.all_reduce(value, async_op=True) for _ in range(5)]:
                work.wait()
        dist.barrier()
        dist.barrier()  # By now each rank has counted the one before.
        late = [now - then for now, then in zip(instep.stragglers(), before, strict=True)]
        assert 0.5 < late[2] < time.monotonic() - began + 0.1
        assert max(late[:2]) < late[2] / 2
        if dist.get_rank() > 0:
            assert instep.stragglers(group=pair)[1] == pytest.approx(before[2] + late[2], abs=0.2)
        dist.barrier()

    run(job, 3, backend=backend, hosts=hosts, env=guard_unless_own(backend))


def test_a_plain_process_keeps_nobody_waiting():
    assert instep.stragglers() == [0]


@BACKENDS
@pytest.mark.slow
def test_status_and_reports_show_the_wait(backend, device, tmp_path):
    def job():
        rank, value = dist.get_rank(), torch.ones(2).to(device)
        (tmp_path / f"{rank}.pid").write_text(str(os.getpid()))
        os.dup2(os.open(tmp_path / f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
        dist.barrier()
        time.sleep(0.3 * rank)
        dist.all_reduce(value)
        shown = None
        if rank == 1:
            value.cpu()
            status = json.loads(command(sys.executable, "-m", "instep", "status", "--json").stdout)
            shown = {each["pid"]: each for each in status}, instep.stragglers()
        dist.all_reduce(value)
        value.cpu()
        return shown

    env = {**guard_unless_own(backend), "INSTEP_REPORT_AFTER": "0.2"}
    status, seconds = run(job, 2, backend=backend, env=env)[1]
    waiting, late = (status[int((tmp_path / f"{rank}.pid").read_text())] for rank in (0, 1))
    assert (waiting["state"], waiting["waits_for"], late["state"]) == ("waiting", [1], "running")
    assert (
        waiting["call"] == "all_reduce(sum, float32[2])" and "test_stragglers.py" in waiting["site"]
    )
    assert late["awaited"] == round(seconds[1], 2) > 0.2
    assert "for rank 1 in all_reduce(sum, float32[2])" in (tmp_path / "0.log").read_text()
