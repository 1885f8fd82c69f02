"""Steps against one process's plain loop, and against itself on other ranks."""

import copy
import ctypes
import io
import itertools
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import IterableDataset

import instep
import standin
from harness import expect, launch, peak_memory, reset_peak_memory, run
from steps_kit import assert_same_bits, gradients_of, state_of


def test_micro_batches_are_runs_of_the_loaders_batches_and_are_dealt_whole():
    def job():
        steps = instep.Steps(
            range(13), global_batch_size=10, micro_batch_size=3, shuffle=True, seed=0
        )
        assert len(steps) == 2
        assert all(torch.equal(ids, batch) for ids, batch in next(iter(steps)))
        return [(step.ids.tolist(), [ids.tolist() for ids, _ in step]) for step in steps]

    full, short = (
        x.tolist() for x, _ in instep.Loader(range(13), global_batch_size=10, shuffle=True, seed=0)
    )
    assert run(job, 3) == [
        [(full, [full[0:3], full[3:6]]), (short, [short])],
        [(full, [full[6:8]]), (short, [])],
        [(full, [full[8:]]), (short, [])],
    ]


class Odd(nn.Module):
    """Has every kind of parameter."""

    def __init__(self):
        super().__init__()
        self.sparse = nn.Embedding(30, 4, sparse=True)
        self.sometimes_dense = nn.Embedding(30, 4, sparse=True)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.first, self.tied, self.unused = (nn.Linear(4, 4) for _ in range(3))
        self.tied.weight = self.first.weight
        self.rare, self.scalar = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(()))
        self.strided = nn.Parameter(torch.randn(4, 4).t())
        self.empty = nn.Parameter(torch.empty(0, 4))

    def forward(self, tokens):
        hidden = self.frozen(self.sparse(tokens % 7) + self.sometimes_dense(tokens % 5))
        hidden = checkpoint(self.first, hidden, use_reentrant=True).tanh() @ self.strided
        if (rare := tokens[:, None] == 11).any():
            hidden = hidden + rare * (self.rare + self.sometimes_dense.weight.sum(0))
        return self.tied(hidden * self.scalar + self.empty.sum(0))


def odd_steps(dtype, wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(Odd().to(dtype))
    for kind in ("mean", "masked"):

        def parts(tokens, kind=kind, model=model):
            losses = cross_entropy(model(tokens), tokens % 4, reduction="none")
            mask = tokens % 3 > 0
            return losses.mean() if kind == "mean" else ((losses * mask).sum(), mask.sum())

        for step in instep.Steps(range(23), global_batch_size=19, micro_batch_size=2, shuffle=True):
            model.zero_grad()
            yield model, step, parts


def test_gradient_and_loss_are_those_of_the_whole_batch_and_calls_accumulate():
    def job():
        for model, step, parts in odd_steps(torch.float64):
            loss = parts(step.ids)
            loss = loss[0] / loss[1] if isinstance(loss, tuple) else loss
            loss.backward()
            expected = gradients_of(model)
            kinds = [each.grad is not None and each.grad.is_sparse for each in model.parameters()]
            model.zero_grad()
            assert step.backward(model, parts) == pytest.approx(loss.item(), rel=1e-13)
            torch.testing.assert_close(gradients_of(model), expected, rtol=0, atol=1e-12)
            assert kinds == [x.grad is not None and x.grad.is_sparse for x in model.parameters()]
            assert model.strided.grad.stride() == model.strided.stride()
            step.backward(model, parts)
            torch.testing.assert_close(model.first.weight.grad, 2 * expected["first.weight"])

    run(job, 3)


def test_every_kind_of_parameter_gets_the_same_bits():
    def job(wrap):
        return [
            (step.backward(model, parts), list(gradients_of(model).values()))
            for dtype in (torch.float64, torch.float32, torch.bfloat16)
            for model, step, parts in odd_steps(dtype, wrap)
        ]

    assert_same_bits(
        *run(job, 1, copy.copy),
        *run(job, 2, DistributedDataParallel),
        *run(job, 3, copy.copy, backend="gloo", hosts=2),
        *run(job, 7, copy.copy),
    )


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1, momentum=0.5)
        self.register_buffer("total", torch.tensor(10.0))
        self.register_buffer("lowest", torch.tensor(torch.inf))
        self.register_buffer("latest", torch.tensor(-1))
        self.register_buffer("flag", torch.tensor(False))
        self.register_buffer("mask", torch.full((200, 200), -torch.inf).triu())
        self.register_buffer("expanded", torch.ones(1).expand(3))
        self.register_buffer("cache", None)
        self.register_buffer("growing", torch.zeros(1))

    def forward(self, values):
        self.total += values.sum()
        self.lowest = torch.minimum(self.lowest, values.min())
        self.latest.fill_(int(values[-1]))
        self.flag.logical_not_()
        assert self.cache is None and len(self.growing) == 1
        self.cache = values.clone()
        self.growing.resize_(len(values)).copy_(values)
        return self.norm(values[:, None]).mean()


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_buffers_move_by_the_weighted_mean_or_take_the_first_value(ranks):
    def job():
        model = Counting()
        held = model.total, model.norm.running_mean
        merge = {"total": "mean", "lowest": "mean", "[cfgl]*": "first"}
        (step,) = instep.Steps(
            torch.arange(8.0), global_batch_size=8, micro_batch_size=3, merge=merge
        )
        step.backward(model, model)
        assert held[0] is model.total and held[1] is model.norm.running_mean
        return model.state_dict()

    expected = Counting().state_dict() | {
        "total": torch.tensor(10 + (3 * 3 + 3 * 12 + 2 * 13) / 8),
        "lowest": torch.tensor((3 * 0 + 3 * 3 + 2 * 6) / 8),
        "latest": torch.tensor(2),
        "flag": torch.tensor(True),
        "cache": torch.arange(3.0),
        "growing": torch.arange(3.0),
        "norm.running_mean": torch.tensor([3.5 / 2]),
        "norm.running_var": torch.tensor([0.5 + (3 + 3 + 2 * 0.5) / 16]),
        "norm.num_batches_tracked": torch.tensor(1),
    }
    for found in run(job, ranks):
        torch.testing.assert_close(dict(found), dict(expected))


