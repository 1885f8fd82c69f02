"""Federated learning: the three modes, and slow, bad and private clients.

torchrun --nproc-per-node 3 examples/federated.py [--data FASHION_MNIST_FOLDER] [--cases slow bad]
"""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import instep
from example_data import digits, fashion_mnist
from instep import federated

BATCH = 32
SHORT_TURN = 5  # Batches.
SLOWDOWN = 10
Curve = list[tuple[float, float]]
Run = Callable[[nn.Module], Iterator[float]]
"""Trains the model, and yields how many turns have passed whenever it is worth measuring."""


class Case:
    """A subclass has the `runs()` to compare, and its docstring is their plot's title."""

    def __init__(self, options: argparse.Namespace, data: tuple[Tensor, ...]) -> None:
        self.x, self.y, self.test_x, self.test_y = data
        self.options, self.turns, self.seed = options, options.turns, options.seed
        self.note = ""

    def split(self, clients: int, alpha: float = 0.5) -> list[Tensor]:
        parts = federated.partition(
            self.y, clients, alpha=self.options.alpha or alpha, seed=self.seed
        )
        return [torch.tensor(part) for part in parts]

    def take_turn(
        self,
        model: nn.Module,
        own: Tensor,
        steps: int = SHORT_TURN,
        lr: float = 0.1,
        after_step: Callable[[], None] = lambda: None,
    ) -> int:
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        for batch in own[torch.randint(len(own), (steps, BATCH))]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(self.x[batch]), self.y[batch]).backward()
            optimizer.step()
            after_step()
        return len(own)

    def in_rounds(self, train: Callable[..., int], **options: object) -> Run:
        def run(model: nn.Module) -> Iterator[float]:
            for round in federated.rounds(
                model, train, rounds=self.turns, seed=self.seed, **options
            ):
                yield round.number + 1
            if round.epsilon is not None:
                self.note = f", epsilon {round.epsilon:.1f}"

        return run

    def at_own_pace(self, train: Callable[..., int], per_turn: int, **options: object) -> Run:
        def run(model: nn.Module) -> Iterator[float]:
            self.turn, updates = 0, self.turns * per_turn
            for update in federated.asynchronous(model, train, updates=updates, **options):
                if update.number is not None and update.number // per_turn > self.turn:
                    self.turn = update.number // per_turn
                    yield self.turn

        return run

    @torch.no_grad()
    def accuracy(self, model: nn.Module, among: Tensor | slice = slice(None)) -> float:
        is_right = model(self.test_x[among]).argmax(1) == self.test_y[among]
        return 100 * is_right.double().mean().item()

    def summary(self, model: nn.Module) -> str:
        return f"{self.accuracy(model):.1f}%{self.note}"

    def measure(self, run: Run) -> tuple[Curve, str]:
        torch.manual_seed(self.seed + instep.rank())
        model = nn.Sequential(nn.Linear(self.x.shape[1], 64), nn.ReLU(), nn.Linear(64, 10))
        curve, self.note = [], ""
        for turn in run(model):  # Every rank measures, so that rank 0 is not slower than the rest.
            curve.append((turn, self.accuracy(model)))
            if parameters_to_vector(model.parameters()).abs().max() > 1e6:
                self.note = f", diverged in turn {turn}"  # The next rounds would be all NaN.
                break
        return [*curve, (self.turns, self.accuracy(model))], self.summary(model)


class Modes(Case):
    """Each rank is a client"""

    def runs(self) -> dict[str, Run]:
        self.own = self.split(instep.world_size())[instep.rank()]
        return {
            "rounds": self.in_rounds(lambda model, client: self.train(model, client.round)),
            "asynchronous": self.at_own_pace(
                lambda model, _: self.train(model, self.turn), instep.world_size()
            ),
            "gossip": self.gossip,
        }

    def train(self, model: nn.Module, turn: int, **options: Callable[[], None]) -> int:
        # A falling rate keeps the last few updates from pulling the model towards their clients.
        lr = 0.2 * (1 - turn / self.turns)
        return self.take_turn(model, self.own, self.options.steps, lr, **options)

    def gossip(self, model: nn.Module) -> Iterator[float]:
        gossip = federated.Gossip(model, samples=len(self.own))
        for turn in range(self.turns):
            self.train(model, turn, after_step=gossip.step)
            yield turn + 1
        gossip.finish()


