"""PyTorch's ways to train on several ranks, against one process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import instep
from harness import run

STEPS = 4


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).double()


def batch(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(4, 5, generator=generator, dtype=torch.float64)


def train(model, losses):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for loss_of in losses:
        optimiser.zero_grad()
        loss_of(model).backward()
        optimiser.step()
    return model


def own_losses(steps=STEPS):
    return [lambda m, s=step: m(batch(s, dist.get_rank())).square().mean() for step in range(steps)]


def serial(ranks, steps_of=lambda rank: STEPS):
    def loss(model, step):
        present = [rank for rank in range(ranks) if step < steps_of(rank)]
        return sum(model(batch(step, rank)).square().mean() for rank in present) / ranks

    return train(network(), [lambda m, s=step: loss(m, s) for step in range(STEPS)]).state_dict()


def assert_all_close(results, expected):
    for result in results:
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True, "bucket_cap_mb": 1e-4}])
def test_ddp(options, hosts):
    def job():
        return train(
            DistributedDataParallel(network(), **options), own_losses()
        ).module.state_dict()

    assert_all_close(run(job, 3, hosts=hosts), serial(3))


def test_ddp_with_sparse_gradients():
    def embedding():
        torch.manual_seed(0)
        return nn.Embedding(9, 2, sparse=True).double()

    def job():
        model = DistributedDataParallel(embedding())
        model(torch.tensor([0, dist.get_rank(), 5])).square().sum().backward()
        return model.module.weight.grad.to_dense()

    alone = embedding()
    (alone(torch.tensor([0, 0, 5, 0, 1, 5])).square().sum() / 2).backward()
    assert_all_close(run(job, 2), alone.weight.grad.to_dense())


def test_join_with_uneven_inputs(hosts):
    def job():
        from torch.distributed.algorithms.join import Join

        model = DistributedDataParallel(network())
        with Join([model]):
            train(model, own_losses(STEPS - dist.get_rank()))
        return model.module.state_dict()

    assert_all_close(run(job, 3, hosts=hosts), serial(3, lambda rank: STEPS - rank))


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def test_fsdp2_and_a_checkpoint_that_another_number_of_ranks_loads(tmp_path, hosts):
    def whole(model):
        return {name: value.full_tensor() for name, value in model.state_dict().items()}

    def save():
        from torch.distributed import checkpoint

        model = train(sharded(network()), own_losses())
        checkpoint.save(model.state_dict(), checkpoint_id=tmp_path)
        return whole(model)

    def load():
        from torch.distributed import checkpoint

        model = sharded(network())
        checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)
        return whole(model)

    assert_all_close(run(save, 3, hosts=hosts) + run(load, 2, hosts=hosts), serial(3))


def test_dtensor_on_a_mesh(hosts):
    left, right = batch(0, 0), batch(1, 0).t()

    def job():
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        mesh = dist.init_device_mesh("cpu", (2, 2))
        a = distribute_tensor(left, mesh, [Shard(0), Shard(1)])
        b = distribute_tensor(right, mesh, [Replicate(), Shard(0)])
        product = (a @ b).redistribute(mesh, [Shard(1), Shard(0)])
        return product.full_tensor(), product.mean().full_tensor()

    assert_all_close(run(job, 4, hosts=hosts), (left @ right, (left @ right).mean()))


def test_functional_collectives(hosts):
    everyone = [batch(0, rank) for rank in range(2)]

    def job():
        world, mine = dist.group.WORLD, everyone[dist.get_rank()]
        with functional.allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(inflight := mine.clone(), async_op=True)
            functional.wait_tensor(inflight)
        results = [
            functional.all_reduce(mine, "avg", world),
            functional.all_gather_tensor(mine, 0, world),
            functional.reduce_scatter_tensor(mine, "sum", 0, world),
            functional.all_to_all_single(mine, None, None, world),
            *functional.all_reduce_coalesced([mine, 2 * mine], "max", world),
        ]
        results = [result + 0 for result in results]
        assert torch._C._distributed_c10d._get_work_registry_size() == 0
        return [inflight, *results]

    total, largest = sum(everyone), torch.maximum(*everyone)
    for rank, results in enumerate(run(job, 2, hosts=hosts)):
        swapped = torch.cat([each.chunk(2)[rank] for each in everyone])
        gathered, share = torch.cat(everyone), total.chunk(2)[rank]
        assert_all_close(
            [results], [total, total / 2, gathered, share, swapped, largest, 2 * largest]
        )


@pytest.mark.gpu
def test_init_sends_cuda_tensors_to_nccl_and_values_to_the_cpu():
    ranks = min(2, torch.cuda.device_count())

    def job():
        assert torch.cuda.current_device() == instep.rank()
        assert dist.group.WORLD._get_backend(torch.device("cuda")).name() == "nccl"
        dist.all_reduce(value := torch.ones(3, device="cuda"))
        return instep.all_gather(value)

    assert_all_close(run(job, ranks), [torch.full((3,), float(ranks))] * ranks)


@pytest.mark.gpu
def test_a_job_on_nccl_alone_spends_no_gpu_memory_on_values():
    def job():
        return instep.all_gather({"x": torch.ones(9)})[1]["x"].sum(), torch.cuda.is_initialized()

    assert run(job, 2, backend="nccl") == [(9, False)] * 2
