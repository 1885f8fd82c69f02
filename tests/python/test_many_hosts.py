"""A pretend host for each rank: what groups cost, Gloo's part, and ranks that stop."""

import os
import random
import resource
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import instep
from harness import die, launch, run, wait_for

LARGE = 100_000  # Elements, so that they go by Gloo.


def held(kind):
    return len(list(Path("/proc/self", kind).iterdir()))


def stop_for(seconds):
    subprocess.Popen(["sh", "-c", f"sleep {seconds}; kill -CONT {os.getpid()}"])
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.slow
def test_200_groups_on_16_hosts_fit_in_1024_descriptors():
    def job():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        draw, groups = random.Random(0), []
        for number in range(200):
            ranks = sorted(draw.sample(range(16), 13 if number % 4 == 0 else 16))
            groups.append(group := dist.new_group(ranks))
            if instep.rank() in ranks:
                dist.all_reduce(total := torch.full([20_000], instep.rank()), group=group)
                assert total.eq(sum(ranks)).all()
        dist.barrier()
        return held("fd"), held("task")

    descriptors, threads = map(max, zip(*run(job, 16, hosts=16, limit=240), strict=True))
    print(f"{descriptors} descriptors, {threads} threads")
    assert threads < 60


def test_threads_do_not_grow_with_peers_or_destroyed_groups():
    def job():
        def send_to_all(group):
            for distance in range(1, 6):
                to, source = (instep.rank() + distance) % 6, (instep.rank() - distance) % 6
                work = dist.isend(torch.full([LARGE], instep.rank()), to, group)
                dist.recv(got := torch.full([LARGE], -1), source, group)
                work.wait()
                assert got.eq(source).all()
            dist.all_reduce(got, group=group)

        joined = held("task")
        send_to_all(None)
        assert held("task") <= joined + 2
        dist.barrier()
        before = held("fd"), held("task")
        for _ in range(10):
            send_to_all(group := dist.new_group())
            dist.destroy_process_group(group)
            del group
        while held("fd") > before[0] or held("task") > before[1]:  # Until the job's time limit.
            time.sleep(0.05)
        dist.barrier()

    run(job, 6, hosts=6, limit=60)


@pytest.mark.parametrize("placement", [[0, 1, 2], [0, 1, 1, 2, 3]], ids=str)
def test_large_calls_of_every_kind_equal_a_serial_result(placement):
    size, op = len(placement), dist.ReduceOp

    def job():
        rank = instep.rank()
        whole = torch.randint(-2, 3, (size, LARGE), generator=torch.Generator().manual_seed(0))
        with_nan = whole.float().index_put(
            (torch.tensor(1), torch.tensor(7)), torch.tensor(torch.nan)
        )
        for values, how, serial in (
            (whole.float(), op.SUM, lambda x: x.sum(0)),
            (whole.double(), op.AVG, lambda x: x.sum(0) / size),
            (whole.bfloat16(), op.SUM, lambda x: x.sum(0)),
            (whole * (1 + 2j), op.SUM, lambda x: x.sum(0)),
            (whole.int(), op.PRODUCT, lambda x: x.prod(0).int()),
            (whole.short(), op.MIN, lambda x: x.amin(0)),
            (whole > 1, op.BOR, lambda x: x.any(0)),
            (with_nan, op.MAX, lambda x: x.amax(0)),
        ):
            dist.all_reduce(own := values[rank].clone(), how)
            torch.testing.assert_close(own, serial(values), rtol=0, atol=0, equal_nan=True)
        for lengths in ([LARGE] * size, [LARGE, *range(1, size)]):
            blocks = [whole[at, :length] for at, length in enumerate(lengths)]
            dist.all_gather(got := [each * 0 for each in blocks], blocks[rank])
            torch.testing.assert_close(got, blocks)
            dist.reduce_scatter(own := blocks[rank] * 0, blocks)
            assert torch.equal(own, blocks[rank] * size)
            dist.all_to_all(got := [own * 0 for _ in blocks], [each + rank for each in blocks])
            torch.testing.assert_close(got, [blocks[rank] + at for at in range(size)])
            got = instep.gather(blocks[rank], root=size - 1)
            torch.testing.assert_close(got, blocks if rank == size - 1 else None)
        dist.broadcast(own := whole[rank].clone(), 2)
        assert torch.equal(own, whole[2])

    run(job, size, hosts=placement)


