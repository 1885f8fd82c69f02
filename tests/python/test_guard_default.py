"""The guard that init() turns on for Gloo: what it finds, and that it does no harm."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.distributed_c10d import _get_default_store

import instep
from harness import GUARD, command, die, expect, launch, run

HERE = "test_guard_default.py:"


def guarded(job, ranks=2, runner=run, **options):
    def after_init():
        instep.init()
        return job(dist.get_rank())

    return runner(after_init, ranks, backend="gloo", limit=60, **options)


def three_in_another_type(group=None):
    value = torch.tensor([3], dtype=torch.int32 if dist.get_rank() else torch.float32)
    dist.all_reduce(value, group=group)


def test_a_later_gloo_group_is_checked_but_no_device():
    def job():
        instep.init()
        dist.all_reduce(
            torch.ones(1, dtype=[torch.int32, torch.float32][dist.get_rank()]).to("standin")
        )
        three_in_another_type(dist.new_group(backend="gloo"))

    outcomes = launch(job, 2, backend="cpu:instep,standin:standin")
    expect(outcomes, instep.MismatchError, [1], 'group "1"', "int32[1]", HERE)


@pytest.mark.parametrize("env", [{}, GUARD], ids=["default", "variable"])
def test_false_turns_it_off_and_a_later_init_leaves_it_so(env):
    def job(_rank):
        instep.init(guard=False)
        instep.init(timeout=50)
        three_in_another_type()

    guarded(job, env=env)


def test_a_later_job_without_init_is_not_guarded(tmp_path):
    def job(rank):
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        three_in_another_type()

    guarded(job)


@pytest.mark.parametrize(("first_call", "hosts"), [("barrier", 1), ("all_reduce", 2)])
def test_calls_of_two_threads_keep_their_order(first_call, hosts):
    def job(rank):
        first, second, store = torch.ones(4), torch.full((4,), 100.0), _get_default_store()

        def later():
            while not instep._core.status() or first_call not in own_last_call():
                time.sleep(0.01)
            time.sleep(0.1)
            work = dist.all_reduce(second, async_op=True)
            store.set("both are made", "")
            work.wait()

        if rank == 1:
            store.wait(["both are made"])
        else:
            (thread := threading.Thread(target=later)).start()
        dist.barrier() if first_call == "barrier" else dist.all_reduce(first)
        dist.all_reduce(second) if rank == 1 else thread.join()
        return first[0].item(), second[0].item()

    def own_last_call():
        (own,) = (each for each in instep._core.status() if each["pid"] == os.getpid())
        return own["call"].decode()

    assert guarded(job, hosts=hosts) == [(1 if first_call == "barrier" else 2, 200)] * 2


def test_a_queued_call_is_finished_when_the_job_ends():
    def job(rank):
        time.sleep(0.7 * rank)
        dist.all_reduce(total := torch.ones(1), async_op=rank == 0)
        dist.destroy_process_group()
        return total.item()

    assert guarded(job) == [2, 2]


@pytest.mark.slow
def test_a_sender_may_end_while_its_receiver_is_stopped():
    def job(rank):
        dist.all_reduce(receiver := torch.tensor([rank * os.getpid()]))
        values = list(torch.arange(1000.0)[:, None] * (rank == 0))
        works = [dist.irecv(each, 0) for each in values] if rank else []
        dist.barrier()
        if rank == 0:
            time.sleep(0.3)
            os.kill(receiver.item(), signal.SIGSTOP)
            threading.Timer(3.5, os.kill, [receiver.item(), signal.SIGCONT]).start()
            for each in values:
                dist.send(each, 1)
            dist.destroy_process_group()
        for work in works:
            work.wait()
        return values[-1].item()

    assert guarded(job) == [999, 999]


@pytest.mark.slow
def test_a_slow_callback_is_no_deadlock():
    def job(rank):
        other, value = dist.new_group(), torch.ones(1)

        def work_and_sum(_=None):
            time.sleep(3.5 * rank)
            dist.all_reduce(value)

        time.sleep(0.5 - 0.5 * rank)  # So that rank 1's callback runs on Gloo's thread.
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        future = future.then(work_and_sum) if rank else work_and_sum(future.wait()) or future
        dist.barrier(other)
        future.wait()
        return value.item()

    assert guarded(job) == [2, 2]


def test_a_monitored_barrier_that_fails_ends_nothing_else():
    def job(rank):
        probe = dist.new_group()
        if rank == 0:
            with pytest.raises(RuntimeError, match="Rank 1 failed to pass monitoredBarrier"):
                dist.monitored_barrier(probe, timedelta(seconds=0.2))
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    assert guarded(job) == [2, 2]


def test_a_destroyed_group_gives_back_its_threads():
    def job(_rank):
        counts = []
        for _ in range(4):
            group = dist.new_group()
            dist.all_reduce(torch.ones(1), group=group)
            dist.barrier()
            dist.destroy_process_group(group)
            del group
            counts.append(len(list(Path("/proc/self/task").iterdir())))
        return counts[-1] - counts[0]

    assert max(guarded(job)) < 3  # A group has three, and one may be just ending.


def test_views_that_gloo_would_get_wrong_are_copied():
    def job(rank):
        table = torch.arange(6.0).view(3, 2).requires_grad_()
        column = table[:, 0]
        work = dist.all_reduce(column, async_op=True)
        assert work.get_future().wait()[0] is column and work.get_future().value()[0] is column
        assert table.tolist() == [[0, 1], [4, 3], [8, 5]]

        square = torch.arange(4.0).view(2, 2)
        square = square.T.contiguous().T if rank else square
        dist.broadcast(square, 1)
        dist.all_reduce(square)
        assert square.tolist() == [[0, 2], [4, 6]]

        both = torch.zeros(2, 2)
        dist.all_gather(list(both.T), torch.tensor([rank + 1.0]).expand(2))
        assert both.tolist() == [[1, 2], [1, 2]]
        dist.recv(both[:, 1], 0) if rank else dist.send(square[:, 1], 1)
        assert rank == 0 or both.tolist() == [[1, 2], [1, 6]]

        blocks = torch.arange(2.0 * rank, 2 * rank + 2).repeat_interleave(1 << 18)
        dist.all_to_all_single(blocks, blocks)
        assert blocks.view(2, -1).mean(1).tolist() == [rank, rank + 2]
        with pytest.raises(ValueError, match="expanded"):
            dist.all_reduce(torch.ones(1).expand(2))
        dist.barrier()

    guarded(job)


def test_a_new_group_that_one_rank_leaves_out():
    def job(rank):
        if rank < 2:
            dist.new_group([0, 1])
        dist.new_group()

    facts = "new_group()", "torch's group 1", "torch's group 2", HERE
    expect(guarded(job, 3, launch), instep.MismatchError, [2], *facts)


def test_a_death_before_a_new_group():
    outcomes = guarded(lambda rank: die() if rank else dist.new_group(), runner=launch)
    expect(outcomes[:1], instep.PeerLostError, [1], "new_group()", HERE)


def test_sharded_layers_of_one_size_are_told_apart():
    class Stack(nn.ModuleList):
        def forward(self, inputs, only):
            return self[only](inputs)

    def job(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = type("Root", (nn.Module,), {"forward": lambda self, *x: self.stack(*x)})()
        model.stack = Stack([nn.Linear(4, 4), nn.Linear(4, 4)])
        for module in (*model.stack, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        model(torch.ones(4), 0).sum().backward()
        model(torch.ones(4), rank)

    expect(guarded(job, runner=launch), instep.MismatchError, [1], "for stack.0", "for stack.1")


@pytest.mark.slow
def test_fsdp_is_not_imported_for_the_guard_but_is_watched_once_it_is():
    script = """if True:
        import sys, torch.distributed as dist, instep
        instep.init(guard=True)
        print("torch.distributed.fsdp" in sys.modules)
        from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
        print(FSDPParamGroup.unshard.__code__.co_filename.endswith("patching.py"))
    """
    assert command(sys.executable, "-c", script).stdout.split() == ["False", "True"]


# From five ranks on several hosts, a tally stands for most notices.

FIVE = [0, 1, 2, 0, 3]


@pytest.mark.parametrize("fault", ["size", "block"])
def test_a_tally_finds_a_mismatch(fault):
    def job(rank):
        dist.all_reduce(torch.ones(2))
        if fault == "size":
            dist.all_reduce(torch.ones(3 if rank == 4 else 2))
        sizes = [1, 2 if rank == 4 else 1, 1, 1, 1]
        dist.all_to_all_single(torch.ones(5), torch.ones(sum(sizes)), [1] * 5, sizes)

    fact = "float32[3]" if fault == "size" else "rank 4 sends float32[2] to rank 1"
    expect(guarded(job, 5, launch, hosts=FIVE), instep.MismatchError, [4], fact, HERE)


def test_a_stalled_tally_names_only_the_late_rank():
    def job(rank):
        group = dist.new_group()
        group._get_backend(torch.device("cpu")).options._timeout = timedelta(seconds=2)
        dist.barrier()
        if rank == 2:
            _get_default_store().wait(["over"])
        try:
            dist.barrier(group)
        finally:
            _get_default_store().set("over", "")

    expect(guarded(job, 5, launch, hosts=FIVE), instep.TimeoutError, [2], HERE)


def test_a_tally_names_a_dead_rank():
    def job(rank):
        dist.barrier()
        die() if rank == 4 else dist.all_reduce(torch.ones(1))

    expect(guarded(job, 5, launch, hosts=FIVE)[:4], instep.PeerLostError, [4], HERE)
