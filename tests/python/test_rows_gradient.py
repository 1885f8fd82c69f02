import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import instep
from harness import run


def test_the_gradient_is_not_divided_by_the_ranks():
    def job():
        layer = nn.Linear(1, 1, bias=False)
        nn.init.ones_(layer.weight)
        model = DistributedDataParallel(layer)
        inputs = torch.tensor([[[1.0], [2.0]], [[3.0]]][instep.rank()])
        loss = instep.all_gather_rows(model(inputs)).sum() ** 2
        loss.backward()
        return loss.item(), layer.weight.grad.item()

    assert run(job, 2) == [(36, 72), (36, 72)]


def loss_of(rank, embeddings):
    weights = torch.arange(embeddings.numel(), device=embeddings.device).view_as(embeddings) + rank
    return (embeddings * weights.double().cos()).mean() + embeddings.square().mean() ** (rank + 1)


def check_against_serial(group=None, device="cpu"):
    size, rank = instep.world_size(group=group), instep.rank(group=group)
    torch.manual_seed(0)
    serial = nn.Sequential(nn.Linear(4, 600), nn.Tanh(), nn.Unflatten(1, (2, 300)))
    serial.to(device, torch.float64)
    model = copy.deepcopy(serial)
    parallel = DistributedDataParallel(model, process_group=group)
    inputs = torch.randn(301, 4, dtype=torch.float64).to(device)
    shuffled = torch.randperm(301)
    cuts = [40, 40, 41, 200][: size - 1]
    padded = torch.cat([shuffled, shuffled[: -301 % size]])
    for own, ids in [
        (torch.arange(301).tensor_split(cuts)[rank], None),
        (shuffled.tensor_split(cuts)[rank],) * 2,
        (padded[rank::size],) * 2,
        (shuffled, shuffled * 10**15 - 7),
    ]:
        rows = parallel(inputs[own]) if len(own) else parallel(inputs[:1])[:0]
        loss_of(rank, instep.all_gather_rows(rows, ids, group=group)).backward()
        (sum(loss_of(each, serial(inputs)) for each in range(size)) / size).backward()
        for actual, expected in zip(model.parameters(), serial.parameters(), strict=True):
            torch.testing.assert_close(actual.grad, expected.grad, rtol=0, atol=1e-12)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
def test_ddp_gets_the_gradient_of_the_mean_loss(ranks):
    run(check_against_serial, ranks)


def test_across_hosts_on_a_subgroup_of_a_gloo_job():
    def job():
        group = dist.new_group([0, 1, 3])
        if instep.rank() != 2:
            check_against_serial(group)

    run(job, 4, backend="gloo", hosts=2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_on_a_device(ranks, rig):
    run(check_against_serial, ranks, None, rig.device, backend=rig.backend)


def test_a_dropped_repeat_gets_zero_and_a_second_derivative_flows():
    def job():
        rank = instep.rank()
        rows = torch.tensor([[2.0, 3.0], [4.0, 5.0]][rank], requires_grad=True)
        loss = instep.all_gather_rows(rows, [rank, rank + 1]).pow(3).sum()
        (first,) = torch.autograd.grad(loss, rows, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), rows)
        return first.tolist(), second.tolist()

    assert run(job, 2) == [([24, 54], [24, 36]), ([0, 150], [0, 60])]


def test_a_rank_that_could_not_join_backward_is_named():
    def job():
        rows = torch.ones(2, 3, requires_grad=True)
        for nothing in (None, torch.empty(0, 3), rows.detach()):
            with pytest.raises(ValueError, match=r"from rank 1\. .*sliced \[:0\]"):
                instep.all_gather_rows(nothing if instep.rank() else rows)
        with torch.no_grad():
            assert len(instep.all_gather_rows(None if instep.rank() else rows)) == 2
            assert (instep.gather_rows(rows) is None) == (instep.rank() == 1)

    run(job, 2)


@pytest.mark.parametrize("op", ["sum", "mean", "min", "max"])
def test_combine_carries_first_and_second_derivatives(op):
    values = torch.tensor([[1.0, 5.0], [3.0, 5.0], [1.0, 2.0]], dtype=torch.float64)
    serial = {"sum": torch.sum, "mean": torch.mean, "min": torch.amin, "max": torch.amax}[op]

    def derivatives(loss, leaf):
        (first,) = torch.autograd.grad(loss, leaf, create_graph=True)
        return first.detach(), *torch.autograd.grad(first.square().sum(), leaf)

    def job():
        own = values[instep.rank()].clone().requires_grad_()
        given = {"unused": own + 1, "squares": [own**2], "count": 1}
        whole = instep.combine(given, op=op, differentiable=True)
        return derivatives(whole["squares"][0].prod() * (instep.rank() + 1), own)

    leaf = values.clone().requires_grad_()
    expected = derivatives(serial(leaf**2, 0).prod() * (1 + 2 + 3), leaf)
    for rank, found in enumerate(run(job, 3)):
        torch.testing.assert_close(found, tuple(each[rank] for each in expected))


def test_combine_keeps_a_gradient_unless_told_otherwise():
    def job():
        value = torch.ones(2, requires_grad=True)
        assert instep.combine(value).requires_grad
        assert not instep.combine(value, differentiable=False).requires_grad
        for other in (None, value.detach()):
            with pytest.raises(ValueError, match="none from rank 1"):
                instep.combine(other if instep.rank() else value, differentiable=True)

    run(job, 2)
