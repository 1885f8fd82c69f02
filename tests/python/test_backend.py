"""torch.distributed's calls, against what one process computes."""

import functools
import gc
import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import instep
from harness import run

WHOLE = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
REAL = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu]
OPS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def numbered(rank, *shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape) + 1000 * rank


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=False)


def reductions(exact):
    rank, size = dist.get_rank(), dist.get_world_size()
    for dtype in [torch.bool, *WHOLE, *UNSIGNED, *REAL]:
        generator = torch.Generator().manual_seed(0)
        values = torch.randint(0 if dtype in UNSIGNED else -3, 4, (size, 777), generator=generator)
        if dtype in REAL and exact:
            values = values + torch.rand(values.shape, generator=generator, dtype=torch.float64)
        values = values.to(dtype)
        wide = values.long() if dtype in UNSIGNED else values
        wide = wide.float() if dtype in REAL[:2] else wide
        for name, combine in OPS.items():
            if dtype not in REAL or not name.startswith("B"):
                tensor = values[rank].clone()
                dist.all_reduce(tensor, getattr(ReduceOp, name))
                same(tensor, functools.reduce(combine, wide).to(dtype))
        if dtype in REAL:
            tensor = values[rank].clone()
            dist.all_reduce(tensor, ReduceOp.AVG)
            same(
                tensor, (functools.reduce(torch.add, wide) / wide.new_full((777,), size)).to(dtype)
            )


@pytest.mark.parametrize("kernels", ["", "portable"])
def test_reductions_have_the_bits_of_a_sum_in_rank_order(kernels):
    run(reductions, 3, True, env={"INSTEP_KERNELS": kernels})


def test_reductions_across_hosts():
    run(reductions, 4, False, hosts=[0, 1, 2, 1])


def every_collective(async_op):
    rank, size = dist.get_rank(), dist.get_world_size()
    ranks = range(size)

    def call(function, *args, **kwargs):
        work = function(*args, async_op=async_op, **kwargs)
        if async_op:
            work.get_future().wait()
            assert work.wait() and work.is_completed()

    def strided(tensor):
        """The same values, in a layout that differs by rank."""
        if rank == 0:
            return tensor.clone()
        if rank == 1:
            return tensor.t().contiguous().t()
        return tensor.repeat_interleave(2, dim=1)[:, ::2]

    def empty(*shape):
        return strided(torch.zeros(shape))

    mine, total = numbered(rank, 6, 4), sum(numbered(each, 6, 4) for each in ranks)
    call(dist.all_reduce, tensor := strided(mine))
    same(tensor, total)
    call(dist.reduce, tensor := strided(mine), dst=1)
    same(tensor, total if rank == 1 else mine)
    call(dist.broadcast, tensor := strided(mine), src=2)
    same(tensor, numbered(2, 6, 4))

    ragged = [numbered(each, each, 4) for each in ranks]
    call(dist.all_gather, parts := [empty(each, 4) for each in ranks], strided(ragged[rank]))
    same(parts, ragged)
    parts = [empty(each, 4) for each in ranks]
    call(dist.gather, strided(ragged[rank]), parts if rank == 2 else None, dst=2)
    assert rank != 2 or all(map(torch.equal, parts, ragged))
    call(dist.scatter, tensor := empty(rank, 4), ragged if rank == 0 else None, src=0)
    same(tensor, ragged[rank])
    call(dist.reduce_scatter, tensor := empty(rank, 4), [part + rank for part in ragged])
    same(tensor, ragged[rank] * size + sum(ranks))

    call(dist.all_gather_into_tensor, tensor := empty(6 * size, 4), strided(mine))
    same(tensor, torch.cat([numbered(each, 6, 4) for each in ranks]))
    call(dist.reduce_scatter_tensor, tensor := empty(2, 4), strided(mine))
    same(tensor, total.chunk(size)[rank])

    sent = [numbered(10 * rank + to, rank + to, 4) for to in ranks]
    expected = [numbered(10 * each + rank, rank + each, 4) for each in ranks]
    call(dist.all_to_all, parts := [empty(rank + each, 4) for each in ranks], sent)
    same(parts, expected)
    splits, tensor = [rank + each for each in ranks], strided(torch.cat(sent))
    call(dist.all_to_all_single, tensor, tensor, splits, splits)
    same(tensor, torch.cat(expected))
    call(dist.barrier)


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("inference", [False, True])
def test_every_collective_with_uneven_sizes_and_mixed_layouts(async_op, inference, hosts):
    def job():
        with torch.inference_mode(inference):
            every_collective(async_op)

    run(job, 3, hosts=hosts)


