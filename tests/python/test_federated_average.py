"""average and partition, and what holds for all three modes."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import instep
from federated_kit import Numbers, add_one, assert_all_equal, copy_of, network, train
from harness import launch, run
from instep import federated


def odd_model(rank):
    torch.manual_seed(rank)
    model = nn.ModuleDict({"in": nn.Embedding(5, 3), "out": nn.Linear(3, 5), "long": Numbers()})
    model["out"].weight = model["in"].weight
    model["long"].w = nn.Parameter(torch.randn(150_001))
    model["conv"] = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    for dtype in (torch.float16, torch.bfloat16, torch.complex64, torch.uint8, torch.int32):
        model.register_buffer(f"of_{str(dtype)[6:]}", (torch.rand(700) * 200).to(dtype))
    model.register_buffer("flags", torch.rand(20) > 0.5)
    model.register_buffer("count", torch.tensor([10, 22, 0][rank]))
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    model.register_buffer("expanded", torch.rand(3).expand(2, 3))
    model.register_buffer("nothing", torch.empty(0))
    return model


def weighted_mean(states, weights):
    mean = {}
    for name, like in states[0].items():
        wide = torch.complex128 if like.is_complex() else torch.float64
        total = sum(s[name].to(wide) * w for s, w in zip(states, weights, strict=True) if w)
        total = total / sum(weights)
        is_whole = not (like.is_floating_point() or like.is_complex())
        mean[name] = (total.round() if is_whole else total).to(like.dtype)
    return mean


def test_average_weighs_every_kind_of_tensor(hosts):
    def job():
        model = odd_model(instep.rank())
        if instep.rank() == 2:
            model["out"].bias.data.fill_(math.nan)
        federated.average(model, [1, np.int64(3), torch.tensor(0)][instep.rank()])
        assert model["out"].weight is model["in"].weight
        return copy_of(model)

    states = run(job, 3, hosts=hosts)
    expected = weighted_mean([copy_of(odd_model(rank)) for rank in range(3)], [1, 3, 0])
    assert_all_equal([expected, *states])
    assert (states[0]["count"].item(), states[0]["count"].dtype) == (19, torch.int64)


def test_bad_arguments_change_nothing_and_leave_the_group_usable():
    def job():
        rank = instep.rank()
        model = Numbers(rank)
        with pytest.raises(ValueError, match="every rank's weight is 0"):
            federated.average(model, 0)
        for bad, weight, kind, words in [
            (model, -1, ValueError, "weight must be at least 0"),
            (model, math.nan, ValueError, "weight must be"),
            (model, "3", TypeError, "weight must be a number"),
            (Numbers(math.inf), 1, ValueError, "'w' holds NaN or infinity"),
            (nn.LazyLinear(2), 1, TypeError, "'weight' cannot be averaged"),
            (model.state_dict(), 1, TypeError, "must be a torch.nn.Module"),
        ]:
            with pytest.raises(kind if rank else instep.RemoteError, match=words):
                federated.average(*((bad, weight) if rank else (model, 1)))
        assert model.value == rank
        federated.average(model, 1)
        return model.value

    assert run(job, 2) == [0.5, 0.5]


def test_autograd_notices_that_the_weights_were_replaced():
    model = Numbers(2)
    loss = model.w.square().sum()
    federated.average(model, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


MODES = {
    "average": lambda model, **group: federated.average(model, 1, **group),
    "rounds": lambda model, **group: list(federated.rounds(model, add_one, rounds=2, **group)),
    "asynchronous": lambda model, **group: list(
        federated.asynchronous(model, add_one, updates=2, strategy=federated.FedBuff(1), **group)
    ),
    "gossip": lambda model, **group: federated.Gossip(model, **group).finish(),
}


@pytest.mark.parametrize("mode", MODES)
def test_different_architectures_are_a_mismatch_that_names_the_tensor(mode):
    call = MODES[mode]
    for outcome in launch(lambda: call(Numbers(length=4 if instep.rank() == 2 else 3)), 3):
        assert isinstance(outcome.error, instep.MismatchError), outcome.traceback
        assert "'w' is a parameter of float64[3] on rank 0" in str(outcome.error)
        assert outcome.error.ranks == [2]


def values_after_each_mode(start, modes=MODES, **group):
    models = [Numbers(start) for _ in modes]
    for model, call in zip(models, modes.values(), strict=True):
        call(model, **group)
    return [model.value for model in models]


def test_every_mode_works_in_a_plain_process():
    assert values_after_each_mode(5) == [5, 7, 7, 5]


@pytest.mark.parametrize("backend", ["gloo", None])
def test_every_mode_starts_from_rank_0_without_init(backend):
    results = run(lambda: values_after_each_mode(10 + instep.rank()), 2, backend=backend)
    assert results == [[10.5, 12, 12, 10]] * 2


def test_every_mode_works_on_a_subgroup():
    def job():
        group = dist.new_group([1, 2])
        return instep.rank() and values_after_each_mode(instep.rank(), group=group)

    assert run(job, 3) == [0, [1.5, 3, 3, 1], [1.5, 3, 3, 1]]


def test_every_mode_takes_a_model_on_a_device(rig):
    def job():
        models = [Numbers(10 + instep.rank()).to(rig.device) for _ in MODES]
        for model, call in zip(models, MODES.values(), strict=True):
            call(model)
        return [(model.value, model.w.device.type) for model in models]

    expected = [(value, rig.device) for value in (10.5, 12, 12, 10)]
    assert run(job, 2, backend=rig.backend) == [expected] * 2


def test_average_on_a_device(rig):
    def job():
        model = odd_model(instep.rank())
        del model.of_complex64  # It would keep the whole model off NCCL.
        before = copy_of(model)
        federated.average(model.to(rig.device), [1, 3][instep.rank()])
        return before, copy_of(model.cpu())

    before, after = zip(*run(job, 2, backend=rig.backend), strict=True)
    assert_all_equal([weighted_mean(before, [1, 3]), *after])


def test_a_ddp_wrapper_is_refused():
    def job():
        with pytest.raises(TypeError, match=r"pass model\.module"):
            federated.rounds(nn.parallel.DistributedDataParallel(network()), train, rounds=1)

    run(job, 2)


@given(
    labels=st.lists(st.integers(0, 5), min_size=12, max_size=80),
    clients=st.integers(1, 6),
    scheme=st.sampled_from(["iid", "dirichlet", "shards"]),
    alpha=st.sampled_from([1e-9, 0.5, 1e9]),
    seed=st.integers(-5, 5),
)
def test_partition_gives_every_sample_to_one_client(labels, clients, scheme, alpha, seed):
    options = {"scheme": scheme, "alpha": alpha, "seed": seed}
    parts = federated.partition(labels, clients, **options)
    assert len(parts) == clients and all(parts)
    assert sorted(index for part in parts for index in part) == list(range(len(labels)))
    for same in (torch.tensor(labels), np.array(labels), list(torch.tensor(labels))):
        assert federated.partition(same, clients, **options) == parts


def test_partition_is_as_skewed_as_its_scheme():
    labels = torch.arange(20_000) % 100

    def shares(**options):
        parts = federated.partition(labels, 10, **options)
        assert parts != federated.partition(labels, 10, seed=1, **options)
        return torch.stack([labels[part].bincount(minlength=100) for part in parts]) / 200

    for alpha in (0.1, 0.5, 5):
        variance = 0.1 * 0.9 / (10 * alpha + 1)  # Of one share of a symmetric Dirichlet.
        assert shares(alpha=alpha).var().item() == pytest.approx(variance, rel=0.2)
    assert shares(scheme="iid").sum(1).tolist() == pytest.approx([10] * 10)
    assert shares(scheme="iid").min() > 0
    assert (shares(scheme="shards") > 0).sum(1).tolist() == [10] * 10


@pytest.mark.parametrize(
    ("labels", "options", "words"),
    [
        ([0], {}, "too few"),
        ([0, 1, 0], {"scheme": "shards"}, "too few"),
        ([0, 1], {"scheme": "even"}, "scheme must be"),
        ([0, 1], {"alpha": 0}, "alpha must be above 0"),
        ([0, math.nan], {}, "label 1 is NaN"),
        (torch.eye(2), {}, "one dimension"),
    ],
)
def test_partition_names_bad_input(labels, options, words):
    with pytest.raises(ValueError, match=words):
        federated.partition(labels, 2, **options)
