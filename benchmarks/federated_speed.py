"""FedAvg with 1,000 clients, 10 a round: instep, a serial loop and Flower, with the same `train`.

    python benchmarks/federated_speed.py [--flower PYTHON_WITH_FLWR_SIMULATION]

Each process has one thread. Start-up and loading the data are not timed for any of them.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import nn

import federated_task as task
import instep
from instep._cli.bench.timing import Table, duration, interleaved, require

Result = tuple[float, float]  # Seconds and test accuracy.


def with_instep(options: argparse.Namespace) -> tuple[nn.Module, list[list[int]]]:
    model = task.new_model()
    rounds = instep.federated.rounds(
        model,
        lambda model, client: task.train(model, client.id, options.data, options.epochs),
        rounds=options.rounds,
        clients=task.CLIENTS,
        fraction=task.PER_ROUND / task.CLIENTS,
        progress=False,
    )
    return model, [round.clients for round in rounds]


def serially(options: argparse.Namespace, choices: list[list[int]]) -> nn.Module:
    model, local = task.new_model(), task.new_model()
    for chosen in choices:
        sums, total = [torch.zeros_like(each) for each in model.parameters()], 0
        for client in chosen:
            local.load_state_dict(model.state_dict())
            weight = task.train(local, client, options.data, options.epochs)
            for partial, trained in zip(sums, local.parameters(), strict=True):
                partial.add_(trained.detach(), alpha=weight)
            total += weight
        for parameter, partial in zip(model.parameters(), sums, strict=True):
            parameter.data.copy_(partial / total)
    return model


def against_the_serial_loop(options: argparse.Namespace) -> dict[str, Result]:
    torch.set_num_threads(1)
    expected, choices = with_instep(options)
    accuracies = {}

    def verify(name: str, model: nn.Module | None) -> None:
        if model is not None:
            require(torch.allclose(model.weight, expected.weight, atol=1e-4), f"{name}'s model")
            accuracies[name] = task.accuracy(model, options.data)

    candidates = {
        f"instep, {options.ranks} ranks": lambda: with_instep(options)[0],
        "serial loop": lambda: serially(options, choices) if instep.rank() == 0 else None,
    }
    seconds = interleaved(candidates, options.repeats, verify=verify)
    return {name: (seconds[name], accuracy) for name, accuracy in accuracies.items()}


def with_flower(options: argparse.Namespace) -> Result:
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks cloud metadata servers where it is, even with its reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "OMP_NUM_THREADS": "1",
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this keeps Ray on loopback.
        }
        script, result = Path(__file__).with_name("federated_flower.py"), Path(home, "result.json")
        arguments = [result, options.data, options.rounds, options.epochs, options.ranks]
        done = subprocess.run(
            [options.flower, script, *map(str, arguments)],
            env={**os.environ, **settings},
            capture_output=True,
            text=True,
        )
        if not result.exists():
            raise SystemExit(f"Flower failed:\n{done.stderr[-4000:]}")
        seconds, accuracy = json.loads(result.read_text())
    return seconds, accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--flower", help="a Python that has flwr[simulation] and torch")
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=5, help="of 60 samples, in batches of 10")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    results = instep.spawn(against_the_serial_loop, options.ranks, options)[0]
    own_seconds, own_accuracy = next(iter(results.values()))
    if options.flower:
        results["Flower's simulation"] = _, accuracy = with_flower(options)
        # It chooses other clients, so only the accuracy compares.
        require(abs(accuracy - own_accuracy) < 3, f"Flower's accuracy of {accuracy:.1f}%")
    rows = [
        [name, duration(seconds), f"{seconds / own_seconds:.2f}", f"{accuracy:.1f}%"]
        for name, (seconds, accuracy) in results.items()
    ]
    title = f"{options.rounds} rounds of {task.PER_ROUND} clients, {options.epochs} local epochs"
    print(Table(title, ["", "time", "over instep's", "accuracy"], rows))


if __name__ == "__main__":
    main()
