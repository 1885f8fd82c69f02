"""Correct programs under the guard: the same bits, no alarm, and no call that waits."""

import os
import sys
import time
import weakref
from datetime import timedelta
from typing import NamedTuple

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
from harness import GUARD, command, launch, run
from instep._torch import guard_hooks


class Target(NamedTuple):
    device: str
    backend: str

    def run(self, fn, *args, env=GUARD, **options):
        ranks = min(2, torch.cuda.device_count()) if self.device == "cuda" else 2

        def on_own_device():
            if self.device == "cuda":
                torch.cuda.set_device(dist.get_rank())
            return fn(self.device, *args)

        return run(on_own_device, ranks, backend=self.backend, env=env, **options)


STANDIN, GLOO = Target("standin", "standin"), Target("cpu", "gloo")
NCCL = pytest.param(Target("cuda", "nccl"), marks=pytest.mark.gpu)


def targets(*chosen):
    return pytest.mark.parametrize("target", chosen, ids=lambda each: each.backend)


def last_call():
    """As `instep status` shows it, which proves that the guard has seen the call."""
    (own,) = (each for each in instep._core.status() if each["pid"] == os.getpid())
    return own["call"].decode()


def train(device, sharded):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)).to(device)
    if sharded:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh)
    else:
        model = DistributedDataParallel(model, bucket_cap_mb=1e-4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    torch.manual_seed(1 + dist.get_rank())
    losses = []
    for _ in range(4):
        (loss := model(torch.randn(5, 6).to(device)).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, last_call() if os.environ.get("INSTEP_GUARD") else None


@targets(STANDIN, GLOO, NCCL)
@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_training_has_the_same_bits(target, sharded):
    plain = target.run(train, sharded, env={})
    guarded = target.run(train, sharded, hosts=2)
    assert [losses for losses, _ in guarded] == [losses for losses, _ in plain]
    assert len(set(plain[0][0])) == 4
    if len(guarded) > 1:  # FSDP2 makes no call for one rank.
        assert guarded[0][1].startswith(("reduce_scatter(", "all_reduce("))


def every_kind_of_call(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    total, after, before = size * (size + 1) / 2, (rank + 1) % size, (rank - 1) % size

    def own(*shape):
        return torch.full(shape, rank + 1.0).to(device)

    dist.all_reduce(summed := own(2, 3) if rank else own(6))  # Backends ignore shapes.
    assert summed.flatten().tolist() == [total] * 6
    dist.broadcast(sent := own(2), size - 1, async_op=True).wait()
    assert sent.tolist() == [size] * 2
    dist.all_gather_into_tensor(gathered := own(size), own(1))
    dist.all_gather(listed := [own(1) for _ in range(size)], own(1))
    assert gathered.tolist() == [each.item() for each in listed] == list(range(1, size + 1))
    dist.reduce_scatter_tensor(share := own(2), own(2 * size))
    assert share.tolist() == [total] * 2
    dist.barrier(async_op=True).wait()
    dist.barrier()

    with _coalescing_manager():
        dist.all_reduce(first := own(1))
        dist.all_reduce(second := own(5))
    assert (first.item(), second[4].item(), last_call()) == (
        total,
        total,
        "all_reduce(sum, float32[1])",
    )
    assert functional.all_reduce(own(3), "max", dist.group.WORLD).tolist() == [size] * 3
    assert last_call() == "all_reduce(max, float32[3])"

    if size > 1:
        ring = [dist.P2POp(dist.isend, own(1 << 16), after)]
        ring.append(dist.P2POp(dist.irecv, received := own(1 << 16), before))
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        assert received[-1].item() == before + 1
    pair = dist.new_group([0, size - 1][:size])
    dist.all_reduce(paired := own(7), group=pair)
    assert (paired[0].item(), last_call()) == (total, "all_reduce(sum, float32[7])")


@targets(STANDIN, GLOO, NCCL)
def test_every_kind_of_call_passes(target, hosts):
    target.run(every_kind_of_call, hosts=hosts)


@targets(STANDIN, NCCL)
def test_one_rank_may_replay_a_graph_while_another_runs_its_calls(target):
    def job(device):
        dist.all_reduce(value := torch.ones(3).to(device))
        if device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                dist.all_reduce(value)
        else:
            guard_hooks.observe_graphs(standin.Graph)
            (graph := standin.Graph()).capture_begin()
            dist.all_reduce(value)
            time.sleep(0.1)  # The watcher would query the first call's event meanwhile.
            graph.capture_end()
        dist.broadcast(value, 0)
        for _ in range(3):
            dist.all_reduce(value) if dist.get_rank() else graph.replay()
        assert last_call() == "all_reduce(sum, float32[3])"
        dist.barrier()
        assert value.tolist() == [dist.get_world_size() ** 4] * 3

    target.run(job)


def on_standin(job, ranks=2, **options):
    return run(job, ranks, backend="standin", env=GUARD, **options)


def ones(count=4):
    return torch.ones(count).to("standin")


@targets(STANDIN, GLOO)
def test_neither_a_call_nor_an_unrelated_read_waits_for_a_peer(target, hosts):
    def job(device):
        store, rank = _get_default_store(), dist.get_rank()
        values = [torch.ones(4).to(device) for _ in range(700)]  # More than a ring holds.
        unrelated, message = torch.ones(()).to(device), torch.ones(1).to(device)
        if rank == 1:
            store.wait(["ahead"])
        works = [dist.all_reduce(value, async_op=True) for value in values]
        operation = dist.P2POp(dist.isend if rank else dist.irecv, message, 1 - rank)
        works += dist.batch_isend_irecv([operation])
        assert unrelated.item() == 1
        store.set("ahead", "")
        for work in works:
            work.wait()
        assert values[-1].tolist() == [2] * 4

    target.run(job, hosts=hosts)


def test_crossed_calls_on_streams_of_their_own_are_no_deadlock():
    def job():
        groups, values = [dist.group.WORLD, dist.new_group()], [ones(), ones()]
        streams = [standin.Stream(), standin.Stream()]
        for group in groups:
            dist.barrier(group)
        for turn, which in enumerate((1, 0) if dist.get_rank() else (0, 1)):
            with streams[which]:
                standin.keep_busy(0.8 * (1 - turn))
                dist.all_reduce(values[which], group=groups[which])
        standin.synchronize()
        return [value[0].item() for value in values]

    assert on_standin(job) == [[2, 2]] * 2


def test_small_messages_may_both_be_sent_first_with_any_tags():
    def job():
        peer, sent, received = 1 - dist.get_rank(), ones() * dist.get_rank(), ones()
        standin.keep_busy(1)
        dist.send(sent, peer, tag=1)
        dist.recv(received, peer, tag=2)
        return received[0].item()

    assert on_standin(job) == [1, 0]


def test_a_rank_may_leave_while_the_others_devices_lag(hosts):
    def job():
        dist.barrier()
        value = ones() * (1 + dist.get_rank())
        if dist.get_rank() == 1:
            dist.send(value, 0)
            standin.synchronize()
            dist.destroy_process_group()
            os._exit(0)
        standin.keep_busy(1.2)
        dist.recv(value, 1)
        return value[0].item()

    stayed, left = launch(job, 2, backend="standin", env=GUARD, hosts=hosts)
    assert (stayed.value, left.exit_code) == (2, 0), stayed.traceback


def test_a_call_that_one_ranks_backend_refuses_may_be_made_again():
    def job():
        if dist.get_rank() == 1:
            with pytest.raises(ValueError, match="dense"):
                dist.all_reduce(ones(8)[::2])
        dist.all_reduce(value := ones())
        dist.barrier()
        return value[0].item()

    assert on_standin(job) == [2, 2]


def test_an_awaited_call_frees_its_tensors_while_the_device_lags():
    def job():
        value = ones()
        standin.keep_busy(0.5)
        dist.all_reduce(value, async_op=True).wait()
        storage = weakref.ref(value.untyped_storage())
        del value
        assert storage() is None
        dist.barrier()

    on_standin(job)


def test_torchs_watchdog_stays_on_behind_the_guards_timeout():
    def job():
        group = dist.new_group(timeout=timedelta(seconds=40))
        dist.all_reduce(ones(), group=group)
        dist.barrier(group)
        return torch.ops.standin.timeout_of(group.boxed())

    assert on_standin(job) == [70_000] * 2


def test_what_gloo_allows_in_messages_stays_allowed(hosts):
    def job():
        if dist.get_rank() > 0:
            sends = [dist.isend(torch.ones(tag), 0, tag=tag) for tag in (2, 3)]
            dist.send(torch.ones(1), 0, tag=1)
            dist.barrier()
            for work in sends:
                work.wait()
            return None
        from_any = [dist.irecv(torch.zeros(1), tag=1) for _ in range(2)]
        dist.barrier()
        for work in from_any:
            work.wait()
        for source in (2, 1):
            for tag in (3, 2):
                dist.recv(roomy := torch.zeros(4), source, tag=tag)
                assert roomy.sum() == tag
        return sorted(work._source_rank() for work in from_any)

    assert run(job, 3, backend="gloo", env=GUARD, hosts=hosts)[0] == [1, 2]


def test_a_receive_on_gloo_may_stay_open_past_the_timeout():
    def job():
        group = dist.new_group(timeout=timedelta(seconds=0.5))
        dist.barrier()
        if dist.get_rank() == 0:
            work = dist.irecv(value := torch.zeros(1), 1, group)
        time.sleep(1)
        dist.barrier()
        dist.send(value := torch.ones(1), 0, group) if dist.get_rank() else work.wait()
        return value.item()

    assert run(job, 2, backend="gloo", env=GUARD) == [1, 1]


def test_a_timeout_that_torch_extends_is_extended():
    def job():
        group = dist.new_group(timeout=timedelta(seconds=0.2))
        dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=30))
        time.sleep(0.8 * dist.get_rank())
        dist.all_reduce(value := ones(), group=group)
        return value[0].item()

    assert on_standin(job) == [2, 2]


def test_a_waits_own_timeout_on_gloo_ends_nothing():
    def job():
        store = _get_default_store()
        if dist.get_rank() == 1:
            store.wait(["tried"])
        work = dist.all_reduce(value := torch.ones(1), async_op=True)
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="timed out"):
                work.wait(timedelta(milliseconds=50))
            assert not work.is_completed()
            store.set("tried", "")
        work.wait()
        return value.item(), work.get_future().value()[0].item(), work.is_completed()

    assert run(job, 2, backend="gloo", env=GUARD) == [(2, 2, True)] * 2


def test_nothing_is_hooked_without_the_setting_and_a_fake_group_is_left_alone():
    script = """if True:
        import sys, torch, torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
        dist.all_reduce(torch.ones(1))
        print("instep._job.guarding" in sys.modules)
        print("BackendSelect" in torch._C._dispatch_dump("c10d::send"))
    """
    assert command(sys.executable, "-c", script).stdout.split()[1] == "False"
    assert command(sys.executable, "-c", script, env=GUARD).stdout.split() == ["True", "False"]
