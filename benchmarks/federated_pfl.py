"""instep and Apple's pfl in turns, on ranks that federated_speed.py starts with torchrun."""

import argparse
import json
import sys
from pathlib import Path

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNTrainHyperParams
from pfl.model.pytorch import PyTorchModel  # This also joins the ranks, on Gloo.
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism
from torch import nn

import federated_task as task
import instep
from federated_speed import with_instep
from instep._cli.bench.timing import interleaved

CLIP, NOISE = 0.3, 0.1  # Little noise, so that the accuracies compare.


def with_pfl(options: argparse.Namespace, private: bool) -> nn.Module:
    """pfl has its own loop of local training, which gets the settings of task.train."""
    model = task.new_model()
    model.loss = lambda x, y: nn.functional.cross_entropy(model(x), y)
    model.metrics = lambda x, y: {}
    clients = FederatedDataset(
        lambda client: Dataset(task.data_of(client, options.data)),
        get_user_sampler("random", list(range(task.CLIENTS))),
    )
    mechanisms = (
        [CentrallyAppliedPrivacyMechanism(GaussianMechanism(CLIP, NOISE))] if private else []
    )
    FederatedAveraging().run(
        NNAlgorithmParams(options.rounds, options.rounds, task.PER_ROUND, val_cohort_size=0),
        SimulatedBackend(clients, clients, mechanisms),
        PyTorchModel(model, torch.optim.SGD, torch.optim.SGD(model.parameters(), lr=1)),
        NNTrainHyperParams(task.BATCH, options.epochs, task.LEARNING_RATE),
        send_metrics_to_platform=False,
    )
    return model


def main(result: Path, options: argparse.Namespace) -> None:
    privacy, accuracies = instep.federated.Privacy(CLIP, NOISE, 1e-5, reveal=True), {}

    def measure(name: str, model: nn.Module) -> None:
        accuracies[name] = task.accuracy(model, options.data)

    candidates = {
        "instep": lambda: with_instep(options)[0],
        "pfl": lambda: with_pfl(options, private=False),
        "instep, private": lambda: with_instep(options, privacy)[0],
        "pfl, private": lambda: with_pfl(options, private=True),
    }
    seconds = interleaved(candidates, options.repeats, verify=measure)
    if instep.rank() == 0:
        result.write_text(json.dumps({name: (seconds[name], accuracies[name]) for name in seconds}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), argparse.Namespace(**json.loads(sys.argv[2])))
