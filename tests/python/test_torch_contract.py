"""What torch's own code expects of a backend: order, threads, callbacks and error states."""

import copy
import random
import threading
import time

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import instep
from harness import die, expect, launch, peak_memory, reset_peak_memory, run


def test_queued_calls_see_the_results_of_earlier_ones_in_any_layout(hosts):
    def job():
        rank = dist.get_rank()
        time.sleep(0.2 * rank)  # Rank 0 queues all its calls before the first can end.
        strided, aliased = torch.ones(3, 2).t(), torch.full((2,), rank + 1.0)
        gathered = torch.empty(4, 3)
        dist.all_reduce(strided, async_op=True)
        dist.all_reduce(strided, async_op=True)
        dist.all_gather_into_tensor(gathered, strided, async_op=True)
        dist.all_reduce(aliased, async_op=True)
        dist.all_to_all_single(aliased, aliased, async_op=True)
        dist.all_reduce(strided)
        return strided.unique().tolist(), gathered.unique().tolist(), aliased.tolist()

    assert run(job, 2, hosts=hosts) == [([8], [4], [3, 3])] * 2


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_inputs_in_read_only_memory_are_not_written(hosts, step, tmp_path):
    numpy.save(path := tmp_path / "table.npy", numpy.arange(40_000.0))

    def job():
        table = torch.from_numpy(numpy.load(path, mmap_mode="r"))[::step]
        is_root = dist.get_rank() == 0
        dist.broadcast(sent := table if is_root else torch.empty_like(table), 0)
        dist.reduce(total := table.clone() if is_root else table, 0)
        dist.all_gather(both := [torch.empty_like(table) for _ in range(2)], table)
        assert torch.equal(sent, table) and torch.equal(both[0], both[1])
        assert torch.equal(total, table * (2 if is_root else 1))

    run(job, 2, hosts=hosts)


def test_the_average_of_integers_rounds_towards_zero_and_does_not_wrap(hosts):
    values = [[127, -128, 1, -1], [127, -128, 1, -1], [126, -128, 0, -3]]

    def job():
        for dtype in (torch.int8, torch.int16, torch.int32, torch.int64):
            mine = torch.tensor(values[dist.get_rank()], dtype=dtype)
            dist.reduce_scatter_tensor(
                share := torch.empty_like(mine), mine.repeat(3), ReduceOp.AVG
            )
            dist.all_reduce(mine, ReduceOp.AVG, async_op=True).wait()
            assert mine.tolist() == share.tolist() == [126, -128, 0, -1]
        dist.all_reduce(
            pixel := torch.tensor(250 + dist.get_rank(), dtype=torch.uint8), ReduceOp.AVG
        )
        assert pixel == 251
        with pytest.raises(instep.MismatchError):
            dist.all_reduce(
                torch.ones(1, dtype=[torch.int16, torch.int32][dist.get_rank() % 2]), ReduceOp.AVG
            )

    run(job, 3, hosts=hosts)


def test_a_checkpoint_saved_on_a_thread_and_insteps_own_calls_do_not_disturb_each_other(
    hosts, tmp_path
):
    def job():
        for epoch in range(3):
            state = {"weight": torch.full((64,), float(epoch))}
            saving = dcp.async_save(state, checkpoint_id=tmp_path / str(epoch))
            while not instep.combine(saving.done(), op="min"):
                time.sleep(0.002)
            saving.result()
        dcp.load(state := {"weight": torch.empty(64)}, checkpoint_id=tmp_path / "2")
        return state["weight"].unique().tolist()

    assert run(job, 2, hosts=hosts) == [[2]] * 2


def test_ranks_may_make_the_same_calls_on_different_threads(hosts):
    def job():
        results = []

        def calls():
            time.sleep(0.3 * dist.get_rank())
            dist.all_reduce(total := torch.ones(1))
            results.extend([total.item(), instep.combine(2)])

        thread = threading.Thread(target=calls)
        (thread.start(), thread.join()) if dist.get_rank() == 1 else calls()
        return results

    assert run(job, 2, hosts=hosts) == [[2, 4]] * 2


@pytest.mark.parametrize("wait", ["blocking", "work", "future"])
@pytest.mark.parametrize("has_thread", [False, True])
def test_a_call_of_torch_against_one_of_instep_is_named(hosts, wait, has_thread):
    def job():
        if has_thread:  # It could still make the missing call.
            threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
        if dist.get_rank() == 0:
            return instep.combine(1)
        work = dist.all_reduce(torch.ones(2), async_op=wait != "blocking")
        work.get_future().wait() if wait == "future" else work.wait()

    outcomes = launch(job, 2, hosts=hosts, env={"INSTEP_DEADLOCK_GRACE": "0.5"})
    kind = instep.DeadlockError if has_thread else instep.Error
    expect(outcomes, kind, None, "combine()", "all_reduce(sum, float32[2])")


