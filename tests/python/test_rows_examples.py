import contextlib
import io
import re
import runpy
import sys

import numpy as np
import pytest

from harness import ROOT, run


def example(name, *arguments):
    """Runs on a rank; returns what the example printed."""
    sys.argv = [name, *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return printed.getvalue()


def numbers_in(text):
    return [float(number) for number in re.findall(r"\d+\.\d+", text)]


def test_the_graph_head_learns_the_generated_graph():
    printed, silent = run(example, 2, "graph_head.py", "--epochs", 40, backend=None)
    assert numbers_in(printed)[0] > 60  # Chance is 25.
    assert not silent


@pytest.mark.slow
def test_the_graph_head_reads_a_file(tmp_path):
    labels = np.arange(8) % 2
    np.savez(
        tmp_path / "graph.npz",
        features=np.eye(2, dtype=np.uint8)[labels],
        labels=labels,
        edges=np.array([[node, node + 2] for node in range(6)]),
        train=np.arange(4),
        test=np.arange(4, 8),
    )
    arguments = "--data", tmp_path / "graph.npz", "--epochs", 40, "--seeds", 2
    assert "mean 100.0%" in run(example, 2, "graph_head.py", *arguments, backend=None)[0]


def test_contrastive_training_does_not_depend_on_the_ranks():
    alone, shared = (
        numbers_in(run(example, ranks, "contrastive.py", "--epochs", 2, backend=None)[0])
        for ranks in (1, 3)
    )
    assert shared == pytest.approx(alone, rel=0.01)
    assert shared[-1] > 80
