"""The stand-in with NCCL's bad manners, under the guard, in init(), and in instep's own calls."""

import inspect
import os
import pickle
import signal
import time
import types
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.distributed_c10d import _get_default_store
from torch.utils._python_dispatch import TorchDispatchMode

import instep
import standin
from harness import GUARD, die, expect, launch, run
from instep import federated
from instep._torch import c10d, guard_hooks
from test_devices import WITH_BACKEND, pretend_gpus

HERE = "test_nccl_manners.py:"


def ones(*shape):
    return torch.ones(*shape or [4]).to("standin")


def guarded(job, ranks=2, **options):
    return launch(
        lambda: job(dist.get_rank()),
        ranks,
        backend="standin",
        limit=30,
        **{"env": GUARD, **options},
    )


def with_init(job, runner=run, ranks=2):
    return runner(lambda: job(instep.rank()), ranks, backend=None, with_standin=True, limit=30)


def test_a_death_while_a_first_batch_connects():
    def job(rank):
        standin.connect_like_nccl()
        if rank == 1:
            time.sleep(0.2)
            die()
        dist.batch_isend_irecv([dist.P2POp(dist.irecv, ones(), 1)])

    expect(guarded(job)[:1], instep.PeerLostError, [1], "recv(", HERE)


def test_a_batched_message_does_not_match_a_plain_one_without_a_bound_device():
    def job(rank):
        standin.connect_like_nccl()
        guard_hooks.connects_lazily = lambda _: True
        group, value = dist.new_group(), ones()
        dist.barrier(group)
        if rank == 0:
            dist.batch_isend_irecv([dist.P2POp(dist.isend, value, 1, group)])
        else:
            dist.recv(value, 0, group)
        dist.barrier(group)

    expect(guarded(job), instep.MismatchError, [0, 1], "batch_isend_irecv()", HERE)


def test_a_death_while_a_new_group_connects_eagerly():
    def job(rank):
        standin.connect_like_nccl()
        die() if rank else dist.new_group(device_id=torch.device("standin:0"))

    expect(guarded(job)[:1], instep.PeerLostError, [1], "new_group()", HERE)


@pytest.mark.parametrize("fault", ["death", "timeout"])
def test_a_driver_that_is_locked_behind_a_stuck_call_hides_no_fault(fault):
    def job(rank):
        group = dist.new_group(timeout=timedelta(seconds=1.5 if fault == "timeout" else 100))
        standin.let_calls_hold_the_driver()
        if rank == 1:
            time.sleep(0.4)
            die() if fault == "death" else _get_default_store().wait(["over"])
            return
        try:
            dist.all_reduce(ones(), group=group, async_op=True).wait()
            standin.synchronize()
        finally:
            _get_default_store().set("over", "")

    kind = instep.PeerLostError if fault == "death" else instep.TimeoutError
    expect(guarded(job)[:1], kind, [1], "all_reduce(", HERE)


@pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d.Backend, "register_abort_hook"),
    reason="this torch has no such watchdog",
)
def test_the_verdict_is_printed_before_the_watchdog_ends_the_process(tmp_path):
    def job(rank):
        os.dup2(os.open(tmp_path / str(rank), os.O_WRONLY | os.O_CREAT), 2)
        dist.barrier()
        dist.all_reduce(ones(), async_op=True) if rank == 0 else (time.sleep(0.2), die())
        standin.end_process_by_watchdog()

    assert guarded(job)[0].exit_code == -signal.SIGABRT
    assert "instep: lost rank 1" in (tmp_path / "0").read_text()


def test_the_flight_recorder_is_dumped_before_the_abort(tmp_path):
    def job(rank):
        torch._C._distributed_c10d._dump_nccl_trace = lambda: pickle.dumps(
            standin.current_stream().query()
        )
        dist.barrier()
        die() if rank else dist.all_reduce(ones())
        standin.synchronize()

    outcomes = guarded(job, env={**GUARD, "TORCH_FR_DUMP_TEMP_FILE": f"{tmp_path}/trace"})
    expect(outcomes[:1], instep.PeerLostError, [1])
    dump = pickle.loads((tmp_path / "trace0").read_bytes())
    if hasattr(dist.distributed_c10d._world, "pg_flight_recorder_hooks"):
        assert dump["entries"][-1]["profiling_name"].startswith("standin:all")
    else:
        assert dump is False


def test_crossed_groups_among_ranks_that_tally():
    def job(rank):
        groups, value = [dist.group.WORLD, dist.new_group()], ones()
        for group in groups:
            dist.barrier(group)
        for group in groups[::-1] if rank == 4 else groups:
            dist.all_reduce(value, group=group)
        standin.synchronize()

    expect(guarded(job, 5, hosts=5), instep.DeadlockError, None, "rank 4", 'group "1"')


def test_init_binds_the_device_and_stands_in_for_nccl():
    def job(rank):
        pretend_gpus("ab", chosen=1 - rank)
        if hasattr(dist.distributed_c10d._DistributedBackendOptions, "process_group"):
            standin.choose_device_like_new_nccl()
        standin.connect_like_nccl()
        instep.init(timeout=20)
        own = torch.ones(1).to(f"standin:{1 - rank}")
        groups = [dist.group.WORLD, dist.new_group(), dist.new_group(backend="standin")]
        for group in groups:
            dist.all_reduce(own, group=group)
            assert dist.get_backend(group) == "standin"
        if rank == 0:  # Nobody else need take part.
            dist.new_group([0], use_local_synchronization=True)
        assert own.item() == 8
        dist.barrier() if rank else dist.all_reduce(torch.ones(1))

    expect(with_init(job, launch), instep.MismatchError, None, "barrier()", "all_reduce(")


