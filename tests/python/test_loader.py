import copy
import io
import itertools
import json

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, RandomSampler, TensorDataset, WeightedRandomSampler

import instep
from harness import launch, run


def on_ranks(size, action):
    """Local calls need only the launcher's variables, so one process can play each rank."""
    results = []
    for rank in range(size):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RANK", str(rank))
            patch.setenv("WORLD_SIZE", str(size))
            results.append(action())
    return results


def shares(loader, size, steps=None):
    """Each step's real samples on each rank; moves `loader` on as one rank would."""

    def one_pass():
        own = copy.deepcopy(loader)
        taken = itertools.islice(own, steps)
        return [batch.tolist() if weight else [] for batch, weight in taken], own.state_dict()

    passes, states = zip(*on_ranks(size, one_pass), strict=True)
    assert all(str(state) == str(states[0]) for state in states)
    loader.load_state_dict(states[0])
    return list(zip(*passes, strict=True))


def batches(loader, size, steps=None):
    return [list(itertools.chain(*step)) for step in shares(loader, size, steps)]


def test_17_samples_on_8_ranks():
    parts = on_ranks(8, lambda: list(instep.ShardSampler(range(17))))
    assert [len(part) for part in parts] == [3, 2, 2, 2, 2, 2, 2, 2]
    assert list(itertools.chain(*parts)) == list(range(17))


@given(
    st.lists(st.sampled_from("abcdefg"), max_size=40),
    st.integers(1, 6),
    st.booleans(),
    st.booleans(),
)
def test_a_sampler_gives_each_index_to_one_rank(keys, size, shuffle, by_key):
    sampler = instep.ShardSampler(keys, shuffle=shuffle, seed=-3, keys=keys if by_key else None)
    parts = on_ranks(size, lambda: list(sampler))
    assert sorted(itertools.chain(*parts)) == list(range(len(keys)))
    lengths = on_ranks(size, lambda: len(sampler))
    assert lengths == [len(part) for part in parts]
    assert max(lengths) - min(lengths) <= (max(map(keys.count, "abcdefg")) if by_key else 1)
    if by_key:
        assert sum(len({keys[index] for index in part}) for part in parts) == len(set(keys))


def test_keys_of_any_kind_compare_by_value():
    numbers = [4, 7, 4, 7, 4]
    tensor = torch.tensor(numbers)
    for keys in (tensor, list(tensor), np.array(numbers), [("a", each) for each in tensor]):
        sampler = instep.ShardSampler(numbers, keys=keys)
        assert on_ranks(2, lambda s=sampler: list(s)) == [[0, 2, 4], [1, 3]]


def test_accuracy_over_3_samples_is_a_third():
    def job():
        right = torch.tensor([1, 0, 0])
        loader = DataLoader(right, batch_size=2, sampler=instep.ShardSampler(right))
        hits, count = instep.combine([sum(int(b.sum()) for b in loader), len(loader.sampler)])
        return hits / count

    assert run(job, 2) == [1 / 3, 1 / 3]


def test_the_shuffle_is_part_of_the_stored_format():
    def splitmix(state):
        while True:
            bits = state = (state + 0x9E3779B97F4A7C15) % 2**64
            bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
            yield bits ^ bits >> 31

    stream = splitmix(next(splitmix(next(splitmix(5)) + 2)))
    expected = list(range(50))
    for last in range(49, 0, -1):
        drawn = next(x for bits in stream if (x := bits % 2 ** last.bit_length()) <= last)
        expected[last], expected[drawn] = expected[drawn], expected[last]
    sampler = instep.ShardSampler(range(50), shuffle=True, seed=5)
    loader = instep.Loader(range(50), global_batch_size=50, shuffle=True, seed=5)
    sampler.set_epoch(2)
    loader.sampler.set_epoch(2)
    assert list(sampler) == next(iter(loader))[0].tolist() == expected


@given(st.integers(0, 30), st.integers(1, 9), st.integers(2, 5), st.booleans())
def test_global_batches_do_not_depend_on_the_ranks(length, batch_size, size, drop_last):
    loader = instep.Loader(
        range(length), global_batch_size=batch_size, shuffle=True, drop_last=drop_last
    )
    alone = batches(copy.deepcopy(loader), 1)
    assert batches(loader, size) == alone
    assert (
        len(alone) == len(loader) == len(DataLoader(range(length), batch_size, drop_last=drop_last))
    )
    assert drop_last or sorted(itertools.chain(*alone)) == list(range(length))


def test_an_empty_share_gets_two_real_samples_of_weight_0():
    for length, fillers in ((1, [0, 0]), (2, [0, 1])):
        loader = instep.Loader(range(length), global_batch_size=8)
        steps = on_ranks(3, lambda loader=loader: next(iter(loader)))
        assert (steps[2][0].tolist(), steps[2][1]) == (fillers, 0)
        assert sum(weight for _, weight in steps) == 3


CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 9.0], dtype=torch.float64)


def loss_parts(kind, model, x, y):
    logits = model(x)
    if kind == "class-weighted":
        return cross_entropy(logits, y, CLASS_WEIGHTS, reduction="sum"), CLASS_WEIGHTS[y].sum()
    losses = cross_entropy(logits, y, reduction="none")
    mask = {"plain": y >= 0, "masked": y != 1, "learned": logits[:, 0].sigmoid()}[kind]
    return (losses * mask).sum(), mask.sum()


def train(kind, length, batch_size, keys, group=None, device="cpu"):
    """Trains with DDP, and beside it on whole batches without instep's weights."""
    torch.manual_seed(0)
    x, y = torch.randn(length, 4, dtype=torch.float64), torch.arange(length) % 3
    serial = nn.Linear(4, 3).double().to(device)
    model = DistributedDataParallel(copy.deepcopy(serial), process_group=group)
    optimizer = torch.optim.SGD([*model.parameters(), *serial.parameters()], 0.5)
    dataset = TensorDataset(torch.arange(length), x.to(device), y.to(device))
    loader = instep.Loader(
        dataset, global_batch_size=batch_size, shuffle=True, keys=keys, group=group
    )
    for _ in range(2):
        seen = []
        for (ids, *batch), weight in loader:
            optimizer.zero_grad()
            total, count = loss_parts(kind, model, *batch)
            (total / count * weight if kind == "plain" else loader.mean(total, count)).backward()
            whole = torch.cat(instep.all_gather(ids if weight else ids[:0], group=group))
            total, count = loss_parts(kind, serial, *dataset[whole][1:])
            (total / (count or 1)).backward()
            optimizer.step()
            seen += whole.tolist()
        assert sorted(seen) == list(range(length))
    torch.testing.assert_close(model.module.state_dict(), serial.state_dict(), rtol=0, atol=1e-12)


def train_every_way(group=None):
    for kind in ("plain", "masked", "class-weighted", "learned"):
        for length, batch_size in ((66, 32), (2, 8), (5, 1)):
            train(kind, length, batch_size, None, group)
        train(kind, 23, 6, [index**2 % 5 for index in range(23)], group)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
def test_training_equals_one_process(ranks):
    run(train_every_way, ranks)


def test_training_on_a_gloo_subgroup_across_hosts():
    def job():
        group = dist.new_group([1, 2])
        if dist.get_rank() > 0:
            train_every_way(group)

    run(job, 3, backend="gloo", hosts=2)


def test_training_on_a_device(rig):
    run(train, 2, "masked", 66, 32, None, None, rig.device, backend=rig.backend)


def test_mean_ignores_what_an_idle_rank_passes():
    def job():
        loader = instep.Loader([1.0], global_batch_size=2)
        for _, weight in loader:
            value = torch.tensor(6.0 if weight else torch.nan, requires_grad=True)
            loss = loader.mean(value, 3 if weight else torch.nan)
            loss.backward()
            with pytest.raises(ValueError if weight else instep.RemoteError, match="at least 0"):
                loader.mean(value, -1)
        return loss.item(), value.grad.item()

    assert run(job, 2) == [pytest.approx((4, 2 / 3)), (0, 0)]


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_the_dataset_grows_between_passes(workers):
    def job():
        data = list(range(90))
        context = {"multiprocessing_context": "fork"} if workers else {}
        loader = instep.Loader(data, global_batch_size=32, **workers, **context)
        sampler = instep.ShardSampler(data)
        seen = []
        for length in (90, 90, 270):
            data[:] = range(length)
            samples = sum(len(batch) for batch, _ in loader)
            seen.append((*instep.combine([samples, len(list(sampler))]), len(loader)))
        return seen

    assert run(job, 2) == [[(90, 90, 3), (90, 90, 3), (270, 270, 9)]] * 2


def orders():
    return {
        "shuffle": {"shuffle": True},
        "list": {"sampler": [9, 3, 3, 0, 11, 5, 7, 1, 2]},
        "random": {"sampler": WeightedRandomSampler(range(1, 13), 20)},
        "own": {"sampler": RandomSampler(range(12), generator=torch.Generator().manual_seed(1))},
    }


def test_a_peek_on_one_rank_changes_nothing():
    def job(peeks):
        torch.manual_seed(instep.rank())
        seen = []
        for order in orders().values():
            loader = instep.Loader(range(12), global_batch_size=4, **order)
            for _ in range(2):
                peek = (lambda it=loader: next(iter(it))) if peeks and not instep.rank() else int
                peek()
                for batch, weight in loader:
                    peek()
                    state = loader.state_dict()
                    whole = torch.cat(instep.all_gather(batch if weight else batch[:0])).tolist()
                    seen.append((whole, state["epoch"], state["batches"]))
        return seen

    assert run(job, 2, True) == [job(False)] * 2


