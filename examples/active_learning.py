"""Active learning under DDP: a learning curve for each strategy, beside random selection.

    torchrun --nproc-per-node 2 examples/active_learning.py
    torchrun --nproc-per-node 2 examples/active_learning.py --data FASHION_MNIST_FOLDER --seeds 3
    torchrun --nproc-per-node 2 examples/active_learning.py --data FASHION_MNIST_FOLDER --label run

The data set's own labels stand in for a person's. With --label you give them yourself, in the page
that `instep label run` serves. There is no test set then, as in a real study: you first label a
random validation set, and the page draws the accuracy on it.
"""

import argparse
import math
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset, TensorDataset

import instep
from example_data import Split, digits, fashion_mnist

STRATEGIES = ["random", "least_confidence", "margin", "entropy", "coreset", "badge", "herding"]
GARMENTS = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"]
GARMENTS += ["Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]

Curves = dict[str, dict[int, list[float]]]  # Strategy, number of labels, each seed's accuracy.


def train(dataset: Dataset, pixels: int, epochs: int, seed: int) -> nn.Sequential:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(pixels, 128), nn.ReLU(), nn.Linear(128, 10))
    if not len(dataset):  # Herding also chooses the first labels.
        return model
    parallel = DistributedDataParallel(model)
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-3)
    loader = instep.Loader(dataset, global_batch_size=64, shuffle=True, seed=seed)
    for _ in range(epochs):
        for (inputs, labels), weight in loader:
            optimiser.zero_grad()
            (nn.functional.cross_entropy(parallel(inputs), labels) * weight).backward()
            optimiser.step()
    return model


def learning_curve(
    pool: Tensor, test: Dataset | None, args: argparse.Namespace, strategy: str, **settings: Any
) -> Iterator[tuple[int, float]]:
    """Yields the number of training labels and the accuracy in per cent, round by round."""
    first = "query" if strategy == "herding" else "random"
    settings |= {"budget": args.budget, "per_round": args.per_round, "validation": args.validation}
    for round in instep.active.Loop(pool, strategy=strategy, first=first, **settings):
        model = train(round.dataset, pool.shape[1], args.epochs, settings["seed"])
        if round.ids:
            # Not on a split of round.dataset: queries pick hard samples, so that scores too low.
            percent = accuracy(model, test or round.validation)
            round.log(accuracy=percent)
            yield len(round.ids), percent

        def logits_and_embeddings(batch: Tensor, model: nn.Sequential = model) -> tuple:
            hidden = model[:2](batch)
            # With so few labels, the pixels tell better than the network which images are alike.
            return model[2](hidden), batch if strategy == "herding" else hidden

        round.query(logits_and_embeddings, model=model, batch_size=1024)


def accuracy(model: nn.Module, labelled: Dataset) -> float:
    def is_right(batch: list[Tensor]) -> Tensor:
        return model(batch[0]).argmax(1) == batch[1]

    results = instep.predict(is_right, labelled, model=model, batch_size=1024, root=None)
    return 100 * results.float().mean().item()


def ask_a_person(data: Split, args: argparse.Namespace) -> None:
    pool, side = data[0], math.isqrt(data[0].shape[1])
    oracle = instep.active.CsvOracle(
        args.label,
        classes=GARMENTS if args.data else range(10),
        show=lambda id: pool[id].view(side, side),
    )
    settings = {"journal": args.label / "journal", "oracle": oracle, "wait": args.wait, "seed": 0}
    for labels, percent in learning_curve(pool, None, args, args.strategies[0], **settings):
        if instep.rank() == 0:
            print(f"With your {labels} labels: {percent:.1f}% of the validation set", flush=True)


def summary(accuracies: list[float]) -> str:
    spread = f" ± {statistics.stdev(accuracies):.1f}" if len(accuracies) > 1 else ""
    return f"{statistics.mean(accuracies):.1f}{spread}%"


def draw(curves: Curves, title: str, picture: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for strategy, curve in curves.items():
        style = {"color": "black", "linestyle": "--"} if strategy == "random" else {}
        means = [statistics.mean(each) for each in curve.values()]
        (line,) = axes.plot(list(curve), means, marker="o", markersize=4, label=strategy, **style)
        lowest, highest = ([pick(each) for each in curve.values()] for pick in (min, max))
        axes.fill_between(list(curve), lowest, highest, color=line.get_color(), alpha=0.1, lw=0)
    axes.set(title=title, xlabel="labels", ylabel="accuracy (%)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(picture, dpi=100)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="Fashion-MNIST's folder (default: 8x8 digits)")
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=["herding"])
    parser.add_argument("--seeds", type=int, default=1, help="runs per strategy")
    parser.add_argument("--per-round", type=int, help="default: 30, or 100 with --data alone")
    parser.add_argument("--budget", type=int, help="default: 150, or 1000 with --data alone")
    parser.add_argument("--epochs", type=int, help="default: 100, or 30 with --data alone")
    parser.add_argument("--validation", type=int, help="default: 0, or 30 with --label")
    parser.add_argument("--picture", type=Path, default=Path("learning_curve.png"))
    parser.add_argument("--label", type=Path, metavar="FOLDER", help="label them yourself, there")
    parser.add_argument(
        "--no-wait", dest="wait", action="store_false", help="with --label: end while you label"
    )
    args = parser.parse_args()
    is_large = args.data and not args.label
    args.per_round = args.per_round or (100 if is_large else 30)
    args.budget = args.budget or (1000 if is_large else 150)
    args.epochs = args.epochs or (30 if is_large else 100)
    args.validation = (30 if args.label else 0) if args.validation is None else args.validation
    if args.label and not args.validation:
        parser.error("--label needs a validation set")
    return args


def compare_strategies(data: Split, args: argparse.Namespace) -> None:
    def oracle(ids: list[int]) -> list[tuple[int, Tensor]]:
        return [(id, data[1][id]) for id in ids]

    test = None if args.validation else TensorDataset(*data[2:])
    curves: Curves = {strategy: {} for strategy in ["random", *args.strategies]}
    # A real run keeps its journal, and resumes from it. Only rank 0's folder is used.
    with tempfile.TemporaryDirectory() as journals:
        for strategy, curve in curves.items():
            for seed in range(args.seeds):
                journal = Path(journals, f"{strategy}-{seed}")
                settings = {"journal": journal, "oracle": oracle, "seed": seed}
                for labels, percent in learning_curve(data[0], test, args, strategy, **settings):
                    curve.setdefault(labels, []).append(percent)
            if instep.rank() == 0:
                points = (f"{labels}: {summary(each)}" for labels, each in curve.items())
                print(f"{strategy:<17}", "   ".join(points), flush=True)
    if instep.rank() == 0:
        seeds = f", mean and range of {args.seeds} seeds" if args.seeds > 1 else ""
        draw(curves, ("Fashion-MNIST" if args.data else "Digits") + seeds, args.picture)
        print(f"The learning curves are in {args.picture}")


def main() -> None:
    args = arguments()
    instep.init()
    data = fashion_mnist(args.data) if args.data else digits()
    (ask_a_person if args.label else compare_strategies)(data, args)


if __name__ == "__main__":
    main()
