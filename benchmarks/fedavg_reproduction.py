"""FedAvg on Fashion-MNIST, in the setting of Flower's NIID-Bench baseline.

    torchrun --nproc-per-node 2 benchmarks/fedavg_reproduction.py --checkpoint fedavg

The setting is Dirichlet 0.5, 10 clients, 50 rounds of 10 epochs, and a network with two
convolutions. As in that baseline, the best test accuracy of any round counts. A stopped run resumes
from its checkpoint.
"""

import argparse
import sys
from pathlib import Path

import torch
from torch import nn

import instep

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from example_data import fashion_mnist

PUBLISHED = 88.09
CLIENTS, EPOCHS, BATCH = 10, 10, 64


def network() -> nn.Module:
    # Pooling before the ReLU is the same function as after it, on a quarter of the numbers.
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    ).to(memory_format=torch.channels_last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--checkpoint", type=Path, required=True, help="a folder")
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    x, y, test_x, test_y = fashion_mnist(options.data)
    x, test_x = x.view(-1, 1, 28, 28), test_x.view(-1, 1, 28, 28)
    parts = instep.federated.partition(y, CLIENTS, alpha=0.5, seed=options.seed)
    parts.sort(key=len, reverse=True)  # The ranks finish together if the longest start first.

    def train(model: nn.Module, client: "instep.federated.Client") -> int:
        own = torch.tensor(parts[client.id])
        optimizer = torch.optim.SGD(
            model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-5, fused=True
        )
        for _ in range(EPOCHS):
            for batch in own[torch.randperm(len(own))].split(BATCH):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x.index_select(0, batch)), y[batch]).backward()
                optimizer.step()
        return len(own)

    torch.manual_seed(options.seed)
    model = network()
    history = options.checkpoint / "accuracy.txt"
    for round in instep.federated.rounds(
        model,
        train,
        rounds=options.rounds,
        clients=CLIENTS,
        seed=options.seed,
        checkpoint=options.checkpoint,
        progress=False,
    ):
        if instep.rank() == 0:
            with torch.no_grad():
                guesses = torch.cat([model(batch).argmax(1) for batch in test_x.split(500)])
            line = f"round {round.number} {100 * (guesses == test_y).double().mean():.2f}"
            print(line, flush=True)
            with history.open("a") as file:
                print(line, file=file)
    if instep.rank() == 0:
        accuracies = [float(line.split()[-1]) for line in history.read_text().splitlines()]
        print(
            f"best test accuracy {max(accuracies):.2f}%, last {accuracies[-1]:.2f}%; "
            f"published best {PUBLISHED}%"
        )


if __name__ == "__main__":
    main()
