"""No call leaves a tensor to the garbage collector, which may not come before a GPU is full."""

import contextlib
import gc
import itertools

import pytest
import torch
from torch import nn

import instep
from harness import run
from instep import federated


def calls(folder):
    """Each takes a tensor, which its callback names."""
    torch.manual_seed(0)
    model, data = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), torch.randn(160, 8)
    convolution, folders = nn.Conv2d(1, 2, 1), map(str, itertools.count())
    steps = iter(instep.Steps(data, global_batch_size=16, micro_batch_size=4))

    def batches():
        return [(torch.arange(4) + 4 * instep.rank(), data[:4].clone())]

    def training(own):
        return lambda model, _: (model(data) * own).mean().backward() or len(data)

    return {
        "backward": lambda own: next(steps).backward(model, lambda x: (model(x) * own).mean()),
        "a first step": lambda own: next(
            iter(instep.Steps(data, global_batch_size=16, micro_batch_size=4))
        ).backward(model, lambda x: (model(x) * own).mean()),
        "global_step on a step": lambda own: instep.global_step(
            model, next(steps), lambda rows: (rows * own).mean()
        ),
        "global_step": lambda own: instep.global_step(
            model, batches(), lambda rows: (rows * own).mean()
        ),
        "Loader": lambda own: list(instep.Loader(data * own, global_batch_size=16)),
        "predict": lambda own: instep.predict(lambda x: model(x) * own, data, batch_size=8),
        "predict_windows": lambda own: list(
            instep.predict_windows(lambda x: convolution(x) * own, [data[None]], size=(8, 8))
        ),
        "prepare": lambda own: instep.prepare(
            range(3), lambda n: own * n, cache=folder / next(folders)
        )[0],
        "rounds": lambda own: list(federated.rounds(model, training(own), rounds=2, clients=3)),
        "asynchronous": lambda own: list(
            federated.asynchronous(model, training(own), updates=4, clients=3)
        ),
    }


def failing_calls():
    torch.manual_seed(0)
    model, data = nn.Linear(8, 8), torch.randn(160, 8)
    steps = iter(instep.Steps(data, global_batch_size=16, micro_batch_size=4))

    def forward(batch):
        activations = model(batch)
        raise torch.OutOfMemoryError(f"no room beside {activations.nbytes} bytes")

    def caught(call):
        def attempt(_):
            with contextlib.suppress(torch.OutOfMemoryError, instep.RemoteError):
                call()
                pytest.fail("it did not raise")

        return attempt

    return {
        "backward": caught(lambda: next(steps).backward(model, forward)),
        "an encoder": caught(lambda: instep.global_step(forward, next(steps), torch.sum)),
        "a head": caught(lambda: instep.global_step(model, next(steps), forward)),
        "predict": caught(lambda: instep.predict(forward, data, batch_size=8)),
        "predict_windows": caught(
            lambda: list(instep.predict_windows(forward, [data[None]], size=(8, 8)))
        ),
    }


def tensors_in_cycles(call):
    call(torch.ones(8))  # Imports leave cycles of their own.
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    call(torch.ones(8))
    gc.collect()
    gc.set_debug(0)
    count = sum(issubclass(type(each), (torch.Tensor, memoryview)) for each in gc.garbage)
    gc.garbage.clear()
    return count


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("fails", [False, True])
def test_a_call_frees_its_tensors_and_those_of_its_callback_at_once(ranks, fails, tmp_path):
    def job():
        chosen = failing_calls() if fails else calls(tmp_path)
        counts = {name: tensors_in_cycles(call) for name, call in chosen.items()}
        return {name: count for name, count in counts.items() if count}

    assert run(job, ranks) == [{}] * ranks


def test_a_message_between_sites_keeps_no_tensor_that_it_has_copied():
    wire = pytest.importorskip("instep.flower._wire")
    assert tensors_in_cycles(lambda own: wire.pack({"model": [own]}, "a reply")) == 0
