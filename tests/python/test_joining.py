"""What goes wrong while ranks join: late names, old keys, deaths, stops and Ctrl-C."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import instep
from harness import command, die, expect, free_port, launch, run, torchrun
from instep._torch import c10d


def own_rank():
    return int(os.environ["RANK"])


def interrupt_soon():
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()


def before_gloo_connects(action):
    connect = c10d.gloo_group
    c10d.gloo_group = lambda *arguments: (action(), connect(*arguments))[1]


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.slow
def test_a_death_is_named_while_a_third_rank_is_still_late(hosts, victim):
    def job():
        if own_rank() == 2:
            return time.sleep(4)
        if own_rank() == victim:
            threading.Timer(1, die).start()
        start = time.monotonic()
        with pytest.raises(instep.PeerLostError) as caught:
            instep.init()
        return caught.value.ranks, time.monotonic() - start < 4

    assert launch(job, 3, backend=None, hosts=hosts)[1 - victim].value == ([victim], True)


def test_a_rank_that_dies_before_rank_0_arrives_is_named():
    def job():
        threading.Timer(0.3, die).start() if own_rank() == 1 else time.sleep(1.5)
        instep.init()

    expect(launch(job, 2, backend=None)[:1], instep.PeerLostError, [1])


def test_a_death_while_gloo_connects_is_named():
    def job():
        if own_rank() == 1:
            before_gloo_connects(die)
        instep.init()

    first, _, last = launch(job, 3, backend=None, hosts=3, limit=30)
    expect([first, last], instep.PeerLostError, [1])


@pytest.mark.parametrize("stage", ["in the store", "in Gloo"])
@pytest.mark.slow
def test_a_rank_that_is_stopped_for_longer_than_the_host_timeout_is_awaited(stage):
    def stop():
        subprocess.Popen(["sh", "-c", f"sleep 4.5; kill -CONT {os.getpid()}"])
        os.kill(os.getpid(), signal.SIGSTOP)

    def job():
        if own_rank() == 1 and stage == "in Gloo":
            before_gloo_connects(stop)
        elif own_rank() == 1:
            threading.Timer(0.5, stop).start()
        elif own_rank() == 2:
            time.sleep(1)
        instep.init()
        return instep.combine(torch.ones(1)).item()

    assert run(job, 3, backend=None, hosts=3, env={"INSTEP_HOST_TIMEOUT": "3"}) == [3] * 3


def test_ctrl_c_ends_the_wait_for_gloo_and_tells_the_others():
    def job():
        before_gloo_connects(interrupt_soon if own_rank() == 0 else threading.Event().wait)
        instep.init()

    interrupted, other = launch(job, 2, backend=None, hosts=2, limit=30)
    assert isinstance(interrupted.error, KeyboardInterrupt), interrupted.traceback
    expect([other], instep.PeerLostError, [0], "was interrupted")


@pytest.mark.parametrize("ending", [KeyboardInterrupt, instep.TimeoutError])
@pytest.mark.parametrize("store", ["closed", "silent", "unresolved"])
def test_the_wait_for_the_store_can_be_ended(store, ending):
    def job():
        silent = socket.create_server(("127.0.0.1", 0))
        port = silent.getsockname()[1] if store == "silent" else free_port()
        host = "no such name" if store == "unresolved" else "127.0.0.1"  # Never sent to DNS.
        os.environ.update(RANK="1", WORLD_SIZE="2", MASTER_ADDR=host, MASTER_PORT=str(port))
        if ending is KeyboardInterrupt:
            interrupt_soon()
        with pytest.raises(ending):
            instep.init(timeout=None if ending is KeyboardInterrupt else 0.5)
        silent.detach()  # Closing it would wake the thread that is left behind.

    run(job, 1, backend=None, limit=20)


RESTARTED = """
import os, signal, sys, threading, time, instep
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank * attempt)  # Hosts count differently.
if attempt < 2 and rank == attempt:  # The other rank is left in the middle of joining.
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)
time.sleep(0.3 * rank)
instep.init()
print(f"{attempt} {instep.combine(1)}\\n", end="")
"""


@pytest.mark.slow
def test_torchrun_restarts_ranks_in_the_middle_of_joining(tmp_path):
    (script := tmp_path / "train.py").write_text(RESTARTED)
    assert torchrun(script, 2, env={"PET_MAX_RESTARTS": "2"}).splitlines() == ["2 2"] * 2


def test_a_store_serves_one_job_after_another(hosts, tmp_path):
    def job():
        for _ in range(3):
            store = dist.FileStore(str(tmp_path / "store"))
            dist.init_process_group("instep", store=store, rank=own_rank(), world_size=2)
            total = instep.combine(torch.ones(1)).item()
            dist.destroy_process_group()
        return total

    assert (
        run(job, 2, backend=None, hosts=hosts) == run(job, 2, backend=None, hosts=hosts) == [2, 2]
    )


def test_ranks_that_each_make_only_their_own_subgroup_get_its_sums(hosts):
    def job():
        pair = dist.new_group([own_rank() // 2 * 2, own_rank() // 2 * 2 + 1])
        dist.all_reduce(total := torch.tensor(10 ** own_rank()), group=pair)
        return total.item()

    assert run(job, 4, hosts=hosts) == [11, 11, 1100, 1100]


def test_members_that_disagree_about_a_subgroup_are_told():
    def job():
        dist.new_group([[0, 1], [0, 1, 2], [0, 1, 2]][own_rank()])

    expect(launch(job, 3, limit=30), instep.DeadlockError, None, "with rank 0, rank 1, rank 2")


def test_split_groups_can_be_split_again(hosts):
    def job():
        members = [0, 2, 3] if own_rank() != 1 else [1]
        part = dist.group.WORLD.split_group(members, timeout=timedelta(seconds=70))
        pair = part.split_group([0, 2]) if part.size() == 3 else None
        sums = []
        for group in filter(None, (part, pair)):
            group.allreduce([value := torch.tensor([10 ** own_rank()])]).wait()
            sums.append(value.item())
        assert instep.combine(1, group=part) == len(members)
        return sums

    assert run(job, 4, hosts=hosts) == [[1101, 1001], [10], [1101], [1101, 1001]]


def test_a_split_names_a_dead_member():
    def job():
        die() if own_rank() == 1 else dist.group.WORLD.split_group([0, 1])

    expect(launch(job, 2)[:1], instep.PeerLostError, [1])


@pytest.mark.parametrize("made", ["before", "after", "by splitting"])
def test_the_jobs_timeout_holds_in_subgroups_that_have_none(made):
    def job():
        group = dist.new_group() if made == "before" else None
        patient = dist.new_group(timeout=timedelta(seconds=60))
        instep.init(timeout=0.7)
        group = group or (
            dist.new_group()
            if made == "after"
            else patient.split_group([0, 1], timeout=timedelta(seconds=0.7))
        )
        for each in (patient, group):
            time.sleep(1.2 * own_rank())
            each.allreduce([torch.ones(1)]).wait()

    expect(launch(job, 2)[:1], instep.TimeoutError, [1], "all_reduce", "0.7")


IN_A_CONTAINER = """
import ctypes, os, struct, time
# A seccomp filter, under which pidfd_open (434) fails with ENOSYS, as in older containers.
load, jump_if_equal, give = 0x20, 0x15, 0x06
allow, enosys = 0x7FFF0000, 0x50026
rules = [(load, 0, 0, 0), (jump_if_equal, 1, 0, 434), (give, 0, 0, allow), (give, 0, 0, enosys)]
program = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *rule) for rule in rules))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(program))) == 0
import instep
instep.barrier()
time.sleep(0.5 * instep.rank())
instep.barrier()
if instep.rank() == 1:
    os._exit(0)
try:
    instep.barrier()
except instep.PeerLostError as error:
    print("lost", error.ranks)
"""
UNSHARE = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]


@pytest.mark.skipif(
    subprocess.run([*UNSHARE, "true"], capture_output=True).returncode != 0,
    reason="takes the privilege to make PID namespaces",
)
def test_ranks_that_are_each_process_1_tell_slow_from_dead():
    def job():
        return command(*UNSHARE, sys.executable, "-c", IN_A_CONTAINER).stdout

    assert run(job, 2, backend=None) == ["lost [1]\n", ""]
