"""Chains, shards and clipping, against one process with the whole model."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import instep
from harness import expect, launch, run
from steps_kit import assert_same_bits, whole_state

DATA = torch.randn(31, 6, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    """A frozen weight with an adapter beside it, and an expert that few samples reach."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(6, 6).requires_grad_(False)
        self.down, self.up, self.unused = nn.Linear(6, 1), nn.Linear(1, 6), nn.Linear(2, 2)
        self.rare, self.after = nn.Linear(6, 6), nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.2))

    def forward(self, x, is_rare):
        return self.after(self.base(x) + self.up(self.down(x)) + (self.rare(x) if is_rare else 0))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 6)
        self.last.weight = self.first.weight
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        is_rare = bool(x[0, 0] > 0.5)
        hidden = self.blocks[0](self.first(x), is_rare)
        return self.last(checkpoint(self.blocks[1], hidden, is_rare, use_reentrant=False))


def sharded(model, shape=None, **options):
    shape = shape or (instep.world_size(),)
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("copy", "shard")[-len(shape) :])
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh, **options)
    return model


def trained(wrap, dtype=torch.float32, **options):
    model, gain = wrap(Network().to(dtype)), torch.ones(6, requires_grad=True)
    optimizer = torch.optim.AdamW([{"params": model.parameters()}, {"params": [gain]}], 0.01)
    options = {"global_batch_size": 26, "micro_batch_size": 3, "seed": 0} | options
    seen = []

    def loss(batch):
        step.add(samples=len(batch))
        return (model(batch).float() * gain - batch).square().sum(), batch.numel()

    for step in instep.Steps(DATA.to(dtype), **options):
        seen.append((step.backward(model, loss), step.totals))
        seen.append(instep.clip_grad_norm_(model.parameters(), 0.1))
        seen.append([each.grad is None for each in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            seen.append(step.backward(model, loss))
    seen.append(instep.predict(model, DATA.to(dtype), batch_size=7, root=None))
    return seen, whole_state(model), gain.detach()


def in_all_ways(wrap):
    ways = [{}, {"accumulate": 2, "check": True}, {"accumulate": 4, "dtype": torch.bfloat16}]
    return [trained(wrap, **each) for each in ways]


def test_a_sharded_model_has_the_bits_of_the_whole_one():
    by_columns = {"shard_placement_fn": lambda x: Shard(1) if x.shape[1:] == (6,) else None}
    assert_same_bits(
        *run(in_all_ways, 1, copy.copy),
        *run(in_all_ways, 3, DistributedDataParallel, hosts=[0, 0, 1]),
        *run(in_all_ways, 3, sharded, backend="gloo"),
        *run(in_all_ways, 4, lambda model: sharded(model, (2, 2), **by_columns), hosts=2),
    )


def test_a_mixed_precision_policy_and_a_scaler_give_the_same_bits_on_any_ranks():
    def job():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 6))
        for part in (model[0], model):
            fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        optimizer = torch.optim.Adam(model.parameters())
        scaler = torch.amp.GradScaler("cpu", 2.0**127, backoff_factor=2.0**-120)
        for step in instep.Steps(DATA, global_batch_size=10, micro_batch_size=2):
            step.backward(model, lambda batch: 999 * model(batch).float().square().mean(), scaler)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 2.0**7
        return whole_state(model)

    assert_same_bits(*run(job, 1), *run(job, 3))


def test_global_step_takes_a_sharded_encoder():
    def job(wrap):
        encoder, head, found = (
            wrap(Network()),
            nn.Sequential(nn.Linear(6, 2), nn.BatchNorm1d(2)),
            [],
        )
        repeating = [index * index % 11 for index in range(31)]
        for recompute, sampler in ((True, None), (False, None), (True, repeating)):
            sizes = {"global_batch_size": 26, "micro_batch_size": 3}
            for step in instep.Steps(DATA, sampler=sampler, seed=0, **sizes):
                loss = lambda rows: head(rows).cumsum(0).square().mean()  # noqa: E731
                found.append(instep.global_step(encoder, step, loss, recompute=recompute))
        return found, whole_state(encoder), whole_state(head)

    assert_same_bits(*run(job, 1, copy.copy), *run(job, 4, sharded))


def test_a_failure_in_a_sharded_model_reaches_all_and_changes_nothing():
    def job():
        model = sharded(Network())
        loss = lambda batch: model(batch).square().mean()  # noqa: E731
        step = next(iter(instep.Steps(DATA, global_batch_size=8, micro_batch_size=2, seed=0)))
        fail = lambda *_: {}["on purpose"] if instep.rank() else None  # noqa: E731
        for hook in (
            model.blocks[1].register_forward_hook,
            model.blocks[0].up.register_full_backward_hook,
        ):
            with hook(fail), pytest.raises((KeyError, instep.RemoteError), match="on purpose"):
                step.backward(model, loss)
        step.backward(model, loss)
        return whole_state(model)

    def reference():
        model = Network()
        step = next(iter(instep.Steps(DATA, global_batch_size=8, micro_batch_size=2, seed=0)))
        step.backward(model, lambda batch: model(batch).square().mean())
        return whole_state(model)

    assert_same_bits(*run(reference, 1), *run(job, 2))


