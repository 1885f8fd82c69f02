import re

import pytest

from harness import torchrun


def accuracies_of(example, *arguments):
    output = torchrun(f"examples/{example}.py", 2, *arguments)
    return {name: float(x) for name, x in re.findall(r"(.+): test accuracy ([\d.]+)%", output)}


@pytest.mark.slow
def test_the_example_shows_each_case(tmp_path):
    plot = tmp_path / "accuracy.png"
    found = accuracies_of("federated", "--turns", 40, "--cases", "modes", "--plot", plot)
    # Timing moves the last two by a few points.
    assert min(found[f"modes, {mode}"] for mode in ("rounds", "asynchronous", "gossip")) > 90
    cases = ["--cases", "slow", "bad", "private"]
    found = accuracies_of("federated", "--turns", 12, "--pace", 0.005, *cases, "--plot", plot)
    assert found["slow, Latest"] > found["slow, rounds"] - 15
    assert found["bad, FedAvg()"] + 30 < found["bad, Median()"] > found["bad, no bad client"] - 10
    assert found["private, noise 0.7"] > 25
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_personal_heads_beat_fedavg():
    found = accuracies_of("federated_personal", "--rounds", 8, "--steps", 8)
    assert found["personal heads"] > found["FedAvg"] + 5
