"""Whatever a callback touches has the same bits on any number of ranks, or is refused by name."""

import copy
import itertools
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.ao.quantization import MinMaxObserver, PerChannelMinMaxObserver

import instep
from harness import run
from steps_kit import assert_same_bits, state_of

DATA = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


def steps(**options):
    return instep.Steps(
        DATA, **{"global_batch_size": 8, "micro_batch_size": 2, "seed": 0} | options
    )


def on_1_and_3(job):
    results = [*run(job, 1), *run(job, 3)]
    assert_same_bits(*results)
    return results[0]


class Does(nn.Linear):
    """Calls `action(self, batch)` in its forward pass, which may return a factor."""

    def __init__(self, action, **buffers):
        torch.manual_seed(0)
        super().__init__(4, 1)
        self.action = action
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=not name.startswith("_"))

    def forward(self, batch):
        factor = self.action(self, batch)
        return super().forward(batch).square().mean() * (1 if factor is None else factor)


def test_each_rule_covers_the_global_batch():
    def watch(self, batch):
        self.seen += len(batch)
        self.total = self.total + batch.sum()
        self.top.copy_(torch.maximum(self.top, batch.max()))
        self.low = torch.minimum(self.low, batch.min())
        self.level.lerp_(batch.mean(), 0.5)
        self.queue.resize_(batch.shape).copy_(batch)
        self.tokens += batch.numel()

    def job():
        scalars = {"total": 1.0, "top": -9.0, "low": torch.inf, "level": 0.0, "seen": 0}
        model = Does(
            watch, queue=torch.zeros(1), **{k: torch.tensor(v) for k, v in scalars.items()}
        )
        model.tokens, held = 0, model.seen
        merge = {"seen": "sum", "to[kt]*": "sum", "top": "max", "low": "min", "level": "mean"}
        next(iter(steps(merge=merge | {"queue": "first"}))).backward(model, model)
        assert held is model.seen
        return dict(model.named_buffers()), model.tokens

    buffers, tokens = on_1_and_3(job)
    batch = DATA[:8]
    expected = {
        "total": 1 + batch.sum(),
        "top": batch.max(),
        "low": batch.min(),
        "queue": batch[:2],
    }
    expected |= {"level": batch.mean() / 2, "seen": torch.tensor(8)}
    torch.testing.assert_close(buffers, expected)
    assert tokens == 32


def test_torchs_own_layers_need_no_rule():
    def job():
        torch.manual_seed(0)
        spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        observers = MinMaxObserver(), PerChannelMinMaxObserver(ch_axis=1)
        model = nn.Sequential(*observers, spectral, nn.utils.spectral_norm(nn.Linear(4, 4)))
        for step in steps():
            step.backward(model, lambda batch: model(batch).square().mean())
        assert model[0].max_val == DATA.max() and torch.equal(model[1].min_val, DATA.amin(0))
        return state_of(model)

    on_1_and_3(job)


def test_a_warm_up_counts_steps_and_a_cache_serves_each_micro_batch():
    def act(self, batch):
        self.calls += 1
        if (length := int(batch[0, 0] > 0) + 3) > self.length:
            self.length, self._table = length, torch.full((2,), 1 / length)
        return self.calls * self._table[0]

    def job():
        model = Does(act, _table=torch.ones(2))
        model.calls, model.length = 0, 1
        losses = [step.backward(model, model) for step in steps()]
        return losses, model.calls, model.length, model._table, state_of(model)

    _, calls, length, table, _ = on_1_and_3(job)
    assert calls == 2 and table[0] == 1 / length


def writes_parameter(self, _):
    self.bias.data += 1


def counts_tokens(self, batch):
    self.tokens += batch.numel()


REFUSED = {
    "in place": (lambda self, x: self.count.add_(1).item(), "changes count.*merge="),
    "through data": (lambda self, x: self.count.data.add_(1).item(), "changes count"),
    "replaced": (lambda self, x: setattr(self, "count", self.count + 1), "changes count"),
    "not persistent": (lambda self, x: setattr(self, "_uses", self._uses + 1), "changes _uses"),
    "large": (lambda self, x: self.queue.data[:1].add_(1).item(), "changes queue"),
    "plain tensor": (lambda self, x: self.plain.add_(1).item(), "changes plain"),
    "number": (counts_tokens, "changes tokens"),
    "parameter": (writes_parameter, "writes the parameter bias"),
    "instep's collective": (lambda *_: instep.barrier(), r"test_exact_or_refused.py:\d+.*step.add"),
    "torch's collective": (lambda *_: dist.all_reduce(torch.ones(1)), "makes a collective call"),
}


