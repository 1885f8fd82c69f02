"""Personal heads against FedAvg, on each client's own test data.

torchrun --nproc-per-node 2 examples/federated_personal.py [--data FASHION_MNIST_FOLDER]
"""

import argparse
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

import instep
from example_data import digits, fashion_mnist
from instep import federated

CLIENTS, BATCH = 20, 32
Result = tuple[int, dict[str, torch.Tensor]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="Fashion-MNIST's folder (default: 8x8 digits)")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--steps", type=int, default=20, help="batches in a client's turn")
    options = parser.parse_args()

    x, y, test_x, test_y = fashion_mnist(options.data) if options.data else digits()
    parts, tests = federated.partition(y, CLIENTS, alpha=0.1, test_labels=test_y)
    parts = [torch.tensor(part) for part in parts]

    def train(model: nn.Module, client: federated.Client) -> Result:
        own, optimizer = parts[client.id], torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in own[torch.randint(len(own), (options.steps, BATCH))]:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x[batch]), y[batch])
            loss.backward()
            optimizer.step()
        return len(own), {"loss": loss}

    @torch.no_grad()
    def test(model: nn.Module, client: federated.Client) -> Result:
        own = tests[client.id]
        return len(own), {"accuracy": (model(test_x[own]).argmax(1) == test_y[own]).double().mean()}

    for name, local in (("FedAvg", []), ("personal heads", ["head.*"])):
        torch.manual_seed(0)
        layers = OrderedDict(body=nn.Linear(x.shape[1], 64), relu=nn.ReLU(), head=nn.Linear(64, 10))
        *_, last = federated.rounds(
            nn.Sequential(layers), train, rounds=options.rounds, clients=CLIENTS, local=local
        )
        accuracy = last.evaluate(test)["accuracy"]
        if instep.rank() == 0:
            print(f"{name}: test accuracy {accuracy:.1%}, training loss {last.metrics['loss']:.3f}")


if __name__ == "__main__":
    main()
