"""What the guard says of faults on a device. The last rank is the one at fault."""

import inspect
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.distributed_c10d import _coalescing_manager, _get_default_store
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import instep
import standin
from harness import GUARD, die, expect, launch, run
from instep._torch import guard_hooks

HERE = "test_guard_faults.py:"


def on_standin(job, ranks=3, backend="standin", env=None, **options):
    def once_connected():
        dist.all_reduce(ones())
        dist.barrier()
        job(dist.get_rank() == ranks - 1)

    return launch(
        once_connected, ranks, backend=backend, env={**GUARD, **(env or {})}, limit=30, **options
    )


def ones(count=4, dtype=torch.float32):
    return torch.ones(count, dtype=dtype).to("standin")


def other_size(odd):
    dist.all_reduce(value := ones(2 if odd else 4))
    return value


def other_type(odd):
    dist.all_reduce(
        value := ones(dtype=torch.int32 if odd else torch.float32), async_op=True
    ).wait()
    return value


def other_reduction(odd):
    return functional.all_reduce(ones(), "max" if odd else "sum", dist.group.WORLD).wait()


def other_root(odd):
    dist.broadcast(value := ones(), int(odd))
    dist.all_reduce(value)  # A root needs nobody.
    return value


def barrier_instead(odd):
    dist.barrier() if odd else dist.all_gather_into_tensor(ones(12), ones())
    return ones()


def other_part_coalesced(odd):
    values = [ones(), ones(3 if odd else 5)]
    with _coalescing_manager():
        for value in values:
            dist.all_reduce(value)
    return values[0]


def other_block(odd):
    received = [ones(2) for _ in range(3)]
    dist.all_to_all(received, [ones(9 if odd else 2), ones(2), ones(2)])
    dist.all_reduce(received[0])  # Rank 1's own blocks are right.
    return received[0]


MISMATCHES = {
    other_size: ("all_reduce(sum, float32[2])", "all_reduce(sum, float32[4])"),
    other_type: ("int32[4]", "float32[4]"),
    other_reduction: ("all_reduce(max", "all_reduce(sum"),
    other_root: ("root=0", "root=1"),
    barrier_instead: ("barrier()", "all_gather(float32[4])"),
    other_part_coalesced: ("and 1 more, of 7 elements", "of 9 elements"),
    other_block: ("rank 2 sends float32[9] to rank 0, which expects float32[2]",),
}


@pytest.mark.parametrize("fault", MISMATCHES)
def test_a_mismatch_is_named_before_a_value_is_read(fault, hosts):
    outcomes = on_standin(lambda odd: fault(odd)[0].item(), hosts=hosts)
    expect(outcomes, instep.MismatchError, [2], HERE, f"in {fault.__name__}", *MISMATCHES[fault])


def test_a_finished_call_is_not_read_before_its_notice_has_come():
    """Both launch, and the stand-in hands them each other's bytes at once."""

    def job(odd):
        value = ones(dtype=torch.int32 if odd else torch.float32)
        dist.all_reduce(value, async_op=True).get_future().wait()
        value.tolist()

    for _ in range(3):
        expect(on_standin(job, 2, hosts=2), instep.MismatchError, [1], "int32")


@pytest.mark.parametrize("batched", [False, True])
def test_a_message_that_does_not_fit(batched, hosts):
    def job(odd):
        operation = dist.P2POp(
            dist.isend if odd else dist.irecv, ones(8 if odd else 4), int(not odd)
        )
        work = (
            dist.batch_isend_irecv([operation])[0]
            if batched
            else operation.op(operation.tensor, operation.peer)
        )
        work.wait()
        dist.barrier() if odd else operation.tensor.cpu()

    facts = "send(float32[8], to rank 0)", "recv(float32[4], from rank 1)", HERE
    expect(on_standin(job, 2, hosts=hosts), instep.MismatchError, [0, 1], *facts)


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_a_batch_fewer_is_named_with_the_line_of_backward(sharded):
    def job(odd):
        model = nn.Linear(4, 4).to("standin")
        if sharded:
            fully_shard(model, mesh=init_device_mesh("standin", (3,)))
        else:
            model = DistributedDataParallel(model)
        for step in range(3):
            loss = model(ones()).sum()
            if step < 2 or not odd:
                take_gradients(loss)
        dist.barrier()

    def take_gradients(loss):
        loss.backward()

    line = f"{HERE}{take_gradients.__code__.co_firstlineno + 1} in take_gradients"
    outcomes = on_standin(job)
    expect(outcomes, RuntimeError, None, line, "barrier()", "rank 2 may have had fewer batches")