@pytest.mark.parametrize("ranks", [1, 2])
def test_what_cannot_be_exact_is_refused_by_name_and_undone(ranks):
    def job():
        for kind, (action, text) in REFUSED.items():
            zero = torch.tensor(0)
            model = Does(action, count=zero.clone(), _uses=zero.clone(), queue=torch.zeros(99_999))
            model.plain, model.tokens = zero.clone(), 0
            with pytest.raises(ValueError, match=text):
                next(iter(steps())).backward(model, model)
            assert (model.count, model._uses, model.tokens, model.weight.grad) == (0, 0, 0, None), (
                kind
            )

    run(job, ranks)


def test_a_write_that_begins_in_a_later_step_is_refused_too():
    def late(self, batch):
        if batch[0, 0] == DATA[8, 0]:
            self.written(self).add_(1)

    for written in (lambda self: self.count.data, lambda self: self.bias.detach()):
        model = Does(late, count=torch.zeros(()))
        model.written = written
        first, second = steps()
        first.backward(model, model)
        with pytest.raises(ValueError, match=r"count|bias"):
            second.backward(model, model)


def test_modules_leaves_and_generators_beside_the_model_count():
    def job():
        torch.manual_seed(0)
        model, draws = nn.Linear(4, 4), np.random.default_rng(instep.rank())
        parts = types.SimpleNamespace(critic=nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)))
        temperature, before = torch.ones((), requires_grad=True), draws.bit_generator.state

        def loss(batch):
            noisy = (batch + draws.random()).requires_grad_()  # A leaf of this call alone.
            return nn.MSELoss()(parts.critic(model(noisy)) * temperature, batch[:, :1])

        losses = [step.backward(model, loss) for step in steps() for _ in range(2)]
        assert len(set(losses)) == 4 and draws.bit_generator.state == before
        assert parts.critic[0].num_batches_tracked == 4
        return losses, temperature.grad, state_of(model), state_of(parts.critic)

    on_1_and_3(job)


def test_what_the_walk_cannot_find_is_refused():
    model = nn.Linear(4, 4)
    for hidden, use in (
        (nn.BatchNorm1d(4, affine=False), lambda norm, x: norm(x)),
        (torch.ones(4, requires_grad=True), lambda leaf, x: leaf * x),
    ):
        found = itertools.repeat(hidden)
        with pytest.raises(ValueError, match="not in the model"):
            next(iter(steps())).backward(model, lambda x: use(next(found), model(x)).mean())  # noqa: B023


def test_totals_and_metrics_count_each_sample_once_also_under_check():
    torchmetrics = pytest.importorskip("torchmetrics")

    def job(check):
        model = Does(lambda self, batch: self.metric.update(batch.sum()))
        model.metric, totals = torchmetrics.SumMetric(), []

        def loss(batch):
            step.add(samples=len(batch), signs=(batch > 0).sum(0), top=batch.max())
            return model(batch)

        for step in steps(check=check):
            step.backward(model, loss)
            totals.append(step.totals)
        with pytest.raises(ValueError, match="inside"):
            step.add(late=1)
        torch.testing.assert_close(model.metric.compute(), DATA.sum())
        return totals, model.weight.grad

    assert_same_bits(first := run(job, 1, False)[0], *run(job, 2, True))
    assert first[0][0]["samples"] == 8
    assert torch.equal(first[0][1]["signs"], (DATA[8:] > 0).sum(0))


def test_check_names_what_differs():
    model, factors = nn.Linear(4, 1), itertools.count(1)
    step = next(iter(steps(check=True)))
    with pytest.raises(ValueError, match="micro-batch 0 twice, and its loss differed"):
        step.backward(model, lambda batch: model(batch).mean() * next(factors))
    with (
        model.bias.register_hook(lambda gradient: gradient * next(factors)),
        pytest.raises(ValueError, match="the gradient of bias differed"),
    ):
        step.backward(model, lambda batch: model(batch).mean())


def test_inside_backward_kernels_are_deterministic_and_threads_are_the_runs():
    def job():
        model, seen = nn.Linear(4, 1), []

        def loss(batch):
            seen.append((torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()))
            return model(batch).mean()

        torch.set_num_threads(2 - instep.rank())
        state = (made := steps(micro_batch_size=4)).state_dict()
        next(iter(made)).backward(model, loss)
        torch.set_num_threads(1)
        (made := steps(micro_batch_size=4)).load_state_dict(state)
        next(iter(made)).backward(model, loss)
        next(iter(steps(micro_batch_size=4, deterministic=False))).backward(model, loss)
        assert torch.get_num_threads() == 1 and not torch.are_deterministic_algorithms_enabled()
        put = lambda x: model(x).mean() + torch.zeros(2).put_(torch.tensor([0]), x[0, :1]).sum()  # noqa: E731
        with pytest.raises(RuntimeError, match="deterministic=False"):
            next(iter(made)).backward(model, put)
        return seen

    assert run(job, 2) == [[(2, True), (2, True), (1, False)]] * 2


