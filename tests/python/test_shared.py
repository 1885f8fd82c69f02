"""shared_zeros, and the shared buffers that DDP, FSDP2 and instep's own sums get unasked."""

import os
import re
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import instep
from harness import die, expect, launch, run
from instep import federated

MIB = 1 << 20
MANY = 300_000  # Enough floats to be used in place, even where ranks outnumber cores.


def heap_mappings():
    """(start, end, file) of each."""
    lines = re.findall(
        r"(\w+)-(\w+) \S+ \w+ \S+ (\d+) .*instep-buffers", Path("/proc/self/maps").read_text()
    )
    return [(int(start, 16), int(end, 16), file) for start, end, file in lines]


def is_shared(tensor):
    return any(start <= tensor.data_ptr() < end for start, end, _ in heap_mappings())


def heaps_in_use():
    """More than one once this rank has used a peer's buffer in place."""
    return len({file for *_, file in heap_mappings()})


def held_bytes():
    """The memory behind this rank's and its peers' shared buffers."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    files = [link.stat() for link in links if "instep-buffers" in str(link.readlink())]
    return sum({file.st_ino: file.st_blocks * 512 for file in files}.values())


def noise(*shape, rank=None):
    seed = instep.rank() if rank is None else rank
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(400, 400), nn.Tanh(), nn.Linear(400, 400))


@pytest.mark.parametrize("size", [(), (3,), (2, 3), ((2, 3),), (torch.Size([4, 1]),), (2, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.bfloat16, torch.complex128])
def test_it_is_like_zeros(size, dtype):
    made, expected = (
        instep.shared_zeros(*size, dtype=dtype),
        torch.zeros(*size or [()], dtype=dtype),
    )
    torch.testing.assert_close(made, expected, check_stride=True)
    assert made._base is None and is_shared(made) == bool(made.numel())


@pytest.mark.parametrize(
    ("size", "dtype", "error", "words"),
    [
        (-1, torch.int8, ValueError, "size"),
        (2.5, torch.int8, TypeError, "size"),
        (2, "float32", TypeError, "dtype"),
        (1 << 50, torch.int8, MemoryError, "1125899906842624 bytes of shared memory"),
        ((1 << 40, 1 << 40), torch.int8, MemoryError, "shared memory"),
    ],
)
def test_a_bad_request_is_named(size, dtype, error, words):
    with pytest.raises(error, match=words):
        instep.shared_zeros(size, dtype=dtype)


@pytest.mark.parametrize(("ranks", "hosts"), [(2, 1), (3, 1), (4, 2)])
def test_collectives_give_the_bits_of_ordinary_memory(ranks, hosts):
    def results(zeros):
        def filled(*shape):
            return zeros(1 + shape[0], *shape[1:])[1:].copy_(noise(*shape))

        total, halves, sent = filled(MANY), zeros(MANY, dtype=torch.bfloat16), filled(MANY)
        dist.all_reduce(total, dist.ReduceOp.AVG)
        dist.all_reduce(halves.copy_(sent), async_op=True).wait()
        dist.broadcast(sent, 1)
        gathered, scattered, swapped = zeros(ranks * MANY), zeros(MANY), zeros(ranks, MANY)
        dist.all_gather_into_tensor(gathered, filled(MANY))
        dist.reduce_scatter_tensor(scattered, filled(ranks * MANY))
        dist.all_to_all_single(swapped, filled(ranks, MANY))
        strided = filled(MANY, 2)[:, 0]
        dist.all_reduce(strided)
        return [total, halves, sent, gathered, scattered, swapped, strided]

    def job():
        early = instep.shared_zeros(MANY).add_(1)
        instep.init()
        expected = results(torch.zeros)
        assert heaps_in_use() == 1
        for zeros in (instep.shared_zeros, torch.zeros if instep.rank() else instep.shared_zeros):
            torch.testing.assert_close(results(zeros), expected, rtol=0, atol=0)
        dist.all_reduce(early, group=dist.new_group())
        return early.unique().tolist(), heaps_in_use()

    for rank, (values, heaps) in enumerate(run(job, ranks, backend=None, hosts=hosts)):
        reads_in_place = hosts == 1 or rank < hosts  # Across hosts, only a leader does.
        assert (values, heaps) == ([ranks], ranks // hosts if reads_in_place else 1)


def test_memory_goes_back_with_the_last_view():
    def job():
        view = instep.shared_zeros(8 * MIB)[1:]
        dist.all_reduce(view)
        held = held_bytes()
        dist.barrier()
        del view
        dist.barrier()
        return held, held_bytes()

    assert run(job, 2) == [(64 * MIB, 0)] * 2


def test_forked_workers_read_it_and_do_not_change_it():
    class Rows(torch.utils.data.Dataset):
        def __init__(self, table):
            self.table = table

        def __len__(self):
            return len(self.table)

        def __getitem__(self, index):
            return self.table[index].neg_()

    def job():
        table = instep.shared_zeros(4, MANY).add_(instep.rank() + 1)
        dist.all_reduce(table)
        loader = DataLoader(Rows(table), num_workers=2, multiprocessing_context="fork")
        seen = torch.cat(list(loader)).unique().tolist()
        dist.all_reduce(table)
        return seen, table.unique().tolist()

    assert run(job, 2) == [([-3], [6])] * 2


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_rank_that_ends_in_mid_call_is_named_and_nothing_is_written_afterwards(ending):
    def job():
        values = instep.shared_zeros(16 * MIB)
        dist.all_reduce(values)
        try:
            if instep.rank() == 1:
                threading.Timer(0.1, os.kill, [os.getpid(), ending]).start()
            while True:
                dist.all_reduce(values)
        except KeyboardInterrupt:
            values = None  # Its peers may still be using it.
            dist.destroy_process_group()
            die()
        except instep.PeerLostError:
            values.fill_(5)
            time.sleep(0.3)
            assert values.eq(5).all()
            raise

    first, victim, last = launch(job, 3)
    assert victim.exit_code == -signal.SIGKILL
    expect([first, last], instep.PeerLostError, [1])


@pytest.mark.parametrize(
    ("backend", "env"),
    [("instep", {}), ("cpu:instep", {}), (None, {}), ("gloo", {"INSTEP_REPLACE_GLOO": "1"})],
)
@pytest.mark.parametrize("hook", [None, allreduce_hook])
def test_ddp_reduces_its_buckets_in_place(backend, env, hook):
    def job():
        if not dist.is_initialized():
            dist.init_process_group("instep")
        model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
        if hook:
            model.register_comm_hook(None, hook)
        for _ in range(3):  # The second builds the buckets anew.
            model.zero_grad()
            model(noise(8, 400)).sum().backward()
            assert all(is_shared(each.grad) for each in model.parameters())
        return [each.grad for each in model.parameters()], heaps_in_use(), held_bytes()

    serial = network()
    for rank in range(2):
        (serial(noise(8, 400, rank=rank)).sum() / 2).backward()
    expected = [each.grad for each in serial.parameters()]
    for gradients, heaps, held in run(
        job, 2, backend=backend, env={**env, "CUDA_VISIBLE_DEVICES": ""}
    ):
        torch.testing.assert_close(gradients, expected)
        assert heaps == 2 and held < 2.1 * sum(each.nbytes for each in expected)


def test_ddps_own_variable_turns_that_off():
    def job():
        model = DistributedDataParallel(network())
        model(noise(8, 400)).sum().backward()
        return heaps_in_use()

    assert run(job, 2, env={"DDP_DISABLE_COMM_MEM": "1"}) == [0, 0]


def test_fsdp2_opts_in_and_reuses_its_buffers():
    def train(opts_in):
        model, mesh = network(), init_device_mesh("cpu", (2,))
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
            module.set_allocate_memory_from_process_group_for_comm(opts_in)
        optimizer, mappings = torch.optim.SGD(model.parameters(), 0.01), []
        for _ in range(6):
            optimizer.zero_grad()
            model(noise(8, 400)).sum().backward()
            optimizer.step()
            mappings.append(heap_mappings())
        assert mappings[-1] == mappings[-2] and heaps_in_use() == 2 * opts_in
        return [each.to_local() for each in model.parameters()]

    run(lambda: torch.testing.assert_close(train(False), train(True), rtol=0, atol=0), 2)


def _steps(model):
    for step in instep.Steps(noise(24, 400, rank=0), global_batch_size=8, micro_batch_size=4):
        model.zero_grad()
        step.backward(model, lambda batch: model(batch).mean())


@pytest.mark.parametrize(
    "call",
    [
        _steps,
        lambda model: instep.global_step(model, [([instep.rank()], noise(1, 400))], torch.sum),
        lambda model: federated.average(model, 1),
        lambda model: list(federated.rounds(model, lambda *_: 1, rounds=1, clients=2)),
    ],
    ids=["Steps", "global_step", "average", "rounds"],
)
def test_insteps_own_sums_are_done_in_place(call):
    def job():
        own = instep.shared_zeros(1)
        call(network())
        return is_shared(own), heaps_in_use()

    assert run(job, 2) == [(True, 2)] * 2