def test_a_batch_fewer_before_one_of_insteps_own_calls():
    def job(odd):
        if odd:
            instep.barrier()
        dist.all_reduce(value := ones())
        value.cpu()

    outcomes = on_standin(job, 2, backend="cpu:instep,standin:standin")
    expect(outcomes, instep.DeadlockError, [0, 1], "barrier()", "all_reduce(sum", HERE)


@pytest.mark.parametrize("how", ["subgroup", "split"])
def test_a_fault_in_a_smaller_group_reaches_the_whole_job(how):
    if how == "split" and "accelerator" not in inspect.getsource(dist.split_group):
        pytest.skip("this torch splits groups on CUDA alone")

    def job(odd):
        if how == "split":
            dist.group.WORLD.bound_device_id = torch.device("standin:0")
            group = dist.split_group(split_ranks=[[0], [1, 2]])
        else:
            group = dist.new_group([1, 2])
        if dist.get_rank() > 0:
            dist.all_reduce(ones(5 if odd else 4), group=group)
        dist.barrier()

    expect(on_standin(job), instep.MismatchError, [1], "rank 1 (rank 2 of the job)", "float32[5]")


def test_a_replayed_graph_is_checked_and_shows_the_line_of_its_capture():
    def job(odd):
        guard_hooks.observe_graphs(standin.Graph)
        graph, value = standin.Graph(), ones()
        capture(graph, value)
        dist.barrier() if odd else graph.replay()
        value.cpu()

    def capture(graph, value):
        graph.capture_begin()
        dist.all_reduce(value)
        graph.capture_end()

    expect(on_standin(job), instep.MismatchError, [2], "in capture", "barrier()")


@pytest.mark.parametrize("asynchronous", [False, True])
def test_groups_in_crossed_order_on_one_stream(asynchronous, hosts):
    def job(odd):
        groups, value = [dist.group.WORLD, dist.new_group()], ones()
        dist.barrier(groups[1])
        threading.Thread(target=time.sleep, args=[20], daemon=True).start()  # It cannot help.
        with standin.Stream():
            for group in groups[::-1] if odd else groups:
                if work := dist.all_reduce(value, group=group, async_op=asynchronous):
                    work.wait()
        standin.synchronize()

    expect(on_standin(job, hosts=hosts), instep.DeadlockError, [0, 1, 2], 'group "1"', HERE)


def test_a_ring_in_which_all_receive_first():
    def job(_odd):
        rank, value = dist.get_rank(), ones()
        dist.recv(value, (rank - 1) % 3)
        dist.send(value, (rank + 1) % 3)
        value.cpu()

    expect(on_standin(job), instep.DeadlockError, [0, 1, 2], "recv(", "batch_isend_irecv")


def test_large_sends_that_cross_are_an_error_after_the_grace_period():
    def job(odd):
        value = ones(1 << 16)
        dist.send(value, int(not odd))
        dist.recv(value, int(not odd))
        value.cpu()

    outcomes = on_standin(job, 2, env={"INSTEP_DEADLOCK_GRACE": "1"})
    expect(outcomes, instep.DeadlockError, [0, 1], "send(")


READS = {
    "item": lambda value: value[0].item(),
    "copy": lambda value: value.to("cpu", non_blocking=True),
    "nonzero": torch.nonzero,
    "synchronize": lambda _: torch.accelerator.synchronize(),
}


@pytest.mark.parametrize("read", READS)
def test_a_death_with_calls_in_flight_spoils_every_later_read(read):
    def job(odd):
        other, first, second = dist.new_group(), ones(), ones()
        dist.barrier(other)
        standin.keep_busy(60 * odd)
        dist.all_reduce(first, group=other)
        dist.all_reduce(second)
        if odd:
            time.sleep(0.1)
            die()
        with pytest.raises(instep.PeerLostError):
            READS[read](second)
        READS[read](first)

    outcomes = on_standin(job, hosts=1 + (read == "item"))
    expect(outcomes[:2], instep.PeerLostError, [2], "all_reduce(sum", HERE)


