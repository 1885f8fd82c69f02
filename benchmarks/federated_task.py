"""The job that federated_speed.py gives to each contender: logistic regression on Fashion-MNIST."""

import functools
import sys
from pathlib import Path

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from example_data import fashion_mnist

CLIENTS, PER_ROUND, BATCH, LEARNING_RATE = 1000, 10, 10, 0.03

load = functools.cache(fashion_mnist)


def new_model() -> nn.Module:
    model = nn.Linear(28 * 28, 10)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def data_of(client: int, data: str) -> tuple[torch.Tensor, ...]:
    return tuple(whole[client::CLIENTS].contiguous() for whole in load(data)[:2])


def train(model: nn.Module, client: int, data: str, epochs: int) -> int:
    x, y = data_of(client, data)
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    for _ in range(epochs):
        for inputs, labels in zip(x.split(BATCH), y.split(BATCH), strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    return len(y)


@torch.no_grad()
def accuracy(model: nn.Module, data: str) -> float:
    x, y = load(data)[2:]
    return 100 * (model(x).argmax(1) == y).double().mean().item()