class Slow(Case):
    """Ranks with disjoint classes; the last is 10 times slower"""

    def runs(self) -> dict[str, Run]:
        self.slowest = instep.world_size() - 1
        self.own = (self.y % instep.world_size() == instep.rank()).nonzero().flatten()
        per_turn = SLOWDOWN * self.slowest + 1  # So all runs take about the same time.
        return {
            "rounds": self.in_rounds(self.train),
            "FedBuff": self.at_own_pace(self.train, per_turn, strategy=federated.FedBuff()),
            "Latest": self.at_own_pace(self.train, per_turn),
        }

    def train(self, model: nn.Module, client: federated.Client) -> int:
        end = time.monotonic() + self.options.pace * (SLOWDOWN if client.id == self.slowest else 1)
        weight = self.take_turn(model, self.own, lr=0.05)
        time.sleep(max(0, end - time.monotonic()))
        return weight

    def summary(self, model: nn.Module) -> str:
        among = self.test_y % instep.world_size() == self.slowest
        return f"{super().summary(model)}, {self.accuracy(model, among):.1f}% on the slow classes"


class Bad(Case):
    """One of 20 clients sends -50 times its change"""

    def runs(self) -> dict[str, Run]:
        self.parts = self.split(20, alpha=100)  # The robust means need honest clients that agree.
        strategies = [
            federated.FedAvg(),
            federated.Median(),
            federated.TrimmedMean(0.2),
            federated.Krum(1),
            federated.Krum(1, keep=3),
        ]
        attacked = {str(s): self.in_rounds(self.attack, clients=20, strategy=s) for s in strategies}
        return {"no bad client": self.in_rounds(self.train, clients=20), **attacked}

    def train(self, model: nn.Module, client: federated.Client) -> int:
        return self.take_turn(model, self.parts[client.id])

    def attack(self, model: nn.Module, client: federated.Client) -> int:
        start = parameters_to_vector(model.parameters()).detach()
        weight = self.train(model, client)
        if client.id == 0:
            change = parameters_to_vector(model.parameters()).detach() - start
            vector_to_parameters(start - 50 * change, model.parameters())
        return weight


class Private(Case):
    """Client-level privacy, with about 50 clients a round"""

    def runs(self) -> dict[str, Run]:
        self.parts = self.split(min(2000, len(self.y) // 3))
        options = {"clients": len(self.parts), "fraction": 50 / len(self.parts)}
        runs = {"no privacy": self.in_rounds(self.train, **options)}
        for noise in (0.7, 1.5):
            privacy = federated.Privacy(clip=0.5, noise=noise, delta=1e-5, seed=self.seed)
            runs[f"noise {noise}"] = self.in_rounds(self.train, privacy=privacy, **options)
        return runs

    def train(self, model: nn.Module, client: federated.Client) -> int:
        return self.take_turn(model, self.parts[client.id], steps=2, lr=0.2)


CASES = {"modes": Modes, "slow": Slow, "bad": Bad, "private": Private}


def plot(panels: dict[str, dict[str, Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    rows, columns = (len(panels) + 1) // 2, min(len(panels), 2)
    figure = Figure(figsize=(6 * columns, 3.7 * rows), layout="constrained")
    for place, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for label, curve in curves.items():
            (line,) = axes.plot(*zip(*curve, strict=True), label=label)
            axes.plot(*curve[-1], "o", color=line.get_color())
        axes.set(title=title, xlabel="turns", ylabel="test accuracy (%)", ylim=(0, 100))
        axes.legend(loc="lower right", fontsize="small")
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="Fashion-MNIST's folder (default: 8x8 digits)")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--turns", type=int, default=60)
    parser.add_argument("--steps", type=int, default=25, help="batches in a turn of the modes")
    parser.add_argument("--pace", type=float, default=0.02, help="seconds of a fast client's turn")
    parser.add_argument("--alpha", type=float, help="lower is less iid (default: 0.5; bad: 100)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("federated.png"))
    options = parser.parse_args()

    data = fashion_mnist(options.data) if options.data else digits()
    panels: dict[str, dict[str, Curve]] = {}
    for kind in options.cases:
        case = CASES[kind](options, data)
        curves = panels[case.__doc__] = {}
        for name, run in case.runs().items():
            curve, summary = case.measure(run)
            curves[f"{name}: {summary}"] = curve
            if instep.rank() == 0:
                print(f"{kind}, {name}: test accuracy {summary}", flush=True)
    if instep.rank() == 0:
        plot(panels, options.plot)
        print(f"wrote {options.plot}")


if __name__ == "__main__":
    main()
