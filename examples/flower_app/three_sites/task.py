"""All that the simulation and the sites share. Run this file to simulate the three sites.

python examples/flower_app/three_sites/task.py [ROUNDS]
"""

import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from instep import federated


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3))


def data_of(site: int, *, test: bool = False) -> tuple[Tensor, Tensor]:
    """A real site would read its own disk here. Each has its own inputs and names for classes."""
    rule = torch.randn(8, 3, generator=torch.Generator().manual_seed(100))
    x = torch.randn(400 + 200 * site, 8, generator=torch.Generator().manual_seed(2 * site + test))
    x += site / 4
    return x, ((x @ rule).argmax(1) + site) % 3


def train(model: nn.Module, client: federated.Client) -> tuple[int, dict[str, Tensor]]:
    x, y = data_of(client.id)
    turns = client.state["turns"] = client.state.get("turns", 0) + 1
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3 / turns**0.5)
    for batch in torch.randperm(len(y)).split(20):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(x[batch]), y[batch])).backward()
        optimizer.step()
    return len(y), {"loss": loss}


def evaluate(model: nn.Module, client: federated.Client) -> tuple[int, dict[str, Any]]:
    x, y = data_of(client.id, test=True)
    accuracy = (model(x).argmax(1) == y).double().mean()
    return len(y), {"accuracy": accuracy, "turns": client.state.get("turns", 0)}


def run(train: Any, rounds: int, checkpoint: Path | None = None) -> Iterator[str]:
    """`train` is the function above, or the sites that have it. Yields lines to print."""
    model, strategy = make_model(), federated.Scaffold()
    done = federated.rounds(
        model,
        train,
        rounds=rounds,
        clients=3,
        strategy=strategy,
        local=["3.*"],
        checkpoint=checkpoint,
    )
    for round in done:
        yield f"round {round.number}: loss {round.metrics['loss']:.4f}"
    for site, metrics in done.evaluate(evaluate, each=True).items():
        yield f"site {site}: accuracy {metrics['accuracy']:.1%} after {metrics['turns']:.0f} turns"
    bits = repr([each.tolist() for each in model.parameters()])
    yield f"model {hashlib.sha256(bits.encode()).hexdigest()[:16]}"


if __name__ == "__main__":
    for line in run(train, int(sys.argv[1]) if sys.argv[1:] else 5):
        print(line)