@pytest.mark.parametrize("attached", ["at once", "after all calls"])
def test_calls_from_callbacks_pair_up_whenever_the_callbacks_run(hosts, attached):
    def job():
        dice = random.Random(dist.get_rank())

        def start(value):
            time.sleep(dice.choice([0, 0, 0.002]))
            return dist.all_reduce(torch.tensor([value]), async_op=True).get_future()

        def follow(future, number):
            time.sleep(dice.choice([0, 0, 0.002]))
            return future.then(
                lambda done: (done.value()[0] + start(100 * number).wait()[0]).item()
            )

        for _ in range(30):
            if attached == "at once":
                futures = [follow(start(number), number) for number in range(5)]
            else:
                futures = list(map(follow, [start(number) for number in range(5)], range(5)))
            assert [future.wait() for future in futures] == [202 * number for number in range(5)]

    run(job, 2, hosts=hosts)


def test_powersgd_with_equal_buckets_keeps_the_replicas_equal():
    def job():
        torch.manual_seed(0)
        net = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(6)))
        weights = []
        for patient in (False, True):
            model = DistributedDataParallel(copy.deepcopy(net), bucket_cap_mb=0.003)

            def hook(state, bucket, patient=patient):
                future = powerSGD_hook.powerSGD_hook(state, bucket)
                if patient:  # The reference: one bucket after another.
                    future.wait()
                return future

            model.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), hook)
            optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
            torch.manual_seed(dist.get_rank())
            for _ in range(30):
                optimiser.zero_grad()
                model(torch.randn(8, 32)).square().sum().backward()
                optimiser.step()
            weights.append(torch.nn.utils.parameters_to_vector(model.parameters()).tolist())
        return weights

    first, second = run(job, 2)
    assert first[0] == first[1] == second[0] == second[1]


@pytest.mark.parametrize("then_calls", [False, True])
def test_a_callback_may_wait_for_the_program_but_then_makes_no_call(then_calls):
    def job():
        time.sleep(0.3 * dist.get_rank())
        future = dist.barrier(async_op=True).get_future()
        passed = threading.Event()
        if dist.get_rank() == 0:
            future = future.then(lambda _: passed.wait() and then_calls and dist.barrier())
        dist.barrier()
        passed.set()
        future.wait()

    error = launch(job, 2, limit=20)[0].error
    assert (
        "a future's callback on rank 0 called barrier()" in str(error)
        if then_calls
        else error is None
    )


@pytest.mark.parametrize("backend", ["instep", "gloo"])
def test_torchs_detailed_debugging_leaves_the_checks_to_instep(backend):
    def job():
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        if backend == "gloo":
            instep._job.backend.replace_gloo()
        dist.init_process_group(backend)
        rank, message = dist.get_rank(), torch.ones(1)
        if rank < 2:
            (dist.send, dist.recv)[rank](message, 1 - rank)
        dist.barrier()
        dist.all_reduce(message) if rank == 2 else instep.barrier()

    expect(launch(job, 3, backend=None, limit=30), instep.MismatchError, [2])


@pytest.mark.parametrize("fault", ["TIMEOUT", "COMM_ERROR", "REMOTE_ERROR"])
def test_get_error_tells_the_state_of_the_group(fault):
    def job():
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        if not hasattr(backend, "get_error"):
            return None
        before = backend.get_error().name
        dist.barrier()
        if dist.get_rank() == 1 and fault != "COMM_ERROR":
            return die() if fault == "REMOTE_ERROR" else time.sleep(1)
        instep.init(timeout=0.3 if fault == "TIMEOUT" else 20)
        with pytest.raises(instep.Error):
            dist.all_reduce(torch.ones(1 + dist.get_rank()))
        return before, backend.get_error().name

    outcome = launch(job, 2)[0]
    if outcome.value is None and outcome.error is None:
        pytest.skip("this torch shows get_error() for NCCL alone")
    assert outcome.value == ("SUCCESS", fault), outcome.traceback


@pytest.mark.slow
def test_unreceived_messages_take_bounded_memory_and_can_be_received_in_any_order(hosts):
    count, size = 8000, 4000  # 122 MiB

    def job():
        message = torch.zeros(size)
        if dist.get_rank() == 0:
            works = [dist.isend(message, 1) for _ in range(count)]
            dist.send(torch.ones(1), 1, tag=1)
            return all(work.wait() for work in works)
        before = reset_peak_memory()
        dist.recv(torch.empty(1), 0, tag=1)
        grown = peak_memory() - before
        for _ in range(count):
            dist.recv(message, 0)
        return grown

    sent, grown = run(job, 2, hosts=hosts)
    assert sent and grown < 48 << 20
