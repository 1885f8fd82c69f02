import re

from harness import torchrun


def test_the_example_learns_in_all_three_modes(tmp_path):
    plot = tmp_path / "accuracy.png"
    output = torchrun("examples/federated.py", 2, "--turns", 40, "--plot", plot)
    accuracies = dict(re.findall(r"(\w+): test accuracy ([\d.]+)%", output))
    assert list(accuracies) == ["rounds", "asynchronous", "gossip"]
    # Timing moves the last two by a few points.
    assert min(map(float, accuracies.values())) > 90
    assert plot.read_bytes().startswith(b"\x89PNG")
