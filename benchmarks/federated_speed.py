"""FedAvg with 1,000 clients, 10 a round: instep, a serial loop, Flower and pfl.

    python benchmarks/federated_speed.py [--epochs N] [--flower PYTHON_WITH_FLWR_SIMULATION]
    python benchmarks/federated_speed.py --epochs 1 --pfl --repeats 7

The job is 100 rounds of a logistic regression on Fashion-MNIST. instep has 2 ranks, and each
process one thread. Start-up and loading the data are not timed for any of them.

instep, the serial loop and Flower run the same `train`. Flower runs once, after the others, on Ray.
pfl uses its own training loop, in turns with instep on the same ranks. With privacy both clip to
0.3 and add noise of 0.1 times that; instep draws 10 clients on average, and pfl exactly 10. For
--pfl, `pip install --ignore-requires-python pfl==0.6.0` beside instep.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

import federated_task as task
import instep
from instep._cli.bench.timing import Table, duration, interleaved, require

Result = tuple[float, float]  # Seconds and test accuracy.


def with_instep(
    options: argparse.Namespace, privacy: instep.federated.Privacy | None = None
) -> tuple[nn.Module, list[list[int]]]:
    model = task.new_model()
    rounds = instep.federated.rounds(
        model,
        lambda model, client: task.train(model, client.id, options.data, options.epochs),
        rounds=options.rounds,
        clients=task.CLIENTS,
        fraction=task.PER_ROUND / task.CLIENTS,
        privacy=privacy,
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


def result_of(command: list[Any], settings: dict[str, str], result: Path) -> Any:
    """Of a program that writes it to the file `result`."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **settings}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if not result.exists():
        raise SystemExit(f"a contender failed:\n{done.stderr[-4000:]}")
    return json.loads(result.read_text())


def against_pfl(options: argparse.Namespace) -> dict[str, Result]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", options.ranks]
    meeting = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    with tempfile.TemporaryDirectory() as folder:
        script, result = Path(__file__).with_name("federated_pfl.py"), Path(folder, "result.json")
        command = [*launcher, *meeting, script, result, json.dumps(vars(options))]
        return result_of(command, {"GLOO_SOCKET_IFNAME": "lo"}, result)


def with_flower(options: argparse.Namespace) -> Result:
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks cloud metadata servers where it is, even with its reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this keeps Ray on loopback.
        }
        script, result = Path(__file__).with_name("federated_flower.py"), Path(home, "result.json")
        arguments = [result, options.data, options.rounds, options.epochs, options.ranks]
        seconds, accuracy = result_of([options.flower, script, *arguments], settings, result)
    return seconds, accuracy


def show(results: dict[str, Result], options: argparse.Namespace) -> None:
    """instep's is the first."""
    own_seconds, own_accuracy = next(iter(results.values()))
    rows = []
    for name, (seconds, accuracy) in results.items():
        # The others choose other clients, so only the accuracy compares.
        require(abs(accuracy - own_accuracy) < 3, f"{name} has an accuracy of {accuracy:.1f}%")
        rows.append([name, duration(seconds), f"{seconds / own_seconds:.2f}", f"{accuracy:.1f}%"])
    title = f"{options.rounds} rounds of {task.PER_ROUND} clients, {options.epochs} local epochs"
    print(Table(title, ["", "time", "over instep's", "accuracy"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--flower", help="a Python that has flwr[simulation] and torch")
    parser.add_argument("--pfl", action="store_true", help="also pfl, with and without privacy")
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=5, help="of 60 samples, in batches of 10")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    results = instep.spawn(against_the_serial_loop, options.ranks, options)[0]
    if options.flower:
        results["Flower's simulation"] = with_flower(options)
    show(results, options)
    if options.pfl:
        results = against_pfl(options)
        for suffix in ("", ", private"):
            show({name + suffix: results[name + suffix] for name in ("instep", "pfl")}, options)


if __name__ == "__main__":
    main()