def test_each_micro_batch_has_draws_of_its_own_and_the_programs_are_left_alone():
    def job():
        model, draws = nn.Linear(1, 1, bias=False), []
        nn.init.ones_(model.weight)

        def loss(_):
            draws.extend([torch.rand(()).item(), random.random(), np.random.rand()])
            return model.weight.sum()

        torch.manual_seed(instep.rank())
        before = torch.get_rng_state(), random.getstate()
        for seed in (0, 1):
            steps = instep.Steps(range(7), global_batch_size=4, micro_batch_size=1, seed=seed)
            for step in itertools.chain(steps, steps):
                step.backward(model, loss)
        assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
        return draws

    (alone,) = run(job, 1)
    assert len(set(alone)) == 3 * 28
    assert sorted(itertools.chain(*run(job, 3))) == sorted(alone)


def small_model(device="cpu"):
    torch.manual_seed(0)
    layers = nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 1)
    return nn.Sequential(*layers).to(device)


def small_data():
    return torch.randn(22, 3, generator=torch.Generator().manual_seed(1))


def test_an_exception_reaches_all_ranks_and_changes_nothing():
    class Damaged:
        def __len__(self):
            return 22

        def __getitem__(self, index):
            return small_data()[index] if index != 7 else {}["on purpose"]

    def job():
        model, is_last = small_model(), instep.rank() == 1
        options = {"global_batch_size": 8, "micro_batch_size": 2, "seed": 0}
        step = next(iter(instep.Steps(small_data(), **options)))
        step.backward(model, lambda batch: model(batch).mean())
        before = copy.deepcopy(state_of(model))

        def last_time(result):
            def loss(batch):
                good = model(batch).mean()
                return result(good) if torch.equal(batch, small_data()[6:8]) else good

            return loss

        def in_backward(loss):
            loss.register_hook(lambda _: {}["on purpose"])
            return loss

        forked = {"num_workers": 1, "multiprocessing_context": "fork"}
        passes = [iter(instep.Steps(Damaged(), **options, **each)) for each in ({}, forked)]
        for bad, result, error, text in [
            (step, lambda _: {}["on purpose"], KeyError, "on purpose"),
            (step, in_backward, KeyError, "on purpose"),
            (step, lambda loss: loss.item(), TypeError, "scalar tensor or"),
            (step, lambda loss: loss.expand(2), ValueError, "real scalar"),
            (step, lambda loss: (loss, -1), ValueError, "count must be at least 0"),
            (step, lambda loss: (loss, loss), ValueError, "must not require grad"),
            *((next(each), lambda loss: loss, KeyError, "on purpose") for each in passes),
        ]:
            with pytest.raises(error if is_last else instep.RemoteError, match=text):
                bad.backward(model, last_time(result))
            assert_same_bits(state_of(model), before)
        with pytest.raises(ValueError, match="no_grad"):
            step.backward(model, lambda batch: model(batch).mean().detach())
        assert_same_bits(state_of(model), before)
        return [next(each).backward(model, last_time(None)) for each in passes]

    first, second = run(job, 2)
    assert first == second == [first[0]] * 2


