"""Each way to hang, as a Python program meets it."""

import contextlib
import json
import os
import pickle
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import instep
from harness import command, die, expect, free_port, launch, run


def test_the_errors_family():
    error = pickle.loads(pickle.dumps(instep.TimeoutError("late", ranks=[2])))
    assert (str(error), error.ranks) == ("late", [2])
    for base in (TimeoutError, instep.Error, dist.DistBackendError, RuntimeError):
        assert isinstance(error, base)


@pytest.mark.parametrize("style", ["blocking", "work", "future"])
def test_a_mismatch_names_the_users_lines_and_is_the_cause_of_all_later_errors(style, hosts):
    def step(tensor):
        work = dist.all_reduce(tensor, async_op=style != "blocking")
        (work.get_future() if style == "future" else work).wait()

    def job():
        tensor = torch.ones(8, 4)
        with pytest.raises(instep.MismatchError) as first:
            dist.barrier() if dist.get_rank() == 2 else step(tensor)
        assert tensor.eq(1).all()
        with pytest.raises(instep.MismatchError) as later:
            instep.all_gather(1)
        assert str(later.value) == str(first.value)
        raise first.value

    line = f"test_faults.py:{step.__code__.co_firstlineno + 1} in step"
    facts = "rank 0, rank 1   all_reduce(sum, float32[8, 4])", line, "in job", "fewer batches"
    expect(launch(job, 3, hosts=hosts), instep.MismatchError, [2], *facts)


def test_backward_on_one_rank_gets_its_hint():
    def job():
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        if dist.get_rank() == 0:
            loss.backward()
        instep.all_gather(1)

    expect(launch(job, 3), RuntimeError, None, "only rank 0 called backward()")


@pytest.mark.parametrize("late_call", ["torch", "instep"])
def test_a_late_thread_may_make_the_call_that_a_main_thread_has_skipped(late_call, hosts):
    def job():
        total = torch.ones(1)
        late, other = lambda: dist.all_reduce(total), instep.barrier
        if late_call == "instep":
            late, other = other, late
        thread = threading.Timer(0.5, late)
        thread.start() if dist.get_rank() else late()
        other()
        if dist.get_rank():
            thread.join()
        return total.item()

    assert run(job, 2, hosts=hosts) == [2, 2]


def test_without_such_a_thread_a_skipped_call_is_a_mismatch(hosts):
    def job():
        instep.barrier() if dist.get_rank() else dist.all_reduce(torch.ones(1))

    expect(launch(job, 2, hosts=hosts), instep.MismatchError, None, "all_reduce", "barrier")


def test_a_killed_rank_is_named_although_its_worker_lives(hosts):
    def job():
        if dist.get_rank() == 1:
            if os.fork() == 0:
                time.sleep(60)
            die()
        dist.all_reduce(torch.ones(1 << 20))

    outcomes = launch(job, 3, hosts=hosts, limit=20)
    expect(outcomes[::2], instep.PeerLostError, [1], "rank 1", "all_reduce")


def test_a_rank_that_died_is_named_while_a_new_group_forms():
    def job():
        if dist.get_rank() == 1:
            die()
        dist.new_group([0, 1])

    expect(launch(job, 2, limit=20)[:1], instep.PeerLostError, [1], "SIGKILL")


RAISES = """
import os, sys
import torch.distributed as dist

def main(rank, store):
    dist.init_process_group("instep", store, rank=rank, world_size=2)
    if rank == 1:
        raise KeyError("corrupt sample 17")
    dist.barrier()

if __name__ == "__main__":
    import instep
    if os.fork() == 0:
        main(1, sys.argv[1])
    try:
        main(0, sys.argv[1])
    except instep.PeerLostError as error:
        print(error)
"""


def test_the_others_show_the_exception_that_ended_a_rank(tmp_path):
    (script := tmp_path / "raises.py").write_text(RAISES)
    shown = command(sys.executable, script, f"file://{tmp_path}/store", limit=60).stdout
    assert "lost rank 1" in shown
    assert "KeyError: 'corrupt sample 17'" in shown
    assert "in main" in shown


def crossed_calls():
    groups = [dist.new_group() for _ in range(2)]
    return lambda: dist.all_reduce(torch.ones(1), group=groups[dist.get_rank()]), groups


def test_a_deadlock_across_groups_prints_its_cycle(hosts):
    facts = "rank 0   waits for rank 1", "rank 1   waits for rank 0", "test_faults.py"
    outcomes = launch(lambda: crossed_calls()[0](), 2, hosts=hosts, limit=20)
    expect(outcomes, instep.DeadlockError, [0, 1], *facts)


def test_a_rank_that_skips_new_group_is_a_deadlock():
    outcomes = launch(lambda: dist.barrier() if dist.get_rank() else dist.new_group(), 2, limit=20)
    expect(outcomes, instep.DeadlockError, [0, 1], "the set-up", "barrier()")


@contextlib.contextmanager
def stderr_into(path):
    saved = os.dup(2)
    with path.open("a") as file:
        os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)