def test_a_drawn_seed_is_rank_0s_and_a_state_brings_its_own():
    def job():
        torch.manual_seed(instep.rank())
        first, second = (steps(seed=None, shuffle=True) for _ in range(2))
        orders = [[step.ids.tolist() for step in copy.copy(each)] for each in (first, second)]
        second.load_state_dict(first.state_dict())
        assert orders[0] != orders[1] and [step.ids.tolist() for step in second] == orders[0]
        with pytest.raises(ValueError, match="seed="):
            steps(seed=1, shuffle=True).load_state_dict(first.state_dict())
        return orders

    on_1_and_3(job)


def test_a_pass_that_is_left_moves_on_unless_it_was_a_peek():
    made, model = steps(global_batch_size=4, shuffle=True), nn.Linear(4, 1)
    assert next(iter(made)).ids.equal(next(iter(made)).ids) and made.epoch == 0
    next(iter(made)).backward(model, lambda batch: model(batch).mean())
    assert made.epoch == 1 and (made.state_dict()["epoch"], made.state_dict()["batches"]) == (0, 1)
    second = [step.ids.tolist() for step in itertools.islice(made, 2)]
    assert made.epoch == 2
    made.set_epoch(1)
    assert [step.ids.tolist() for step in made][:2] == second


def test_a_last_micro_batch_of_one_is_evened_out_except_in_an_earlier_releases_run():
    def cut(made):
        return [len(ids) for ids, _ in next(iter(made))]

    made = steps(global_batch_size=11, micro_batch_size=5)
    assert cut(made) == [5, 3, 3]
    made.set_epoch(3)
    made.load_state_dict(made.state_dict() | {"version": 2})
    (again := steps(global_batch_size=11, micro_batch_size=5)).load_state_dict(made.state_dict())
    assert cut(made) == cut(again) == [5, 5, 1]


class Replay(torch.autograd.Function):
    """Like a CUDA graph, it returns the same memory from each backward pass."""

    @staticmethod
    def forward(ctx, inputs, weight, fixed):
        ctx.inputs, ctx.fixed = inputs, fixed
        return inputs @ weight

    @staticmethod
    def backward(ctx, gradient):
        return None, ctx.fixed.copy_(ctx.inputs.T @ gradient).detach(), None


@pytest.mark.parametrize("width", [2, 5000])
def test_a_gradient_in_fixed_memory_is_copied(width):
    model, fixed = nn.ParameterList([torch.ones(4, width)]), torch.zeros(4, width)
    (expected,) = torch.autograd.grad((DATA[:8] @ model[0]).square().mean(), model[0])
    encoder = lambda batch: Replay.apply(batch, model[0], fixed)  # noqa: E731
    step = next(iter(steps()))
    step.backward(model, lambda batch: encoder(batch).square().mean())
    for batches in (step, list(step)):
        instep.global_step(encoder, batches, lambda rows: rows.square().mean())
    torch.testing.assert_close(model[0].grad, 3 * expected)


def test_global_step_refuses_a_replay_that_is_slightly_off():
    model, calls = nn.Linear(4, 4), itertools.count()
    with pytest.raises(ValueError, match="recompute=False"):
        instep.global_step(
            lambda x: model(x) * (1 + next(calls) / 9999), [([0], DATA[:1])], torch.sum
        )


def test_predict_finds_its_modules_and_leaves_them_as_they_were():
    def drift(self, batch):
        self.calls += 1
        return self.calls * self.count.add_(1)

    def job():
        torch.manual_seed(0)
        named, hidden = (nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()) for _ in range(2))
        found, counter = itertools.repeat(hidden), Does(drift, count=torch.zeros(()))
        counter.calls = 0
        fn = lambda x: next(found)(named(x)) * counter(x)  # noqa: E731
        outputs = [instep.predict(fn, DATA, batch_size=6, root=None, eval=x) for x in (True, False)]
        assert outputs[0].all() and not outputs[1].all()
        assert named.training and hidden[1].training and counter.calls == counter.count == 0
        assert not named[0].running_mean.any() and not hidden[0].running_mean.any()
        return outputs

    on_1_and_3(job)


def test_a_transformers_models_own_loss_is_weighted_by_its_labels():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model, texts = transformers.GPT2LMHeadModel(config).eval(), torch.randint(16, (6, 8))
    labels = texts.masked_fill(torch.arange(8) > torch.tensor([0, 0, 2, 7, 7, 7])[:, None], -100)
    (expected := model(texts, labels=labels).loss).backward()
    gradient, model.lm_head.weight.grad = model.lm_head.weight.grad, None
    data = [{"input_ids": text, "labels": own} for text, own in zip(texts, labels, strict=True)]
    (step,) = instep.Steps(data, global_batch_size=6, micro_batch_size=2)
    assert step.backward(model, lambda batch: model(**batch).loss) == pytest.approx(expected.item())
    torch.testing.assert_close(model.lm_head.weight.grad, gradient)
