"""What goes wrong only on a device: its memory, its threads, and models that move."""

import itertools
import os
import signal
import threading
import time
import types
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pack_sequence

import instep
import standin
from federated_kit import assert_close, copy_of, data_of, network, steps_of
from harness import expect, launch, run
from instep import federated
from instep._job import gpus

WITH_BACKEND = "cpu:instep,standin:standin"


def pretend_gpus(uuids, chosen=None):
    """init() then sees these GPUs, and takes the stand-in for NCCL. Returns the selection."""
    state = types.SimpleNamespace(current=chosen)
    gpus.KIND = gpus.BACKEND = "standin"
    dist.is_nccl_available = lambda: True
    torch.cuda.is_available = lambda: bool(uuids)
    torch.cuda.is_initialized = lambda: state.current is not None
    torch.cuda.device_count = lambda: len(uuids)
    torch.cuda.current_device = lambda: state.current
    torch.cuda.set_device = lambda index: setattr(state, "current", index)
    torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(uuid=uuids[index])
    return state


@pytest.mark.parametrize(
    ("visible", "chosen", "selected", "obstacle"),
    [
        (["ab", "ab"], [None, None], [0, 1], None),
        (["ab", "ab"], [0, 0], [0, 1], None),
        (["ab", "ab"], [1, 0], [1, 0], None),
        (["a", "b"], [None, None], [0, 0], None),
        (["a", "a"], [None, None], [0, 0], "shared by rank 0, rank 1"),
        (["ab", ""], [None, None], [0, None], "no GPU or no NCCL on rank 1"),
    ],
)
def test_init_chooses_gpus_and_backends_together(visible, chosen, selected, obstacle):
    def job():
        rank = instep.rank()
        state = pretend_gpus(visible[rank], chosen[rank])
        with warnings.catch_warnings(record=True) as caught:
            instep.init()
        assert (state.current, "standin:standin" in dist.get_backend_config()) == (
            selected[rank],
            not obstacle,
        )
        return [str(each.message) for each in caught if "NCCL" in str(each.message)]

    first, second = run(job, 2, backend=None, with_standin=True)
    assert not second and (obstacle in first[0] if obstacle else not first)


@pytest.mark.parametrize("guard", [False, True])
def test_after_init_a_barrier_awaits_the_device_and_its_watchdog_is_on(guard):
    def job():
        pretend_gpus("ab")
        instep.init(guard=guard)
        for group, asynchronous in ((None, False), (dist.new_group(), True)):
            standin.keep_busy(0.3)
            if work := dist.barrier(group, async_op=asynchronous):
                work.wait()
            assert standin.current_stream().query()
        return torch.ops.standin.timeout_of(dist.group.WORLD.boxed())

    assert run(job, 2, backend=None, with_standin=True) == [30 * 60 * 1000] * 2


def calls_on_the_device():
    rank, model = instep.rank(), nn.Linear(3, 2).to("standin")
    rows = torch.ones(2, 3).to("standin").requires_grad_()
    inputs, gradient = torch.ones(1, 3).to("standin"), torch.ones(4, 3).to("standin")

    def step():
        instep.global_step(model, [([rank], inputs)], torch.sum)
        model.zero_grad()

    return {
        "average": lambda: federated.average(model, 1),
        "global_step": step,
        "rows": lambda: torch.autograd.grad(instep.all_gather_rows(rows), rows, gradient),
    }


@pytest.mark.parametrize("name", ["average", "global_step", "rows"])
def test_a_rank_without_device_memory_leaves_nobody_in_the_backend(name):
    def job():
        call, is_short = calls_on_the_device()[name], instep.rank() == 1
        for allocations in itertools.count():
            outcome = "fine"
            standin.fail_allocation(allocations if is_short else -1)
            try:
                call()
            except instep.RemoteError:
                outcome = "told"
            except torch.OutOfMemoryError:
                outcome = "short"
            standin.fail_allocation(-1)
            if (outcomes := instep.all_gather(outcome)) == ["fine"] * 2:
                return allocations
            assert outcomes == ["told", "short"], allocations

    assert run(job, 2, backend=WITH_BACKEND)[0] > 1


def test_on_autograds_thread_an_error_has_its_line():
    def job():
        whole = instep.all_gather_rows(torch.ones(2).to("standin").requires_grad_())
        instep.barrier() if instep.rank() else take_gradients(whole)

    def take_gradients(whole):
        whole.sum().backward()

    outcomes = launch(job, 2, backend=WITH_BACKEND)
    expect(
        outcomes, instep.MismatchError, [1], "in take_gradients", "only rank 0 called backward()"
    )


def test_on_autograds_thread_ctrl_c_ends_a_wait():
    def job():
        whole = instep.all_gather_rows(torch.ones(2).to("standin").requires_grad_())
        store = dist.distributed_c10d._get_default_store()
        if instep.rank() == 1:
            store.wait(["over"])
            instep.barrier()
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            try:
                whole.sum().backward()
            finally:
                time.sleep(0.01)  # Where the main thread sees the signal itself.
        finally:
            store.set("over", "")

    pressed, other = launch(job, 2, backend=WITH_BACKEND, limit=20)
    assert isinstance(pressed.error, KeyboardInterrupt)
    expect([other], instep.PeerLostError, [0], "was interrupted")