@pytest.mark.parametrize("reason", ["thread", "future"])
def test_a_cycle_that_may_not_be_one_is_a_warning_until_its_grace_ends(reason, tmp_path):
    def job():
        call, groups = crossed_calls()
        with stderr_into(tmp_path / "log"):
            if dist.get_rank() == 0 and reason == "future":
                dist.barrier(groups[0], async_op=True).get_future().wait()
            if dist.get_rank() == 0:
                threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
            call()

    outcomes = launch(job, 2, env={"INSTEP_DEADLOCK_GRACE": "3"}, limit=30)
    expect(outcomes, instep.DeadlockError, [0, 1])
    assert (tmp_path / "log").read_text().count("only after 3 s") == 1


def test_asynchronous_calls_in_any_order_and_a_rank_that_holds_the_gil_are_no_error(hosts):
    def job():
        import ctypes

        groups = [dist.new_group() for _ in range(2)][:: 1 - 2 * dist.get_rank()]
        tensors = [torch.ones(1) for _ in groups]
        first = dist.all_reduce(tensors[0], group=groups[0], async_op=True)
        if dist.get_rank() == 1:
            ctypes.PyDLL(None).sleep(4)
        dist.all_reduce(tensors[1], group=groups[1])
        first.wait()
        return torch.cat(tensors).tolist()

    assert run(job, 2, hosts=hosts, env={"INSTEP_HOST_TIMEOUT": "3"}) == [[2, 2]] * 2


def test_a_timeout_says_that_a_rank_is_stopped(hosts):
    def job():
        stopped = instep.all_gather(os.getpid())[1]
        group = dist.new_group(timeout=timedelta(seconds=4))
        if dist.get_rank() == 1:
            return os.kill(stopped, signal.SIGSTOP)
        try:
            dist.barrier(group)
        finally:
            os.kill(stopped, signal.SIGCONT)

    outcomes = launch(job, 2, hosts=hosts, env={"INSTEP_HOST_TIMEOUT": "3"})
    expect(outcomes[:1], instep.TimeoutError, [1], "timeout of 4 s", "is stopped")


@pytest.mark.parametrize("call", [instep.barrier, dist.barrier])
def test_the_timeout_of_init_bounds_every_wait(call):
    def job():
        instep.init(timeout=0.3)
        time.sleep(1.5 * dist.get_rank())
        call()

    expect(launch(job, 2), instep.TimeoutError, [1], "waited for rank 1")


def test_monitored_barrier_names_the_late_ranks():
    def job():
        time.sleep(1.5 * (dist.get_rank() > 0))
        dist.group.WORLD.monitored_barrier(timedelta(seconds=0.3), wait_all_ranks=True)

    expect(launch(job, 3)[:1], instep.TimeoutError, [1, 2], "Ranks 1, 2 failed to pass")


WAITS = {
    "blocking": lambda: instep.all_gather(1),
    "message": lambda: dist.recv(torch.ones(1), 1),
    "work": lambda: dist.barrier(async_op=True).wait(),
    "future": lambda: dist.barrier(async_op=True).get_future().wait(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_interrupts_any_wait_and_ends_the_group(wait, tmp_path):
    def job():
        if dist.get_rank() == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                WAITS[wait]()
            finally:
                (tmp_path / "done").touch()
        while not (tmp_path / "done").exists():
            time.sleep(0.02)
        dist.barrier()

    interrupted, other = launch(job, 2, limit=20)
    assert isinstance(interrupted.error, KeyboardInterrupt), interrupted.traceback
    expect([other], instep.PeerLostError, [0], "was interrupted")


def test_status_shows_who_waits_for_whom_and_leaves_the_job_alone():
    def job():
        pids = instep.all_gather(os.getpid())
        shown = None
        if dist.get_rank() == 1:
            status = sys.executable, "-m", "instep", "status"
            shown = json.loads(command(*status, "--json").stdout), command(*status).stdout, pids
        dist.all_reduce(value := torch.ones(2))
        return shown, value.tolist()

    _, ((listed, text, pids), total) = run(job, 2)
    waiting, running = (next(each for each in listed if each["pid"] == pid) for pid in pids)
    assert total == [2, 2]
    assert (waiting["rank"], waiting["state"], waiting["waits_for"]) == (0, "waiting", [1])
    assert waiting["call"] == "all_reduce(sum, float32[2])"
    assert waiting["seconds"] > 0.1 and "test_faults.py" in waiting["site"]
    assert (running["rank"], running["state"], running["call"]) == (1, "running", "all_gather()")
    assert waiting["job"] == running["job"]
    assert str(pids[0]) in text and "all_reduce(sum, float32[2])" in text


@pytest.mark.skipif(os.geteuid() != 0, reason="takes the privilege to be another user")
def test_another_user_sees_no_job_and_cannot_join_one():
    def job():
        pids = instep.all_gather(os.getpid())
        dist.destroy_process_group() if instep.rank() == 1 else time.sleep(0.5)
        if os.environ["RANK"] == "1":
            os.setuid(65534)
            assert pids[0] not in [each["pid"] for each in instep._core.status()]
        os.environ.pop("MASTER_ADDR")
        os.environ["MASTER_PORT"] = port
        instep._core.set_timeout(1.5)
        instep._core.join_by_launcher()

    port = str(free_port())
    expect(launch(job, 2), instep.TimeoutError, None, "the set-up")


def test_two_jobs_at_once_never_meet():
    def job(number):
        return {instep.combine(number) for _ in range(200)}

    results = {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: run(job, 2, n)})) for n in (1, 10)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {1: [{2}] * 2, 10: [{20}] * 2}