def test_views_and_special_layouts():
    def job():
        rank = dist.get_rank()
        matrix = torch.tensor([[1, 2], [3, 4]]) * (rank == 0)
        dist.broadcast(matrix[:, 0], src=0)
        assert rank == 0 or matrix.tolist() == [[1, 0], [3, 0]]

        image = numbered(rank, 2, 3, 4, 5)
        image = image.contiguous(memory_format=torch.channels_last) if rank else image
        dist.all_reduce(image)
        same(image, numbered(0, 2, 3, 4, 5) + numbered(1, 2, 3, 4, 5))

        row = numbered(rank, 4)
        dist.all_reduce(row.expand(3, 4), async_op=True).wait()
        same(row, numbered(0, 4) + numbered(1, 4))
        if rank == 0:
            dist.broadcast(numbered(0, 3, 4), src=0)
        else:
            with pytest.raises(ValueError, match="expanded"):
                dist.broadcast(row.expand(3, 4), src=0)

        parameter = torch.nn.Parameter(numbered(rank, 4, 3).t())
        dist.all_reduce(parameter, async_op=True).wait()
        same(parameter.data, (numbered(0, 4, 3) + numbered(1, 4, 3)).t())

        whole = torch.zeros(2, 5)
        whole[rank] = numbered(rank, 5)
        dist.all_gather_into_tensor(whole, whole[rank : rank + 1])
        same(whole, torch.stack([numbered(0, 5), numbered(1, 5)]))

    run(job, 2)


def test_small_cases_with_known_answers():
    def job():
        rank = dist.get_rank()
        inputs, share = torch.tensor([2.0, 4.0]) * (rank + 1), torch.zeros(1)
        dist.reduce_scatter_tensor(share, inputs, ReduceOp.AVG)
        assert share.item() == [3, 6][rank]
        number = torch.tensor([[1 + 2j, 3 - 1j][rank]])
        dist.all_reduce(number)
        assert number.item() == 4 + 1j
        with pytest.raises(ValueError, match="complex"):
            dist.all_reduce(number, ReduceOp.MAX)
        for dtype in [torch.bool, *WHOLE, *UNSIGNED, *REAL, *COMPLEX, *FLOAT8]:
            values = [torch.tensor([value]).to(dtype) for value in (-7, 300)]
            parts = [torch.empty(1, dtype=dtype) for _ in values]
            dist.gather(values[rank], parts if rank == 0 else None)
            if rank == 0:
                same(
                    [part.view(torch.uint8) for part in parts],
                    [v.view(torch.uint8) for v in values],
                )

    run(job, 2)


def test_four_ranks_gather_empty_tensors(hosts):
    def job():
        parts = [torch.empty(1, 0, 2) for _ in range(4)]
        dist.all_gather(parts, torch.empty(1, 0, 2))
        return [part.shape for part in parts]

    assert run(job, 4, hosts=hosts) == [[(1, 0, 2)] * 4] * 4


