import copy
import random
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import instep
from harness import launch, peak_memory, reset_peak_memory, run

COUNT = 61


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(5, 8).requires_grad_(False)
        self.main = nn.Linear(8, 6)
        self.unused = nn.Linear(2, 2)
        self.only_for_one_input = nn.Parameter(torch.randn(6))
        self.only_for_the_head = nn.Parameter(torch.randn(()))

    def forward(self, inputs):
        hidden = self.main(self.frozen(inputs).tanh())
        if (rare := inputs[:, :1] > 9).any():
            hidden = hidden + rare * self.only_for_one_input
        return hidden.view(len(inputs), 2, 3)


class Problem:
    def __init__(self, device="cpu"):
        torch.manual_seed(0)
        self.encoder = Encoder().to(device, torch.float64)
        self.head = nn.Linear(6, 3).to(device, torch.float64)
        self.inputs = torch.randn(COUNT, 5, dtype=torch.float64).to(device)
        self.inputs[50, 0] = 10
        self.mixing = torch.randn(COUNT, COUNT, dtype=torch.float64).to(device)
        self.parameters = [*self.encoder.parameters(), *self.head.parameters()]

    def loss(self, embeddings):
        mixed = self.mixing @ embeddings.relu_().flatten(1)
        return self.head(mixed).logsumexp(1).mean() * self.encoder.only_for_the_head.exp()

    def serial_step(self):
        loss = self.loss(self.encoder(self.inputs))
        loss.backward()
        return loss.item()

    def batches(self, ids, batch_size=7):
        return ((part, self.inputs[part]) for part in ids.split(batch_size))


def assert_same_gradients(actual, expected):
    gradients = [[each.grad for each in parameters] for parameters in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-11)


def check_against_serial(group=None, device="cpu"):
    size, rank = instep.world_size(group=group), instep.rank(group=group)
    shuffled = torch.randperm(COUNT, generator=torch.Generator().manual_seed(1))
    padded = torch.cat([shuffled, shuffled[: -COUNT % size]])
    shares = [shuffled.tensor_split([40, 61, 61, 61][: size - 1])[rank], padded[rank::size]]
    for wrap in (False, True) if dist.is_initialized() else (False,):
        for root in range(size):
            for recompute in (True, False):
                serial, ours = Problem(device), Problem(device)
                encoder = ours.encoder
                if wrap:
                    encoder = DistributedDataParallel(encoder, process_group=group)
                for share in shares:  # The second call adds to the first one's gradients.
                    loss = instep.global_step(
                        encoder,
                        ours.batches(share, 5 + rank),
                        ours.loss if rank == root else None,
                        head=ours.head,
                        root=root,
                        recompute=recompute,
                        group=group,
                    )
                    assert type(loss) is float
                    assert loss == pytest.approx(serial.serial_step(), abs=1e-11)
                    assert_same_gradients(ours.parameters, serial.parameters)
    assert ours.encoder.unused.weight.grad is ours.encoder.frozen.weight.grad is None


def test_a_plain_process():
    check_against_serial()


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
def test_gradients_equal_one_process(ranks):
    run(check_against_serial, ranks)


def test_across_hosts():
    run(check_against_serial, 3, hosts=2)


def test_a_subgroup_of_a_gloo_job():
    def job():
        group = dist.new_group([0, 2])
        if instep.rank() != 1:
            check_against_serial(group)

    run(job, 3, backend="gloo")


def test_on_a_device(rig):
    run(check_against_serial, 2, None, rig.device, backend=rig.backend)


def own_ids():
    return torch.arange(instep.rank(), COUNT, instep.world_size())


def test_ten_steps_with_clipping_give_one_processs_weights():
    def job():
        serial, ours = Problem(), Problem()
        encoder = DistributedDataParallel(ours.encoder)

        def step():
            instep.global_step(encoder, ours.batches(own_ids()), ours.loss, head=ours.head, root=1)

        for problem, compute in ((serial, serial.serial_step), (ours, step)):
            optimizer = torch.optim.Adam(problem.parameters, 0.05, weight_decay=0.1)
            for _ in range(10):
                optimizer.zero_grad()
                compute()
                assert nn.utils.clip_grad_norm_(problem.parameters, 0.01) > 0.01
                optimizer.step()
        torch.testing.assert_close(ours.parameters, serial.parameters, rtol=0, atol=1e-10)
        return [each.tolist() for each in ours.parameters]

    first, *others = run(job, 3)
    assert others == [first, first]