def test_a_datasets_error_is_raised_even_if_its_step_is_skipped():
    with pytest.raises(TypeError, match="NoneType"):
        list(instep.Steps([None], global_batch_size=1, micro_batch_size=1))


def test_without_grad_it_is_an_exact_evaluation():
    def job():
        model, data = small_model().double().eval(), small_data().double()
        (step,) = instep.Steps(data, global_batch_size=99, micro_batch_size=9)
        with torch.no_grad():
            loss = step.backward(model, lambda batch: model(batch).mean())
            assert loss == pytest.approx(model(data).mean().item(), rel=1e-13)
        assert all(each.grad is None for each in model.parameters())

    run(job, 4)


def test_a_count_of_zero_and_unreadable_samples():
    def job():
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        samples = [torch.tensor([1.0]), None, torch.tensor([4.0]), torch.tensor([7.0])]
        options = {"global_batch_size": 4, "micro_batch_size": 2}
        readable = lambda samples: torch.stack([each for each in samples if each is not None])  # noqa: E731
        (step,) = instep.Steps(samples, collate_fn=readable, **options)
        assert step.backward(model, lambda batch: (model(batch).sum() * torch.nan, 0)) == 0
        assert step.backward(model, lambda batch: model(batch).mean()) == 4
        assert model.weight.grad.item() == pytest.approx(4)
        (step,) = instep.Steps(torch.ones(4, 1), collate_fn=lambda x: x[0][None], **options)
        with pytest.raises(ValueError, match=r"return \(sum, count\)"):
            step.backward(model, lambda batch: model(batch).mean())

    run(job, 2)


class Stream(IterableDataset):
    def __iter__(self):
        return (row + torch.rand(3) for row in small_data())


def trained(data, saved=None, stop=None, device="cpu", group=None, **options):
    """The state after `stop` steps, or after two epochs."""
    model = small_model(device)
    steps = instep.Steps(data, global_batch_size=10, micro_batch_size=2, group=group, **options)
    parts = model, torch.optim.Adam(model.parameters(), 0.1, foreach=False), steps
    for part, state in zip(parts, torch.load(io.BytesIO(saved)), strict=True) if saved else ():
        part.load_state_dict(state)
    epochs = itertools.chain.from_iterable([steps] * (2 - steps.epoch))
    for step in itertools.islice(epochs, stop):
        step.backward(model, lambda batch: model(batch.to(device)).square().mean())
        parts[1].step()
        parts[1].zero_grad()
    if stop is None:
        return {name: each.cpu() for name, each in model.state_dict().items()}
    torch.save([part.state_dict() for part in parts], file := io.BytesIO())
    return file.getvalue()


def test_a_resume_on_other_ranks_has_the_bits_of_an_unbroken_run():
    ways = [(small_data(), {"shuffle": True}), (Stream(), {})]
    workers = {"num_workers": 2, "multiprocessing_context": "fork"}
    stops = list(itertools.product(ways, (1, 3, 5)))
    unbroken = run(lambda: [trained(data, **how) for (data, how), _ in stops], 1)
    saved = run(lambda: [trained(data, None, stop, **how) for (data, how), stop in stops], 3)[0]

    def resume():
        pairs = zip(stops, saved, strict=True)
        return [trained(data, state, **how, **workers) for ((data, how), _), state in pairs]

    assert_same_bits(*unbroken, *run(resume, 2))


def test_on_a_device(rig):
    def job():
        alone = dist.new_group([0])
        together = trained(small_data(), device=rig.device)
        if instep.rank() == 0:
            assert_same_bits(together, trained(small_data(), device=rig.device, group=alone))
        return together

    assert_same_bits(*run(job, 3 if rig.device == "standin" else 2, backend=rig.backend))


def test_a_devices_backend_carries_the_sum_and_a_lack_of_memory_leaves_nobody_in_it():
    def job():
        torch.manual_seed(0)
        model, is_short = nn.Linear(3, 1).to("standin"), instep.rank() == 1
        step = next(iter(instep.Steps(small_data(), global_batch_size=5, micro_batch_size=1)))
        for allocations in itertools.count():
            standin.fail_allocation(allocations if is_short else -1)
            try:
                with mock.patch.object(dist, "all_to_all", wraps=dist.all_to_all) as trade:
                    step.backward(model, lambda batch: model(batch.to("standin")).sum())
            except (torch.OutOfMemoryError, instep.RemoteError) as error:
                assert isinstance(error, instep.RemoteError) != is_short
                assert model.weight.grad is None
            else:
                break
        standin.fail_allocation(-1)
        assert trade.called
        torch.testing.assert_close(model.weight.grad.cpu()[0], small_data()[:5].mean(0))
        return allocations

    assert run(job, 2, backend="cpu:instep,standin:standin", env={"INSTEP_GUARD": "1"})[0] > 4


