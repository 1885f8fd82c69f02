"""Federated learning on non-iid data, with each rank as one client: in all three modes.

torchrun --nproc-per-node 4 examples/federated.py [--data FASHION_MNIST_FOLDER]
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

import instep
from example_data import digits, fashion_mnist
from instep import federated

BATCH = 32
Curve = list[tuple[float, float]]


class Experiment:
    """Every mode gets the same budget: `turns` turns of `steps` batches for each client."""

    def __init__(self, options: argparse.Namespace) -> None:
        x, y, self.test_x, self.test_y = fashion_mnist(options.data) if options.data else digits()
        parts = federated.partition(y, instep.world_size(), alpha=options.alpha, seed=options.seed)
        own = parts[instep.rank()]
        self.x, self.y = x[own], y[own]
        self.relative_size = len(own) * len(parts) / len(y)
        self.turns, self.steps, self.seed = options.turns, options.steps, options.seed

    def new_model(self) -> nn.Module:
        torch.manual_seed(self.seed + instep.rank())
        return nn.Sequential(nn.Linear(self.x.shape[1], 64), nn.ReLU(), nn.Linear(64, 10))

    def take_turn(
        self,
        model: nn.Module,
        turn: float,
        scale: float = 1,
        after_step: Callable[[], None] = lambda: None,
    ) -> int:
        # A falling rate keeps the last few updates from pulling the model towards their clients.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2 * scale * (1 - turn / self.turns))
        for batch in torch.randint(len(self.y), (self.steps, BATCH)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(self.x[batch]), self.y[batch]).backward()
            optimizer.step()
            after_step()
        return len(self.y)

    @torch.no_grad()
    def accuracy(self, model: nn.Module) -> float:
        return 100 * (model(self.test_x).argmax(1) == self.test_y).double().mean().item()

    # Each mode yields how many turns have passed, whenever `model` is worth measuring.

    def rounds(self, model: nn.Module) -> Iterator[float]:
        def train(model: nn.Module, client: federated.Client) -> int:
            return self.take_turn(model, client.round)

        for round in federated.rounds(model, train, rounds=self.turns, seed=self.seed):
            yield round.number + 1

    def asynchronous(self, model: nn.Module) -> Iterator[float]:
        def train(model: nn.Module, client: federated.Client) -> int:
            return self.take_turn(model, turn)

        clients, turn = instep.world_size(), 0.0
        for update in federated.asynchronous(model, train, updates=self.turns * clients):
            if update.number is not None:
                turn = (update.number + 1) / clients
                yield turn

    def gossip(self, model: nn.Module) -> Iterator[float]:
        gossip = federated.Gossip(model)
        for turn in range(self.turns):
            # Gossip counts the ranks alike, so larger steps stand in for a larger weight.
            self.take_turn(model, turn, self.relative_size, gossip.step)
            yield turn + 1
        gossip.finish()


def plot(curves: dict[str, Curve], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for mode, curve in curves.items():
        (line,) = axes.plot(*zip(*curve, strict=True), label=f"{mode}: {curve[-1][1]:.1f}%")
        axes.plot(*curve[-1], "o", color=line.get_color())
    axes.set(xlabel="turns of training per client", ylabel="test accuracy on rank 0 (%)")
    axes.legend(loc="lower right")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="Fashion-MNIST's folder (default: 8x8 digits)")
    parser.add_argument("--turns", type=int, default=60)
    parser.add_argument("--steps", type=int, default=25, help="batches in a turn")
    parser.add_argument("--alpha", type=float, default=0.5, help="lower is less iid")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("federated.png"))
    options = parser.parse_args()

    experiment = Experiment(options)
    curves: dict[str, Curve] = {}
    for mode in (experiment.rounds, experiment.asynchronous, experiment.gossip):
        model = experiment.new_model()
        # Every rank measures, so that rank 0 is not slower than the rest.
        curve = [(turn, experiment.accuracy(model)) for turn in mode(model)]
        curves[mode.__name__] = [*curve, (options.turns, experiment.accuracy(model))]
        if instep.rank() == 0:
            print(f"{mode.__name__}: test accuracy {experiment.accuracy(model):.1f}%", flush=True)
    if instep.rank() == 0:
        plot(curves, options.plot)
        print(f"wrote {options.plot}")


if __name__ == "__main__":
    main()
