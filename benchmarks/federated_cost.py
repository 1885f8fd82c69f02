"""What federated learning costs beside the clients' training, in CPU time of one process.

    python benchmarks/federated_cost.py [--clients 200] [--repeats 2]

A federation that is 10 times as large gets 10 times the turns, so 10 times the time is ideal.
An empty turn is that of a `train` which does nothing, in a round of 10, on 11.5 million
parameters. It includes its part of the round's own work.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
from torch import nn

from instep import federated


def step(model: nn.Module, client: federated.Client) -> int:
    model(torch.randn(10, 784)).square().mean().backward()
    client.correct_gradients()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.01 * parameter.grad
    return 10


def scaffold(clients: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = {"strategy": federated.Scaffold(), "checkpoint": folder, "progress": False}
        options |= {"rounds": clients // 10, "clients": clients, "fraction": 10 / clients}
        list(federated.rounds(nn.Linear(784, 10), step, **options))


def latest(clients: int) -> None:
    options = {"clients": clients, "strategy": federated.Latest(), "progress": False}
    list(federated.asynchronous(nn.Linear(784, 10), step, updates=2 * clients, **options))


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=200, help="of the smaller federation")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)

    for name, run in {"SCAFFOLD with a checkpoint": scaffold, "Latest": latest}.items():
        run(10)
        small = large = 0.0
        for _ in range(options.repeats):  # In turns, and for as long, so that both see one load.
            small += sum(seconds(functools.partial(run, options.clients)) for _ in range(10)) / 10
            large += seconds(functools.partial(run, 10 * options.clients))
        print(f"{name}: {large / small:.1f} times as long at 10 times the size")

    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(11)))
    rounds = federated.rounds(model, lambda *_: 600, rounds=1000, clients=10, progress=False)
    next(rounds)
    turn = statistics.median(seconds(lambda: next(rounds)) for _ in range(5)) / 10
    source, target = torch.ones(11_500_000), torch.zeros(11_500_000)
    copy = statistics.median(seconds(lambda: target.copy_(source)) for _ in range(5))
    print(f"An empty turn: {1000 * turn:.0f} ms, or {turn / copy:.1f} copies of the model")


if __name__ == "__main__":
    main()
