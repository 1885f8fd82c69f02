"""A step of Steps beside DDP's with the same micro-batches, and Loader beside torch's DataLoader.

    python benchmarks/steps_cost.py [--data FASHION_MNIST_FOLDER]

A step trains with Adam on 2 ranks of one thread, loading included. Micro-batches have 32 samples,
and DDP runs all but a rank's last under `no_sync`. The loaders make a shuffled pass over tensors in
memory, which draw no random numbers.
"""

import argparse
import contextlib
import copy
import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import instep
from instep._cli.bench import timing

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from example_data import fashion_mnist
from example_resnet import as_images, resnet

RANKS = 2


def mlp() -> nn.Module:
    hidden = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(1024, 10))


def tiny() -> nn.Module:
    """So little work that the cost of the call itself shows."""
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.BatchNorm1d(32), nn.Linear(32, 10))


def transformer() -> nn.Module:
    """Each row of the image is a token."""
    layers = (nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4))
    ends = nn.Flatten(), nn.Linear(28 * 128, 10)
    return nn.Sequential(nn.Flatten(1, 2), nn.Linear(28, 128), *layers, *ends)


def compare_steps(data: TensorDataset, make: Callable[[], nn.Module], size: int, count: int) -> str:
    """Both load their batches and run Adam inside the timed step."""
    torch.manual_seed(0)
    model = make()
    options = {"global_batch_size": count * size, "micro_batch_size": size, "drop_last": True}
    steps = itertools.chain.from_iterable(itertools.repeat(instep.Steps(data, **options)))
    optimizer = torch.optim.Adam(model.parameters())

    def with_steps() -> None:
        next(steps).backward(model, lambda batch: cross_entropy(model(batch[0]), batch[1]))
        optimizer.step()
        optimizer.zero_grad()

    def with_ddp(group: dist.ProcessGroup | None) -> Callable[[], None]:
        ddp = DistributedDataParallel(copy.deepcopy(model), process_group=group)
        optimizer, own = torch.optim.Adam(ddp.parameters()), count // RANKS
        loader = DataLoader(data, size, sampler=instep.ShardSampler(data), drop_last=True)
        batches = itertools.chain.from_iterable(itertools.repeat(loader))

        def step() -> None:
            for number, (images, labels) in enumerate(itertools.islice(batches, own), 1):
                with ddp.no_sync() if number < own else contextlib.nullcontext():
                    (cross_entropy(ddp(images), labels) / own).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    candidates = {
        "steps": with_steps,
        "instep": with_ddp(None),
        "gloo": with_ddp(timing.gloo_group()),
    }
    ours, on_instep, on_gloo = timing.interleaved(candidates, 12, burst=3).values()
    timing.require(all(each.isfinite().all() for each in model.parameters()), "weights diverged")
    return (
        f"{make.__name__}, {count} x {size}: {timing.duration(ours)}; "
        f"{ours / on_instep:.2f} times DDP on instep, {ours / on_gloo:.2f} times DDP on Gloo"
    )


def compare_loaders(data: TensorDataset, size: int) -> str:
    few = TensorDataset(*data[:6400])
    ours, theirs = (
        instep.Loader(few, global_batch_size=size, shuffle=True),
        DataLoader(few, size, True),
    )
    passes = {"ours": lambda: sum(1 for _ in ours), "theirs": lambda: sum(1 for _ in theirs)}
    loader, data_loader = timing.interleaved(passes, 40).values()
    return f"batches of {size}: Loader takes {loader / data_loader:.2f} times DataLoader's time"


def dataset(folder: Path) -> TensorDataset:
    pixels, labels, *_ = fashion_mnist(folder)
    return TensorDataset(as_images(pixels), labels)


def on_each_rank(folder: Path) -> list[str]:
    torch.set_num_threads(1)
    data = dataset(folder)
    shapes = [(32, 2), (32, 6), (32, 8)]
    return [
        compare_steps(data, make, *shape)
        for make in (resnet, transformer, mlp, tiny)
        for shape in shapes
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    folder = parser.parse_args().data
    print(*instep.spawn(on_each_rank, RANKS, folder)[0], sep="\n")
    torch.set_num_threads(1)
    whole = dataset(folder)
    print(*(compare_loaders(whole, size) for size in (8, 32, 128)), sep="\n")