def test_a_peek_inside_a_pass_leaves_persistent_workers_alone():
    def job():
        workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
        loader = instep.Loader(range(6), global_batch_size=2, **workers)
        return [(batch.tolist(), next(iter(loader))[0].tolist()) for batch, _ in loader]

    assert run(job, 1) == [[([0, 1], [0, 1]), ([2, 3], [0, 1]), ([4, 5], [0, 1])]]


@pytest.mark.parametrize("order", orders())
def test_a_state_resumes_mid_pass_on_other_ranks(order):
    def make():
        return instep.Loader(range(12), global_batch_size=4, seed=0, **orders()[order])

    unbroken = make()
    expected = [[batch.tolist() for batch, _ in unbroken] for _ in range(3)]
    assert order == "list" or expected[0] != expected[1]
    for stop in range(len(unbroken) + 1):
        first, second, file = make(), make(), io.BytesIO()
        list(first)
        before = batches(first, 2, stop)
        torch.save(first.state_dict(), file)
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        second.set_epoch(1)
        if stop < len(unbroken):
            next(iter(second))
        assert [before + batches(second, 3), batches(second, 1)] == expected[1:]


@given(st.lists(st.integers(0, 6), min_size=1, max_size=40), st.integers(1, 7), st.data())
def test_keys_stay_on_one_rank_also_over_resumes(keys, batch_size, data):
    loader = instep.Loader(range(len(keys)), global_batch_size=batch_size, shuffle=True, keys=keys)
    seen = []
    for last in (False, False, True):
        steps = None if last else data.draw(st.integers(0, len(loader) - len(seen)))
        leg = shares(loader, data.draw(st.integers(1, 4)), steps)
        held = [{keys[i] for part in parts for i in part} for parts in zip(*leg, strict=True)]
        assert sum(map(len, held)) == len(set().union(*held))
        seen += [list(itertools.chain(*step)) for step in leg]
        loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert all(len(batch) == batch_size for batch in seen[:-1])
    assert sorted(itertools.chain(*seen)) == list(range(len(keys)))


def test_keys_give_every_rank_work_in_every_step():
    loader = instep.Loader(range(40), global_batch_size=4, keys=[i // 10 for i in range(40)])
    assert {len(part) for step in shares(loader, 2) for part in step} == {2}


def test_a_state_that_does_not_fit_is_refused():
    data = list(range(10))
    loader = instep.Loader(data, global_batch_size=4)
    next(iter(loader))
    state = loader.state_dict()
    for bad, text in (
        ({**state, "version": 4}, "version 4"),
        ({}, "not the"),
        ({"version": 1}, "lacks"),
    ):
        with pytest.raises(ValueError, match=text):
            loader.load_state_dict(bad)
    with pytest.raises(ValueError, match="global_batch_size=4, but here it is 5"):
        instep.Loader(data, global_batch_size=5).load_state_dict(state)
    data.append(10)
    loader.load_state_dict(state)
    with pytest.raises(ValueError, match="has changed"):
        next(iter(loader))


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"global_batch_size": 0}, ValueError, "at least 1"),
        ({"global_batch_size": 2.0}, TypeError, "integer"),
        ({"batch_size": 2}, TypeError, "no batch_size"),
        ({"in_order": False}, ValueError, "in_order"),
        ({"workers": 2}, TypeError, "workers"),
        ({"keys": "ab"}, ValueError, "2 items"),
        ({"keys": [[1]] * 4}, TypeError, "hashable"),
        ({"sampler": [4]}, ValueError, "index 4"),
        ({"sampler": iter([0])}, TypeError, "list of indices"),
        ({"sampler": [0], "shuffle": True}, ValueError, "not both"),
    ],
)
def test_bad_arguments_are_named(arguments, error, text):
    with pytest.raises(error, match=text):
        instep.Loader(range(4), **{"global_batch_size": 2, **arguments})


@pytest.mark.parametrize("term", ["length", "seed", "sampler", "keys"])
def test_loaders_that_differ_are_a_mismatch(term):
    def job():
        odd = instep.rank()
        differing = {"seed": odd, "sampler": [odd, 2], "keys": [0, odd, 1]}
        arguments = {term: differing[term]} if term in differing else {}
        instep.Loader(range(3 if arguments else 3 + odd), global_batch_size=2, **arguments)

    for outcome in launch(job, 2):
        assert isinstance(outcome.error, instep.MismatchError)
        assert f"{term}=" in str(outcome.error)
