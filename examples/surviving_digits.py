"""Trains on scikit-learn's digits while rank 0 is killed, and ends with one process's checksum.

    instep run --ranks 3 examples/surviving_digits.py [--data FASHION_MNIST_FOLDER]

Half-way, rank 0 kills itself. The others go on, and its replacement joins them. In the end one rank
trains again by itself, for the comparison.
"""

import argparse
import os
import signal
import zlib

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import instep
from example_data import Split, digits, fashion_mnist


def train(data: Split, epochs: int, victim: int | None) -> str:
    train_x, train_y, test_x, test_y = data
    torch.manual_seed(0)
    hidden = nn.Linear(train_x.shape[1], 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.2)
    model = nn.Sequential(*hidden, nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters())
    dataset = torch.utils.data.TensorDataset(train_x, train_y)
    steps = instep.Steps(dataset, global_batch_size=96, micro_batch_size=16, shuffle=True)

    def loss(batch: list[Tensor]) -> tuple[Tensor, int]:
        if os.getpid() == victim and steps.epoch == epochs // 2:
            os.kill(victim, signal.SIGKILL)
        return cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])

    for _ in steps.epochs(epochs, {"model": model, "optimizer": optimizer}):
        for step in steps:
            step.backward(model, loss)
            optimizer.step()
            optimizer.zero_grad()

    scores = instep.predict(model, test_x, batch_size=100, root=None, progress=False)
    values = torch.cat([each.flatten().double() for each in model.state_dict().values()])
    accuracy = (scores.argmax(1) == test_y).double().mean()
    return f"accuracy {accuracy:.1%}, checksum {zlib.crc32(values.numpy()):08x}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with Fashion-MNIST's files (default: digits)")
    parser.add_argument("--epochs", type=int, help="default: 40 on digits, 2 on Fashion-MNIST")
    arguments = parser.parse_args()
    data = fashion_mnist(arguments.data) if arguments.data else digits()
    epochs = arguments.epochs or (2 if arguments.data else 40)

    instep.init()
    disturbed = train(data, epochs, victim=instep.once(os.getpid))
    alone = instep.once(lambda: train(data, epochs, victim=None))
    verdict = "the same" if disturbed == alone else "NOT the same"
    instep.once(lambda: print(f"with a kill: {disturbed}\none process: {alone}, {verdict}"))
    if disturbed != alone:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