def test_extras_evaluation_and_a_head_that_is_not_passed():
    def job():
        serial, ours = Problem(), Problem()
        expected = serial.serial_step()

        def head_loss(embeddings):
            return ours.loss(embeddings), {"first": embeddings[0]}

        with torch.no_grad():
            loss, _ = instep.global_step(ours.encoder, ours.batches(own_ids()), head_loss)
        assert loss == pytest.approx(expected)
        assert all(each.grad is None for each in ours.parameters)
        _, extras = instep.global_step(ours.encoder, ours.batches(own_ids()), head_loss)
        assert not extras["first"].requires_grad
        torch.testing.assert_close(extras["first"], serial.encoder(serial.inputs)[0].relu())
        assert_same_gradients(ours.parameters, serial.parameters)
        ours = Problem()
        instep.global_step(
            ours.encoder, ours.batches(own_ids()), None if instep.rank() else ours.loss
        )
        if instep.rank() != 0:  # It knows no head.
            serial.head.zero_grad()
        assert_same_gradients(ours.parameters, serial.parameters)

    run(job, 2)


def test_a_frozen_encoder_and_a_head_in_ddp_that_shares_a_layer():
    def job():
        torch.manual_seed(0)
        shared, inputs = nn.Linear(3, 3), torch.randn(COUNT, 3).double()
        for first in (shared, nn.Linear(3, 3).requires_grad_(False)):
            serial = nn.Sequential(first, nn.Sequential(nn.BatchNorm1d(3), shared)).double()
            serial.zero_grad()
            encoder, head = ours = copy.deepcopy(serial)
            wrapped = DistributedDataParallel(head)
            batches = [(own_ids(), inputs[own_ids()])]
            instep.global_step(encoder, batches, lambda e, f=wrapped: f(e).std(), head=wrapped)
            serial(inputs).std().backward()
            assert_same_gradients(ours.parameters(), serial.parameters())
            torch.testing.assert_close(ours.state_dict(), serial.state_dict())
            # Afterwards the wrapper averages again.
            head.zero_grad()
            (wrapped(inputs).sum() * instep.rank()).backward()
            assert head[1].bias.grad.tolist() == [COUNT / 2] * 3

    run(job, 2)