def test_a_mesh_splits_the_bound_group():
    if "accelerator" not in inspect.getsource(dist.split_group):
        pytest.skip("this torch splits groups on CUDA alone")

    def job(rank):
        pretend_gpus("ab")
        torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(uuid=rank)
        instep.init()
        group = init_device_mesh("standin", (2, 2)).get_group(1)
        dist.all_reduce(value := torch.tensor([rank]).to(f"standin:{rank % 2}"), group=group)
        dist.barrier(group)
        return value.item(), instep.all_gather(rank, group=group), dist.get_backend(group)

    expected = [(1, [0, 1], "standin")] * 2 + [(5, [2, 3], "standin")] * 2
    assert with_init(job, ranks=4) == expected


@pytest.mark.skipif(not hasattr(dist, "set_timeout"), reason="this torch cannot set the stand-in's")
def test_the_timeout_of_init_reaches_the_device_in_every_group():
    def job(_rank):
        pretend_gpus("ab")
        instep.init(timeout=20)
        groups = [dist.group.WORLD, dist.new_group(), dist.new_group(backend="standin")]
        groups.append(dist.new_group(timeout=timedelta(seconds=30)))
        before = [torch.ops.standin.timeout_of(group.boxed()) // 1000 for group in groups]
        instep.init(timeout=7200)
        return before, [torch.ops.standin.timeout_of(group.boxed()) // 1000 for group in groups]

    assert with_init(job) == [([20, 20, 20, 30], [7200, 7200, 7200, 30])] * 2


def test_a_rank_that_cannot_connect_leaves_nobody_in_init():
    def job(rank):
        pretend_gpus("ab")
        standin.connect_like_nccl()
        if rank == 1:
            plugins = dist.Backend._plugins
            plugins["STANDIN"] = plugins["STANDIN"]._replace(creator_fn=lambda *_: 1 / 0)
        instep.init()

    waiting, failed = with_init(job, launch)
    assert isinstance(failed.error, ZeroDivisionError), failed.traceback
    expect([waiting], instep.PeerLostError, [1], "ZeroDivisionError")


@pytest.mark.parametrize("name", ["cpu:instep,cuda:other", "cuda:other,cpu:instep"])
def test_another_custom_backend_keeps_its_device(name):
    def job():
        def create(options, _):
            return dist.ProcessGroupGloo(options.store, 0, 1)

        dist.Backend.register_backend("other", create, extended_api=True, devices=["cuda"])
        dist.init_process_group(name)
        return [dist.group.WORLD._get_backend(torch.device(x)).name() for x in ("cpu", "cuda")]

    assert run(job, 1, backend=None) == [["instep", "gloo"]]


def own_calls():
    rank, model = instep.rank(), nn.Linear(3, 2).to("standin")
    step = next(iter(instep.Steps(range(2), global_batch_size=2, micro_batch_size=1)))
    return {
        "gather_rows": lambda: instep.gather_rows(ones(1 + rank, 2)),
        "all_gather_rows": lambda: instep.all_gather_rows(ones(2, 2)),
        "global_step": lambda: instep.global_step(model, [([rank], ones(1, 3))], torch.sum),
        "average": lambda: federated.average(model, 1),
        "backward": lambda: step.backward(model, lambda _: model(ones(1, 3)).sum()),
        "predict_windows": lambda: list(
            instep.predict_windows(
                lambda x: x.to("standin") + model.bias[0], [torch.ones(1, 64, 8)], size=(8, 8)
            )
        ),
    }


@pytest.mark.parametrize(
    "name",
    ["gather_rows", "all_gather_rows", "global_step", "average", "backward", "predict_windows"],
)
@pytest.mark.parametrize("env", [{}, GUARD], ids=["unguarded", "guarded"])
@pytest.mark.parametrize("connects", [False, True], ids=["connected", "connecting"])
def test_a_death_in_one_of_insteps_calls_on_the_device_leaves_nothing_hanging(name, env, connects):
    def job():
        call = own_calls()[name]
        if connects:
            standin.connect_like_nccl()
        if instep.rank() == 1:
            dist.all_to_all = dist.all_reduce = c10d.all_gather_into = lambda *_, **__: die()
        with pytest.raises(instep.PeerLostError):
            call()
        standin.current_stream().synchronize()

    survivor, dead = launch(job, 2, backend=WITH_BACKEND, env=env, limit=20)
    assert (survivor.traceback, survivor.exit_code, dead.exit_code) == ("", None, -signal.SIGKILL)


class NoFloatsToTheCpu(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten._to_copy.default and result.is_floating_point():
            assert args[0].is_cpu or not result.is_cpu
        return result


@pytest.mark.parametrize("by_id", [False, True])
def test_rows_and_their_gradients_stay_on_the_device(by_id):
    def moved(device):
        rank = instep.rank()
        ids = [[5, 1, 3], [], [3, 0]][rank]
        rows = (torch.tensor(ids) + 10.0 * rank)[None].expand(2, -1).T.to(device).requires_grad_()
        with NoFloatsToTheCpu():
            at_root = instep.gather_rows(
                rows.detach() if ids else None, ids if by_id and ids else None, root=1
            )
            whole = instep.all_gather_rows(rows, ids if by_id else None)
        weights = torch.arange(float(whole.numel())).view(whole.shape).to(device)
        whole.mul_(weights).sum().backward()
        flags = instep.all_gather_rows(torch.tensor([rank == 1]).to(device))
        assert whole.device.type == device and (rank != 1 or at_root.device.type == device)
        return [each.tolist() for each in (whole, rows.grad, flags, at_root) if each is not None]

    def job():
        assert moved("standin") == moved("cpu")

    run(job, 3, backend=WITH_BACKEND)
