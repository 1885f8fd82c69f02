"""Faults on Gloo under the guard. Gloo cannot be aborted, and yet every rank gets an exception."""

import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import instep
from harness import GUARD, command, die, expect, free_port, launch

HERE = "test_guard_gloo.py:"


def on_gloo(job, ranks=3, limit=60, **options):
    return launch(
        lambda: job(dist.get_rank()), ranks, backend="gloo", env=GUARD, limit=limit, **options
    )


def ones(count):
    return torch.ones(count)


def ranks_list(count, root=None):
    return [ones(count) for _ in range(3)] if root in (None, dist.get_rank()) else None


CALLS = {
    "reduce": lambda n: dist.reduce(ones(n), 0),
    "gather": lambda n: dist.gather(ones(n), ranks_list(n, 0), 0),
    "scatter": lambda n: dist.scatter(ones(n), ranks_list(n, 0), 0),
    "all_gather": lambda n: dist.all_gather(ranks_list(n), ones(n)),
    "reduce_scatter": lambda n: dist.reduce_scatter(ones(n), ranks_list(n)),
    "all_to_all": lambda n: dist.all_to_all_single(ones(3 * n), ones(3 * n)),
    "all_gather(": lambda n: functional.all_gather_into_tensor_coalesced(
        [ones(n), ones(1)], dist.group.WORLD
    )[0].wait(),
}


@pytest.mark.parametrize("name", CALLS)
def test_sizes_are_compared_in_every_collective(name):
    def job(rank):
        CALLS[name](4)
        CALLS[name](5 if rank == 2 else 4)
        dist.barrier()

    expect(
        on_gloo(job), instep.MismatchError, None, "at call 2", name, "rank 2", "float32[5]", HERE
    )


def test_a_mismatch_across_hosts_never_reaches_gloo():
    outcomes = on_gloo(lambda rank: dist.all_reduce(ones(9 if rank == 2 else 4)), hosts=3)
    expect(outcomes, instep.MismatchError, [2], "float32[9]")


def test_ddp_with_a_batch_fewer(hosts):
    def job(rank):
        model = DistributedDataParallel(nn.Linear(4, 4))
        for _ in range(3 if rank == 2 else 4):
            model(ones(4)).sum().backward()
        dist.barrier()

    expect(on_gloo(job, hosts=hosts), RuntimeError, None, "rank 2 may have had fewer batches", HERE)


@pytest.mark.slow
def test_a_compiled_function_shows_the_users_file():
    def summed(value):
        return functional.all_reduce(value, "sum", dist.group.WORLD)

    # With an empty cache, Inductor's compiler needs over a minute on a loaded machine.
    outcomes = on_gloo(lambda rank: torch.compile(summed)(ones(4 + rank)).tolist(), 2, limit=280)
    expect(outcomes, RuntimeError, None, "float32[5]")
    assert str(outcomes[0].error).count(HERE) == 2


@pytest.mark.parametrize("source", [1, None])
def test_a_receive_from_a_dead_rank(source, hosts):
    def job(rank):
        dist.barrier()
        if rank == 1:
            time.sleep(0.2)
            die()
        dist.recv(ones(1), source)

    expect(on_gloo(job, 2, hosts=hosts)[:1], instep.PeerLostError, [1], "recv(", HERE)


def test_a_future_gets_the_timeout():
    def job(rank):
        group = dist.new_group(timeout=timedelta(seconds=0.5))
        dist.barrier(group)
        if rank == 0:
            dist.all_reduce(ones(1), group=group, async_op=True).get_future().wait()
        time.sleep(1)
        dist.barrier()

    expect(on_gloo(job, 2), instep.TimeoutError, [1], "timeout of 0.5 s", HERE)


def test_an_unedited_script_ends_with_the_verdict(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "if dist.get_rank(): dist.barrier()\n"
        "dist.all_reduce(torch.ones(3))\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    done = command(*torchrun, *address, script, env=GUARD, check=False, limit=60)
    assert done.returncode != 0
    for fact in ("instep.MismatchError", "train.py:3 in <module>", "train.py:4 in <module>"):
        assert fact in done.stderr