class Noisy(nn.Module):
    """Draws from three generators, changes its input, and reads buffers that it changes."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(5, 8)),
            nn.BatchNorm1d(8),
            nn.Dropout(),
        )
        self.last = nn.Linear(8, 4)
        self.register_buffer("calls", None, persistent=False)

    def forward(self, inputs):
        self.calls = torch.ones(()) if self.calls is None else self.calls + 1
        hidden = self.layers(inputs["x"].mul_(random.random()).add_(np.random.rand() * self.calls))
        return checkpoint(self.last, hidden, use_reentrant=True)


@pytest.mark.parametrize(
    "device",
    ["cpu", "standin", pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_recomputing_replays_randomness_and_updates_buffers_once(device):
    def job():
        torch.manual_seed(0)
        original = Noisy().to(device, torch.float64)
        inputs = torch.randn(60, 5).to(device, torch.float64)
        shares = [torch.arange(24).split(6), torch.arange(24, 60).split(6)]

        def seed(rank):
            for each in (torch.manual_seed, random.seed, np.random.seed):
                each(rank)

        def draw():
            return torch.rand((), device=device).item(), random.random(), np.random.rand()

        def listed(rank):
            return [(ids, {"x": inputs[ids]}) for ids in shares[rank]]

        def from_one_buffer(rank):
            same_ids, same_inputs = torch.empty(6, dtype=torch.int64), inputs[:6].clone()
            for ids in shares[rank]:
                yield same_ids.copy_(ids), {"x": same_inputs.copy_(inputs[ids])}

        def head_loss(embeddings):
            return (embeddings.cumsum(0) * sum(draw())).square().mean()

        replicas, outputs, draws = [copy.deepcopy(original) for _ in shares], {}, {}
        for rank in (1, 0):
            seed(rank)
            outputs[rank] = torch.cat([replicas[rank](each) for _, each in listed(rank)])
            if rank == 0:
                head_loss(torch.cat([outputs[0], outputs[1]])).backward()
            draws[rank] = draw()
        for first, second in zip(*(each.parameters() for each in replicas), strict=True):
            first.grad += second.grad

        for batches in (listed, from_one_buffer):
            encoder, rank = copy.deepcopy(original), instep.rank()
            seed(rank)
            instep.global_step(encoder, batches(rank), head_loss)
            assert draw() == draws[rank]
            assert_same_gradients(encoder.parameters(), replicas[0].parameters())
            torch.testing.assert_close(encoder.state_dict(), replicas[0].state_dict())
            assert encoder.layers[1].num_batches_tracked == 4

    run(job, 2, backend="gloo", with_standin=device == "standin")


def test_autocast_holds_in_both_passes():
    def job():
        torch.manual_seed(0)
        serial, inputs, seen = nn.Linear(5, 4), torch.randn(COUNT, 5), []
        encoder = copy.deepcopy(serial)
        encoder.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
        with torch.autocast("cpu", torch.bfloat16):
            batches = [(ids, inputs[ids]) for ids in own_ids().chunk(3)]
            instep.global_step(encoder, batches, lambda e: e.float().square().mean())
            loss = serial(inputs).float().square().mean()
        loss.backward()
        assert seen == [torch.bfloat16] * 6
        torch.testing.assert_close(encoder.weight.grad, serial.weight.grad, rtol=0.02, atol=0.005)

    run(job, 2)


def test_sparse_gradients_many_buckets_and_inputs_with_a_graph():
    def job():
        torch.manual_seed(0)
        ids = torch.arange(4)
        for serial, inputs in [
            (nn.Embedding(9, 3, sparse=True), ids * 2),
            (nn.Sequential(nn.Linear(2, 1500), nn.Linear(1500, 1500)), torch.randn(4, 2).double()),
        ]:
            encoder = copy.deepcopy(serial.double())
            batches = [(ids[:1], inputs[:1])], [(ids[1:], inputs[1:])], None
            for _ in range(2):
                instep.global_step(encoder, batches[instep.rank()], torch.std)
                serial(inputs).std().backward()
            assert_same_gradients(encoder.parameters(), serial.parameters())
        leaf = torch.ones(4, 1, requires_grad=True)
        squares = leaf.square()
        batches = [(each, squares[each]) for each in ids.split(2)] if instep.rank() else []
        instep.global_step(nn.Identity(), batches, torch.sum, root=1)
        return leaf.grad if leaf.grad is None else leaf.grad.flatten().tolist()

    assert run(job, 3) == [None, [2] * 4, [0] * 4]


def test_a_failure_reaches_every_rank_and_changes_nothing():
    def job():
        torch.manual_seed(0)
        encoder, head = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Linear(2, 1)
        encoder[0].weight.grad, head.weight.grad = torch.ones(2, 2), torch.ones(1, 2)
        parameters = [*encoder.parameters(), *head.parameters()]
        before = copy.deepcopy(([each.grad for each in parameters], encoder.state_dict()))
        ids, inputs = torch.arange(4) + 4 * instep.rank(), torch.randn(4, 2)
        good = {"batches": [(ids, inputs)] * 2, "head_loss": lambda e: head(e).sum(), "root": 1}

        def fail(*_):
            raise KeyError("on purpose")

        def on_pass(number, action):
            passes = iter(range(1, 9))
            return {"hook": lambda _, __, out: action(out) if next(passes) == number else None}

        def fail_in_backward(output):
            output.register_hook(fail)

        def broken_iterator():
            yield ids, inputs
            fail()

        for bad, error, message in [
            (on_pass(2, fail), KeyError, "on purpose"),
            (on_pass(4, fail), KeyError, "on purpose"),
            (on_pass(4, fail_in_backward), KeyError, "on purpose"),
            (on_pass(4, lambda out: out + 1), ValueError, "recompute=False"),
            (on_pass(2, lambda out: out[:1]), ValueError, "1 rows for a batch of 4 ids"),
            (on_pass(2, lambda out: out[:, :1]), ValueError, r"float32\[\*, 1\] for another"),
            (on_pass(1, lambda out: (out, 1)), TypeError, r"output\[1\] must be a tensor, not int"),
            (on_pass(1, lambda out: (out,)), ValueError, r"\[0\] float32\[\*, 2\] for one batch"),
            ({"batches": broken_iterator()}, KeyError, "on purpose"),
            ({"batches": [inputs]}, TypeError, r"pair \(ids, inputs\)"),
            ({"batches": [(ids / 2, inputs)]}, TypeError, "ids must be integers"),
            ({"head_loss": fail}, KeyError, "on purpose"),
            ({"head_loss": head}, ValueError, r"scalar, not torch.float32 of shape \[8, 1\]"),
            ({"head_loss": lambda e: 1.0}, TypeError, "not float"),
            ({"head_loss": lambda e: e.sum().detach()}, ValueError, "no_grad"),
            ({"head_loss": lambda e: (head(e).sum(), threading.Lock())}, TypeError, "pickle"),
            ({"head_loss": None}, TypeError, "head_loss must be callable"),
            ({"head": fail}, TypeError, "head must be a torch.nn.Module"),
        ]:
            arguments = {**good, **(bad if instep.rank() else {})}
            with (
                encoder.register_forward_hook(arguments.pop("hook", lambda *_: None)),
                pytest.raises(error if instep.rank() else instep.RemoteError, match=message),
            ):
                instep.global_step(encoder, **arguments)
            after = [each.grad for each in parameters], encoder.state_dict()
            torch.testing.assert_close(after, before, rtol=0, atol=0)
        with pytest.raises(ValueError, match="no rows"):
            instep.global_step(encoder, [], torch.sum)
        with pytest.raises(ValueError, match=r"1 is missing \(8\)"):
            instep.global_step(encoder, **good, expect=9)
        instep.global_step(encoder, **good, expect=8)
        assert encoder[1].bias.grad.abs().sum() > 0

    run(job, 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            {"encoder": nn.Linear(2, 3)},
            "'encoder.weight' is float32[2, 2] on rank 0, but float32[3",
        ),
        ({"encoder": nn.Linear(2, 2).requires_grad_(False)}, "but frozen float32[2, 2] on rank 2"),
        ({"head": nn.Linear(2, 1)}, "head=True"),
        ({"root": 1}, "root=1"),
    ],
)
def test_ranks_that_disagree(arguments, words):
    def job():
        usual = {"encoder": nn.Linear(2, 2), "batches": [], "head_loss": torch.sum}
        instep.global_step(**{**usual, **(arguments if instep.rank() == 2 else {})})

    for outcome in launch(job, 3):
        assert isinstance(outcome.error, instep.MismatchError), outcome.traceback
        assert words in str(outcome.error)
        assert outcome.error.ranks == [2]


def test_recomputing_holds_one_batchs_activations():
    class Wide(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).tanh()[:, :4]  # A view of all 4 MiB.

    def job():
        encoder = Wide(4, 4096)

        def growth(count, recompute):
            ids = (torch.arange(256 * count) * 2 + instep.rank()).split(256)
            before = reset_peak_memory()
            batches = ((each, torch.randn(256, 4)) for each in ids)
            instep.global_step(encoder, batches, torch.std, recompute=recompute)
            return (peak_memory() - before) / 2**20

        instep.global_step(encoder, [([0, 1], torch.randn(2, 4))], torch.std)
        return growth(4, True), growth(40, True), growth(40, False)

    for few, many, without in run(job, 2):
        assert many < 2 * few + 8  # Freed blocks of one more batch may wait in the heap.
        assert without > many + 100
