"""Ranks whose data, passes or models differ in more than a length or a setting."""

import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset, get_worker_info, random_split

import instep
from harness import expect, launch, run


class Offset:
    def __init__(self, offset):
        self.offset = offset

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return {"noise": random.SystemRandom().random(), "label": index + self.offset}


DIFFERING = {
    "split": lambda rank: random_split(range(100), [60, 40], torch.manual_seed(rank))[0],
    "tensor": lambda rank: TensorDataset(torch.rand(100, 3, generator=torch.manual_seed(rank))),
    "array": lambda rank: np.arange(100)[:: 1 - 2 * rank].copy(),
    "files": lambda rank: sorted((f"scans/{at}.nii" for at in range(100)), reverse=bool(rank)),
    "computed": Offset,
}
USES = {
    "Loader": lambda data: instep.Loader(data, global_batch_size=4),
    "Steps": lambda data: instep.Steps(data, global_batch_size=4, micro_batch_size=2),
    "predict": lambda data: instep.predict(lambda _: [0], data, batch_size=1),
}


@pytest.mark.parametrize(
    ("kind", "use"),
    [*((kind, "Loader") for kind in DIFFERING), ("split", "Steps"), ("split", "predict")],
)
def test_other_data_of_the_same_length_is_named(kind, use):
    outcomes = launch(lambda: USES[use](DIFFERING[kind](instep.rank())), 2)
    expect(outcomes, instep.MismatchError, [1], f"{use}(): dataset[0]", "random_split")


class Harmless:
    """The same samples, with all that may rightly differ between ranks."""

    def __init__(self, needs_worker):
        self.process, self.needs_worker = os.getpid(), needs_worker
        self.paths = [f"/host{instep.rank()}/{at}.nii" for at in range(12)]
        self.cache, self.coin = {}, random.Random(instep.rank())
        self.rounding = 1 + 1e-6 * instep.rank()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        assert (get_worker_info() is not None) == self.needs_worker
        image = self.cache.setdefault(index, torch.arange(9.0) * index * self.rounding)
        flipped = image.flip(0) if self.coin.random() < 0.5 else image
        return self.paths[index], image + torch.rand(9), flipped, torch.nan


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}])
def test_caches_folders_rounding_and_private_generators_are_no_alarm(workers):
    def job():
        loader = instep.Loader(Harmless(bool(workers)), global_batch_size=4, **workers)
        return [sum(instep.combine(len(batch[0])) for batch, _ in loader) for _ in range(3)]

    assert run(job, 2) == [[12] * 3] * 2


def test_equal_datasets_are_compared_without_loading_a_sample():
    class Unloadable(list):
        def __getitems__(self, _):
            raise AssertionError

    run(lambda: len(instep.Loader(Unloadable(range(9)), global_batch_size=4)), 2)


class SecondEpochApart:
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        order = self.generator.sample(range(12), 12)
        self.generator.seed(instep.rank() + 1)
        return iter(order)


class OwnStream(IterableDataset):
    def __iter__(self):
        return iter(range(instep.rank(), 24, 2))


@pytest.mark.parametrize("backend", ["instep", "gloo"])
@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("whole pass", "rank 1: epoch 2, step 0"),
        ("set back", "rank 1: epoch 0, step 0"),
        ("sampler", "generator of its own"),
        ("stream", "generator of its own"),
        ("changed", "dataset[0] is not the same on rank 1"),
        ("grown", "rank 1: 13 samples"),
    ],
)
def test_each_pass_is_compared_once_its_loop_communicates(fault, text, backend):
    def job():
        data, odd = OwnStream() if fault == "stream" else list(range(12)), instep.rank()
        sampler = SecondEpochApart() if fault == "sampler" else None
        loader = instep.Loader(data, global_batch_size=4, sampler=sampler)
        for _ in range(2):
            for _ in loader:
                dist.all_reduce(torch.ones(1))
            if odd and fault == "set back":
                loader.set_epoch(0)
            if odd and fault == "whole pass":
                list(loader)
            if odd and fault == "changed":
                data.reverse()
            if odd and fault == "grown":
                data.append(0)

    expect(launch(job, 2, backend=backend), instep.MismatchError, [1], text)


@pytest.mark.parametrize("call", ["predict", "global_step"])
def test_replicas_with_other_weights_are_named_unless_rounding_explains_it(call):
    def job():
        torch.manual_seed(0)
        model, inputs = nn.Sequential(nn.Linear(3, 300), nn.Linear(300, 2)), torch.ones(2, 3)
        for passed, change in enumerate((1e-7, 1e-3)):
            model[1].weight.data *= 1 + change * instep.rank()
            try:
                if call == "predict":
                    instep.predict(model, inputs, batch_size=1)
                else:
                    instep.global_step(model, [([0, 1], inputs)], torch.sum)
            except instep.MismatchError:
                assert passed
                raise

    expect(launch(job, 2), instep.MismatchError, [1], "1.weight has other values on rank 1")


def test_validating_through_ddp_on_one_rank_gets_a_hint():
    def job():
        model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2)).eval()
        if instep.rank() == 0:
            with torch.no_grad():
                model(torch.ones(3, 2))
        dist.barrier()

    expect(launch(job, 2), instep.MismatchError, None, "if rank 0 called a DDP model", ".module")