def test_coalesced_calls():
    def job():
        rank = dist.get_rank()
        tensors = [numbered(rank, 3), numbered(rank, 2, 2)]
        gathered = [torch.zeros(6), torch.zeros(4, 2)]
        with dist._coalescing_manager(async_ops=True) as manager:
            for output, tensor in zip(gathered, tensors, strict=True):
                dist.all_gather_into_tensor(output, tensor)
        manager.wait()
        same(gathered[1], torch.cat([numbered(0, 2, 2), numbered(1, 2, 2)]))
        lists = [[torch.zeros(3), torch.zeros(2, 2)] for _ in range(2)]
        dist.group.WORLD.allgather_coalesced(lists, tensors).wait()
        same(lists, [[numbered(each, 3), numbered(each, 2, 2)] for each in range(2)])
        with dist._coalescing_manager():
            for tensor in tensors:
                dist.all_reduce(tensor)
        same(tensors, [numbered(0, *shape) + numbered(1, *shape) for shape in ((3,), (2, 2))])

    run(job, 2)


def test_sparse_all_reduce(hosts):
    def dense(rank, dtype):
        return (numbered(rank, 5, 2) * (torch.arange(5)[:, None] % 3 < rank) / 1000).to(dtype)

    def job():
        for dtype in (torch.float64, torch.bfloat16):
            tensor = dense(dist.get_rank(), dtype).to_sparse(1)
            dist.all_reduce(tensor, async_op=True).get_future().wait()
            same(tensor.to_dense(), sum(dense(rank, dtype).double() for rank in range(3)).to(dtype))

    run(job, 3, hosts=hosts)


def test_messages(hosts):
    def job():
        rank = dist.get_rank()
        if rank == 0:
            polled = torch.zeros(500, 400).t()
            work = dist.irecv(polled, src=1, tag=3)
            dist.barrier()
            while not work.is_completed():
                time.sleep(0.001)
            same(polled, numbered(1, 400, 500))
            tensor = torch.zeros(3)
            assert dist.recv(tensor, tag=4) == 2
            same(tensor, numbered(2, 3))
        else:
            dist.barrier()
            dist.send(numbered(1, 400, 500) if rank == 1 else numbered(2, 3), dst=0, tag=rank + 2)
        ring = [
            dist.P2POp(dist.isend, numbered(rank, 2_000_000), (rank + 1) % 3),
            dist.P2POp(dist.irecv, received := torch.zeros(2_000_000), (rank - 1) % 3),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        same(received, numbered((rank - 1) % 3, 2_000_000))

    run(job, 3, hosts=hosts)


def test_object_calls(hosts):
    def job():
        rank, everyone = dist.get_rank(), [{"text": "x" * 50 * each} for each in range(3)]
        dist.all_gather_object(gathered := [None] * 3, everyone[rank])
        dist.gather_object(everyone[rank], (at_root := [None] * 3) if rank == 0 else None)
        dist.broadcast_object_list(shared := [everyone[rank]], src=2)
        dist.scatter_object_list(own := [None], everyone if rank == 1 else None, src=1)
        assert (gathered, shared, own) == (everyone, everyone[2:], [everyone[rank]])
        if rank == 0:
            dist.recv_object_list(sent := [None], src=1)
            assert (at_root, sent) == (everyone, [everyone[1]])
        elif rank == 1:
            dist.send_object_list([everyone[1]], dst=0)

    run(job, 3, hosts=hosts)


def test_a_callback_may_wait_for_a_call_that_it_makes():
    def job():
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        time.sleep(0.2 * dist.get_rank())
        return dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).wait().item()

    assert run(job, 2) == [4, 4]


def test_the_profiler_shows_each_call():
    def job():
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(2, 3))
            dist.broadcast(torch.ones(5), 0, async_op=True).wait()
        return {e.name: e.input_shapes for e in profile.events() if e.name.startswith("instep:")}

    assert run(job, 2)[0] == {"instep:all_reduce": [[2, 3]], "instep:broadcast": [[5]]}


def test_a_call_is_over_for_the_profiler_before_its_future_wakes_anybody():
    def job():
        side = dist.new_group()
        if dist.get_rank() == 1:
            dist.barrier(side)
            return dist.all_reduce(torch.ones(2))
        with torch.profiler.profile():
            work = dist.all_reduce(torch.ones(2), async_op=True)
            seen = work.get_future().then(lambda _: work.is_completed())
            dist.barrier(side)
            return seen.wait()

    assert run(job, 2)[0] is True