def test_a_gradient_that_is_kept_is_not_overwritten_by_later_steps():
    model, kept = small_model(), []
    for step in instep.Steps(small_data(), global_batch_size=4, micro_batch_size=2):
        step.backward(model, lambda batch: model(batch).square().mean())
        kept.append((model[0].weight.grad[1:], model[0].weight.grad[1:].clone()))
        model.zero_grad()
    assert_same_bits(*zip(*kept, strict=True))


def test_a_state_of_another_cut_gets_a_warning():
    def make(size, chain=1):
        return instep.Steps(range(8), global_batch_size=4, micro_batch_size=size, accumulate=chain)

    with pytest.warns(match="micro_batch_size=2, but here it is 1"):
        make(1).load_state_dict(make(2).state_dict())
    with pytest.warns(match="accumulate=1, but here it is 2"):
        make(1, 2).load_state_dict(make(1).state_dict())


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("weights", "0.bias has other values on rank 1"),
        ("buffers", "1.running_mean has other values on rank 1"),
        ("layout", "with strides [1, 5]"),
        ("mode", "in eval mode on rank 1"),
        ("epoch", "epoch=1"),
        ("scale", "scale=2.0"),
    ],
)
def test_ranks_that_only_seem_to_agree_are_named(fault, text):
    def job():
        model, odd = small_model(), instep.rank()
        steps = instep.Steps(small_data(), global_batch_size=4, micro_batch_size=2)
        scaler = torch.amp.GradScaler("cpu", 1.0 + (odd and fault == "scale"))
        for _ in range(2):
            for step in steps:
                step.backward(model, lambda batch: model(batch).mean(), scaler)
            if odd and fault in ("weights", "buffers"):
                (model[0].bias if fault == "weights" else model[1].running_mean).data[0] += 1e-6
            if odd and fault == "layout":
                model[0].weight.data = model[0].weight.data.t().contiguous().t()
            if odd and fault == "mode":
                model[2].eval()
            if not odd and fault == "epoch":
                steps.set_epoch(0)

    expect(launch(job, 2), instep.MismatchError, None, text)


def test_models_that_communicate_are_refused_by_name():
    def job():
        step = next(iter(instep.Steps(small_data(), global_batch_size=4, micro_batch_size=2)))
        synced = nn.SyncBatchNorm.convert_sync_batchnorm(small_model())
        for model, text in (
            (synced, "SyncBatchNorm"),
            (nn.LazyLinear(1), "lazy"),
        ):
            with pytest.raises(ValueError, match=text):
                step.backward(model, model)
            with pytest.raises(ValueError, match=text):
                instep.global_step(model, step, torch.sum)

    run(job, 2)


def test_memory_grows_with_the_logarithm_of_the_micro_batches(hosts):
    size = 8 << 20

    def job():
        ctypes.CDLL(None).mallopt(-3, 65536)  # M_MMAP_THRESHOLD: what is freed does not count.
        torch.manual_seed(0)
        model, growth = nn.Linear(1, size // 4, bias=False), []
        factors = torch.rand(size // 4)
        for count in (2, 2, 126):
            (step,) = instep.Steps(
                torch.ones(count, 1), global_batch_size=count, micro_batch_size=1
            )
            model.zero_grad()
            before = reset_peak_memory()
            step.backward(model, lambda batch: model.weight[:, 0] @ factors * batch.sum())
            growth.append((peak_memory() - before) / size)
            torch.testing.assert_close(model.weight.grad[:, 0], factors)
        return growth[2] - growth[1]

    assert max(run(job, 2, hosts=hosts)) < 2 * 7  # Of 63 on each rank.


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"micro_batch_size": 0}, ValueError, "micro_batch_size must be at least 1"),
        ({"accumulate": 0}, ValueError, "accumulate must be at least 1"),
        ({"merge": {"a": "last"}}, ValueError, '"max", "min" or "first"'),
        ({"global_batch_size": None}, TypeError, "needs global_batch_size"),
        ({"batch_size": 2}, TypeError, "no batch_size"),
        ({"keys": [0] * 4}, TypeError, "keys"),
    ],
)
def test_bad_arguments_are_named(arguments, error, text):
    with pytest.raises(error, match=text):
        instep.Steps(range(4), **{"global_batch_size": 2, "micro_batch_size": 1, **arguments})