class LikeCudnnDropout(nn.Module):
    """Draws from a generator of its own, which it seeds anew whenever the device's has been set."""

    def __init__(self):
        super().__init__()
        self.generator, self.seeded_at = torch.Generator(), None

    def forward(self, inputs):
        if self.seeded_at != standin.times_restored:
            self.generator.manual_seed(torch.randint(1 << 30, ()).item())
            self.seeded_at = standin.times_restored
        return inputs * torch.rand(inputs.shape, generator=self.generator).round().to(inputs.device)


@pytest.mark.parametrize("device", ["standin", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_rnn_dropout_is_replayed_with_its_own_masks(device):
    def job():
        if device == "cuda":
            encoder = nn.LSTM(16, 16, 2, dropout=0.5, batch_first=True)
            encoder.register_forward_hook(lambda _, __, output: output[0])
        else:
            encoder = nn.Sequential(nn.Linear(16, 16), LikeCudnnDropout())
        passes = []
        encoder.to(device).register_forward_hook(lambda *call: passes.append(call[2].tolist()))
        batches = [([id], torch.ones(1, 3, 16).to(device)) for id in range(3)]
        instep.global_step(encoder, batches, torch.sum)
        assert passes[:3] == passes[3:] and passes[0] != passes[1]

    run(job, 1, backend=None, with_standin=device == "standin")


def test_ddp_moves_a_packed_sequence_as_it_would_itself(rig):
    class Reader(nn.Linear):
        def forward(self, packed):
            assert packed.batch_sizes.is_cpu
            return super().forward(packed.data[:2])

    def job():
        encoder = DistributedDataParallel(Reader(3, 2).to(rig.device), device_ids=[0])
        packed = pack_sequence([torch.ones(2, 3), torch.ones(1, 3)])
        instep.global_step(encoder, [([0, 1], packed)], torch.sum)
        return encoder.module.bias.grad.tolist()

    assert run(job, 1, backend=rig.backend) == [[2, 2]]


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has no grad_dtype")
@pytest.mark.parametrize("grad_dtype", [torch.float32, None])
def test_gradients_keep_their_own_type_even_on_a_rank_without_batches(grad_dtype):
    def job():
        encoder = nn.Linear(1, 1).bfloat16()
        encoder.weight.grad_dtype = grad_dtype
        if grad_dtype is None:
            encoder.weight.register_post_accumulate_grad_hook(
                lambda leaf: setattr(leaf, "grad", leaf.grad.float())
            )
        inputs = torch.tensor([[[256.0]], [[1.0]], [[0.0]]]).bfloat16()[instep.rank()]
        batches = [([instep.rank()], inputs)] if instep.rank() < 2 else []
        instep.global_step(encoder, batches, torch.sum)
        return encoder.weight.grad.dtype, encoder.weight.grad.item(), encoder.bias.grad.dtype

    assert run(job, 3) == [(torch.float32, 257, torch.bfloat16)] * 3  # bfloat16 has no 257.


def test_a_root_without_batches_gets_the_embeddings_on_its_models_device():
    def job():
        device = f"standin:{1 - instep.rank()}"  # Not the root's current one.
        encoder, head = nn.Linear(2, 2).to(device), nn.Linear(2, 1).to(device)
        batches = [([0], torch.ones(1, 2).to(device))] if instep.rank() else None
        instep.global_step(encoder, batches, lambda rows: head(rows).sum(), head=head)
        return head.bias.grad.item()

    assert run(job, 2, backend=WITH_BACKEND) == [1, 1]


@pytest.mark.parametrize(
    "strategy", [lambda: federated.FedProx(0.5), federated.Scaffold], ids=["fedprox", "scaffold"]
)
def test_train_may_move_the_model(strategy, rig):
    def trained(device):
        def train(model, client):
            optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.02, foreach=False)
            x, y = (each.to(device) for each in data_of(client.id))
            for _ in range(steps_of(client.id)):
                optimizer.zero_grad()
                nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
            model.cpu()
            return len(x)

        model = network()
        list(federated.rounds(model, train, rounds=2, clients=3, strategy=strategy()))
        return copy_of(model)

    run(lambda: assert_close(trained(rig.device), trained("cpu")), 2, backend=rig.backend)


def test_once_for_each_host_gives_its_leaders_cpu_tensors_too(rig):
    def job():
        made = instep.once(lambda: [torch.full((2,), instep.rank()).to(rig.device)], per="host")
        return made[0].device.type, made[0].tolist()

    expected = [("cpu", [0, 0]), ("cpu", [1, 1]), ("cpu", [0, 0])]
    assert run(job, 3, backend=rig.backend, hosts=2) == expected