def test_what_shards_cannot_do_exactly_is_refused_by_name():
    def job():
        step = next(iter(instep.Steps(DATA, global_batch_size=4, micro_batch_size=2)))
        model, split = sharded(Network()), nn.Linear(6, 6)
        mesh = model.first.weight.device_mesh
        split.weight = nn.Parameter(distribute_tensor(split.weight.detach(), mesh, [Shard(0)]))
        renormed = fully_shard(nn.Embedding(4, 6, max_norm=0.1), mesh=mesh)
        plain = nn.Linear(6, 6)
        for call, text in (
            (lambda: step.backward(split, split), "weight, which is a DTensor"),
            (
                lambda: step.backward(renormed, lambda x: renormed(x.long() % 4).sum()),
                "parameter weight",
            ),
            (lambda: instep.global_step(model, list(step), torch.sum), "needs a step"),
            (lambda: instep.global_step(plain, step, lambda x: model(x).sum()), "one rank"),
            (lambda: instep.once(lambda: instep.predict(model, DATA, batch_size=2)), "once"),
        ):
            with pytest.raises((ValueError, instep.RemoteError), match=text):
                call()
        step.backward(model, lambda batch: model(batch).sum())

    def other_layers():
        model = nn.ModuleList([fully_shard(nn.Linear(6, 6)) for _ in range(2)])
        step = next(iter(instep.Steps(DATA, global_batch_size=4, micro_batch_size=2)))
        step.backward(model, lambda batch: model[instep.rank()](batch).sum())

    run(job, 2)
    expect(launch(other_layers, 2), instep.MismatchError, None, "next_sharded_module='1'")


def wide(device="cpu"):
    """Several buckets, which may leave during the backward pass."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 16)).to(device)


def gradients_of_wide(device="cpu"):
    model = wide(device)
    for step in instep.Steps(DATA, global_batch_size=14, micro_batch_size=1, accumulate=2, seed=0):
        step.backward(model, lambda batch: model(batch.to(device)).square().mean())
    return [each.grad.cpu()[..., ::97].clone() for each in model.parameters()]


def test_sums_that_overlap_the_backward_pass_and_begin_within_a_host_keep_the_bits():
    assert_same_bits(*run(gradients_of_wide, 1), *run(gradients_of_wide, 3, hosts=[0, 0, 1]))


def test_so_they_do_on_a_device(rig):
    jobs = [
        run(gradients_of_wide, n, rig.device, backend=rig.backend, hosts=[0, 0, 1][:n])
        for n in (1, 3)
    ]
    assert_same_bits(*jobs[0], *jobs[1])


def test_a_rank_that_fails_while_buckets_are_leaving_leaves_nobody_waiting():
    def job():
        model = wide()
        first, second, third = instep.Steps(DATA[:12], global_batch_size=4, micro_batch_size=2)
        first.backward(model, loss := lambda batch: model(batch).square().mean())
        before = model[2].weight.grad.clone()
        with (
            model[0].weight.register_hook(lambda _: {}["on purpose"] if instep.rank() else None),
            pytest.raises((KeyError, instep.RemoteError), match="on purpose"),
        ):
            second.backward(model, loss)
        assert torch.equal(model[2].weight.grad, before)
        return third.backward(model, loss)

    assert len(set(run(job, 2, hosts=2))) == 1


def test_zero_redundancy_has_the_plain_optimisers_bits_and_a_bypassed_ddp_works_again():
    def job(shares):
        model = DistributedDataParallel(Network().first)
        arguments = model.parameters(), *[torch.optim.Adam] * shares
        optimizer = (ZeroRedundancyOptimizer if shares else torch.optim.Adam)(*arguments, lr=0.1)
        for step in instep.Steps(DATA, global_batch_size=8, micro_batch_size=2, seed=0):
            step.backward(model, lambda batch: model(batch).square().mean())
            optimizer.step()
            model.zero_grad()
        assert not isinstance(model.reducer, dist.Reducer)
        found = copy.deepcopy(whole_state(model))
        (model(DATA[0]).sum() * (instep.rank() + 1)).backward()
        assert model.module.bias.grad[0] == (instep.world_size() + 1) / 2
        return found

    assert_same_bits(*run(job, 1, False), *run(job, 3, True))


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_the_norm_is_right_at_any_scale(scale):
    torch.manual_seed(0)
    leaves = [torch.zeros(shape, requires_grad=True) for shape in ((300, 300), (0,), (), (5,))]
    for each in leaves[:3]:
        each.grad = torch.randn_like(each) * scale
    expected = torch.cat([each.grad.double().flatten() for each in leaves[:3]]).norm().item()
    assert instep.clip_grad_norm_(leaves, 0.5).item() == pytest.approx(expected, rel=1e-6, abs=0)
    after = instep.clip_grad_norm_(leaves, torch.inf).item()
    assert after == pytest.approx(min(expected, 0.5), rel=1e-5, abs=0)
    leaves[0].grad[0, 0] = torch.nan
    assert instep.clip_grad_norm_(leaves, 1).isnan()
    with pytest.raises(ValueError, match="max_norm"):
        instep.clip_grad_norm_(leaves, -1)