def test_a_bad_argument_is_named_and_leaves_the_group_usable():
    def job():
        world, ones = dist.group.WORLD, torch.ones(4)
        freed = torch.ones(4)
        freed.untyped_storage().resize_(0)
        for text, call in {
            "root 7": lambda: world.broadcast(ones, 7),
            "destination 5": lambda: world.send([ones], 5, 0),
            "src -3": lambda: world.recv([ones], -3, 0),
            "tensors must have exactly one": lambda: world.allreduce([ones, ones]),
            "op bit_and is not defined for float32": lambda: dist.all_reduce(ones, ReduceOp.BAND),
            "op average is not defined for bool": lambda: dist.all_reduce(
                ones.bool(), ReduceOp.AVG
            ),
            "float8_e5m2": lambda: dist.all_reduce(ones.to(torch.float8_e5m2)),
            "op must be SUM": lambda: dist.all_reduce(ones.to_sparse(), ReduceOp.MAX),
            "output has 3 blocks": lambda: dist.all_gather([ones] * 3, ones),
            "4 elements in input but 3": lambda: dist.all_gather_into_tensor(torch.ones(6), ones),
            "output holds float64": lambda: dist.all_gather_into_tensor(
                torch.ones(8).double(), ones
            ),
            "input has 5 elements": lambda: dist.reduce_scatter_tensor(ones, torch.ones(5)),
            "input_split_sizes": lambda: dist.all_to_all_single(ones, ones, [2, 2], [5, -1]),
            "tensor has no storage": lambda: dist.all_reduce(freed),
        }.items():
            with pytest.raises(ValueError, match=text):
                call()
        dist.all_reduce(ones)
        return ones.tolist()

    assert run(job, 2) == [[2] * 4] * 2


def test_a_hundred_groups_leave_nothing_behind(hosts):
    def held():
        gc.collect()
        time.sleep(0.1)  # A joined thread stays listed for a moment.
        folders = (len(list(Path("/proc/self", name).iterdir())) for name in ("fd", "task"))
        return *folders, Path("/proc/self/maps").read_text().count("memfd:instep")

    def job():
        counts = []
        for turn in range(100):
            group = dist.new_group([0, 1])
            dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
            instep.barrier(group=group)
            dist.destroy_process_group(group)
            del group
            if turn in (0, 99):
                counts.append(held())
        assert counts[0] == counts[1]

    run(job, 2, hosts=hosts)


def test_a_forked_child_can_exit_normally_but_cannot_use_the_group():
    def job():
        if (child := os.fork()) == 0:
            try:
                dist.barrier()
            except instep.Error:
                dist.destroy_process_group()
                gc.collect()
                os._exit(0)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        dist.all_reduce(value := torch.tensor(dist.get_rank() + 1))
        return value.item()

    assert run(job, 2) == [3, 3]


def test_the_default_group_can_be_made_again():
    def job():
        dist.destroy_process_group()
        dist.init_process_group("cpu:instep")
        assert instep.combine(1) == 2
        dist.destroy_process_group()
        instep.init()
        return instep.combine(1)

    assert run(job, 2) == [2, 2]


@pytest.mark.parametrize("step", [1, 2])
def test_a_receive_may_overwrite_a_send_that_is_still_pending(step, hosts):
    def job():
        count = 100_000
        data = torch.arange(step * count)
        wanted = data[-count:].clone()
        if dist.get_rank() == 0:
            sent = dist.isend(data[-count:], 1)
            dist.recv(data[::step], 1)
            dist.barrier()
            sent.wait()
            return bool((data[::step] == -1).all())
        dist.send(torch.full([count], -1), 0)
        dist.barrier()
        dist.recv(data[:count], 0)
        return torch.equal(data[:count], wanted)

    assert run(job, 2, hosts=hosts) == [True, True]
