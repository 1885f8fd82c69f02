"""Trains one model twice with DDP, on instep and on Gloo, and compares accuracy and speed.

torchrun --nproc-per-node 2 examples/ddp_digits.py [--data FASHION_MNIST_FOLDER]
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import instep
from example_data import Split, digits, fashion_mnist


def train(data: Split, epochs: int, group: dist.ProcessGroup | None) -> tuple[float, float]:
    """Plain PyTorch. Returns the test accuracy and the median seconds per step."""
    train_x, train_y, test_x, test_y = data
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Linear(train_x.shape[1], 256),
        nn.ReLU(),
        nn.Linear(256, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )
    model = DistributedDataParallel(network, process_group=group)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    dataset = TensorDataset(train_x, train_y)
    sampler = DistributedSampler(dataset)
    seconds = []
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for inputs, labels in DataLoader(dataset, batch_size=32, sampler=sampler, drop_last=True):
            start = time.perf_counter()
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimiser.step()
            seconds.append(time.perf_counter() - start)
    with torch.no_grad():
        accuracy = (network(test_x).argmax(1) == test_y).float().mean().item()
    return accuracy, statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with Fashion-MNIST's files (default: digits)")
    parser.add_argument("--epochs", type=int, help="default: 20 on digits, 2 on Fashion-MNIST")
    arguments = parser.parse_args()
    data = fashion_mnist(arguments.data) if arguments.data else digits()
    epochs = arguments.epochs or (2 if arguments.data else 20)

    instep.init()
    for name, group in (("instep", None), ("gloo", dist.new_group(backend="gloo"))):
        accuracy, seconds = train(data, epochs, group)
        if instep.rank() == 0:
            print(f"{name:<6}  accuracy {accuracy:.1%}  {seconds * 1000:.2f} ms per step")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