def test_a_rank_that_ends_with_an_exception_is_quoted(hosts):
    def job(odd):
        if odd:
            try:
                raise KeyError("a bad sample")
            finally:
                dist.destroy_process_group()
        dist.barrier()

    expect(on_standin(job, hosts=hosts)[:2], instep.PeerLostError, [2], "a bad sample", HERE)


def test_a_timeout_names_the_late_rank_and_its_last_call(hosts):
    def job(odd):
        group = dist.new_group(timeout=timedelta(seconds=1))
        if odd:
            _get_default_store().wait(["over"])
        try:
            dist.all_reduce(value := ones(), group=group)
            value.cpu()
        finally:
            _get_default_store().set("over", "")

    facts = "timeout of 1 s", "its last call, new_group()", HERE
    expect(on_standin(job, hosts=hosts), instep.TimeoutError, [2], *facts)


def test_ctrl_c_ends_a_long_read():
    def job(odd):
        if odd:
            _get_default_store().wait(["over"])
            dist.barrier()
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        dist.all_reduce(value := ones())
        try:
            value.cpu()
        finally:
            _get_default_store().set("over", "")

    pressed, other = on_standin(job, 2)
    assert isinstance(pressed.error, KeyboardInterrupt)
    expect([other], instep.PeerLostError, [0], "was interrupted in all_reduce")


def test_a_backend_that_cannot_be_aborted_ends_the_process(tmp_path):
    def job(odd):
        os.dup2(os.open(tmp_path / str(int(odd)), os.O_WRONLY | os.O_CREAT), 2)
        standin.let_aborts_hang()
        if odd:
            die()
        dist.all_reduce(ones())
        torch.accelerator.synchronize()

    stuck, _ = on_standin(job, 2, env={"INSTEP_ABORT_GRACE": "0.5"})
    assert stuck.exit_code == 1
    verdict, last_words = (tmp_path / "0").read_text().split("instep: ")[-2:]
    assert verdict.startswith("lost rank 1") and HERE in verdict
    assert "could not be aborted within 0.5 s" in last_words


def test_init_turns_the_guard_on_and_a_new_job_starts_clean(tmp_path):
    def job():
        rank, group = dist.get_rank(), dist.new_group()
        instep.init(guard=True)
        with pytest.raises(instep.MismatchError, match='group "1"'):
            dist.all_reduce(value := ones(4 + rank), group=group)
            value.cpu()
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        dist.all_reduce(value := ones().cpu())
        with pytest.raises(instep.MismatchError):
            dist.all_reduce(torch.ones(1 + rank))
        return value[0].item()

    assert run(job, 2, backend="standin") == [2, 2]


@pytest.mark.gpu
def test_an_abort_on_one_gpu_frees_a_read_and_spoils_it():
    """Each rank has a real NCCL group of its own, so that one card serves both."""

    def job():
        rank = dist.get_rank()
        alone = [dist.new_group([each], backend="nccl") for each in range(2)][rank]
        dist.all_reduce(value := torch.ones(4, device="cuda"), group=alone)
        assert value.tolist() == [1] * 4
        dist.barrier()
        torch.cuda._sleep(2_000_000_000)  # About a second.
        dist.all_reduce(value, group=alone)
        if rank == 1:
            die()
        dist.barrier(async_op=True)
        with pytest.raises(instep.PeerLostError):
            value.cpu()
        dist.destroy_process_group()
        return value.cpu().shape

    survivor, _ = launch(job, 2, backend="gloo", env=GUARD)
    assert survivor.value == (4,), survivor.traceback


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("fault", ["size", "death", "order"])
def test_real_nccl_on_two_gpus(fault):
    def job():
        torch.cuda.set_device(rank := dist.get_rank())
        groups = [dist.group.WORLD, dist.new_group()]
        for group in groups:
            dist.all_reduce(torch.ones(1, device="cuda"), group=group)
        torch.cuda.synchronize()
        if rank == 1 and fault == "death":
            die()
        value = torch.ones(4 + rank * (fault == "size"), device="cuda")
        for group in groups[::-1] if rank == 1 and fault == "order" else groups:
            dist.all_reduce(value, group=group)
        value.cpu()

    kind = {"size": instep.MismatchError, "death": instep.PeerLostError}.get(
        fault, instep.DeadlockError
    )
    expect(launch(job, 2, backend="nccl", env=GUARD)[:1], kind, None, "rank 1", HERE)