def test_a_sum_that_rounds_has_the_same_bits_on_all_ranks_and_in_every_run():
    def job():
        torch.manual_seed(instep.rank())
        sums = [torch.randn(9), torch.randn(1_500_000)]
        for each in sums:
            dist.all_reduce(each)
        return sums

    found = run(job, 5, hosts=5) + run(job, 5, hosts=5)
    torch.testing.assert_close(found, [found[0]] * 10, rtol=0, atol=0)


@pytest.mark.slow
def test_a_death_reaches_all_past_ranks_that_are_stopped(tmp_path):
    stopped, victim = (1, 2, 4), 7

    def job():
        dist.barrier()
        if instep.rank() in stopped:
            (tmp_path / str(instep.rank())).touch()
            return stop_for(8)
        for rank in stopped:
            wait_for(tmp_path / str(rank))
        time.sleep(0.2)
        start = time.monotonic()
        with pytest.raises(instep.PeerLostError) as caught:
            die() if instep.rank() == victim else dist.barrier()
        return caught.value.ranks, time.monotonic() - start < 6

    found = [outcome.value for outcome in launch(job, 9, hosts=9)]
    assert found == [None if rank in (*stopped, victim) else ([victim], True) for rank in range(9)]


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [2, 3])
def test_a_tensor_may_be_freed_after_a_timeout_while_it_is_still_being_sent(hosts):
    def job():
        peer = instep.all_gather(os.getpid())[1]
        data, group = torch.zeros(1 << 25), dist.new_group(timeout=timedelta(seconds=6))
        instep.barrier()
        dist.all_reduce(data[: 1 << 20], group=group)  # From now on the network borrows.
        if instep.rank() == 0:
            threading.Timer(0.5, os.kill, [peer, signal.SIGSTOP]).start()
        with pytest.raises(instep.TimeoutError):
            while True:
                dist.all_reduce(data, group=group)
        data.untyped_storage().resize_(0)
        if instep.rank() == 0:
            os.kill(peer, signal.SIGCONT)
        return instep.combine(torch.ones(1 << 20), op="sum")[0].item()

    assert run(job, hosts, hosts=hosts) == [hosts] * hosts


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [3, 5])
def test_a_death_amid_large_transfers_leaves_nobody_hanging_or_spinning(hosts):
    def job():
        data, groups = torch.zeros(1 << 22), [dist.new_group() for _ in range(3)]

        def until_lost(group):
            own = data.clone()
            with pytest.raises(instep.PeerLostError) as caught:
                while True:
                    dist.all_reduce(own, group=group)
            return caught.value.ranks

        dist.all_reduce(data)
        with ThreadPoolExecutor() as pool:  # Each call has a network, and so a chance to be caught.
            lost = pool.map(until_lost, groups)
            if instep.rank() == 1:
                time.sleep(1)
                die()
        time.sleep(0.5)
        start = time.process_time()
        time.sleep(2)
        return list(lost), time.process_time() - start < 0.3

    found = [outcome.value for outcome in launch(job, hosts, hosts=hosts)]
    assert found == [None if rank == 1 else ([[1]] * 3, True) for rank in range(hosts)]


@pytest.mark.slow
def test_a_rank_that_is_stopped_in_a_large_message_for_over_the_host_timeout_is_awaited():
    def job():
        data = torch.full([1 << 25], float(instep.rank()))
        dist.barrier()
        if instep.rank() == 1:
            return dist.send(data, 0)
        work = dist.irecv(data, 1)
        while data[0] == 0:
            pass
        stop_for(7)
        work.wait()
        assert data.eq(1).all()

    run(job, 2, hosts=2, env={"INSTEP_HOST_TIMEOUT": "3"})
