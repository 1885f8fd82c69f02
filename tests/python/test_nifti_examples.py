import contextlib
import io
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from harness import ROOT, run

nibabel = pytest.importorskip("nibabel")

TEMPLATES = Path("/usr/share/mricron/templates")
REAL = [TEMPLATES / "ch2bet.nii.gz", TEMPLATES / "JHU-WhiteMatter-labels-2mm.nii.gz"]
NEEDS_REAL = pytest.mark.skipif(not all(map(Path.exists, REAL)), reason="needs mricron-data")


def example(name, ranks, *args):
    """Runs the script as __main__ under a launcher's variables, and returns what it printed."""

    def job():
        script = ROOT / "examples" / name
        sys.argv = [str(word) for word in (script, *args)]
        sys.path.insert(0, str(script.parent))
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(script), run_name="__main__")
        return output.getvalue()

    return "".join(run(job, ranks, backend=None))


@pytest.mark.parametrize("files", [[], pytest.param(REAL, marks=NEEDS_REAL)], ids=["made", "real"])
def test_tiling_and_training_equal_one_process(tmp_path, files):
    def train(ranks, folder):
        options = ["--out", tmp_path / folder, "--epochs", 2, "--slice-step", 30 if files else 2]
        output = example("tile_and_train.py", ranks, *files, *options)
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
        return output.count(" cuts "), losses, torch.load(tmp_path / folder / "denoiser.pt")

    _, losses, weights = train(1, "alone")
    assert losses[1] < losses[0]
    for ranks, expected_cuts in ((3, len(files) or 5), (2, 0)):
        cuts, their_losses, their_weights = train(ranks, "shared")
        assert cuts == expected_cuts
        assert their_losses == pytest.approx(losses, abs=2e-6)
        torch.testing.assert_close(their_weights, weights)


@pytest.mark.parametrize("files", [[], pytest.param(REAL, marks=NEEDS_REAL)], ids=["made", "real"])
def test_predicted_volumes_are_identical_to_one_process(tmp_path, files):
    for ranks in (1, 3):
        example("predict_volumes.py", ranks, *files, "--out", tmp_path / str(ranks))
    sources = files or sorted((tmp_path / "1").glob("scan*"))
    assert len(sources) == len(list((tmp_path / "3").glob("edges-*"))) > 1
    for path in sources:
        alone, shared = (tmp_path / ranks / f"edges-{path.name}" for ranks in "13")
        assert shared.read_bytes() == alone.read_bytes()
        source, edges = nibabel.load(path), nibabel.load(shared)
        np.testing.assert_array_equal(edges.affine, source.affine)
        voxels = source.get_fdata(dtype=np.float32)
        padded = np.pad(voxels / voxels.max(), [(1, 1), (1, 1), (0, 0)])
        across, down = padded[:, 2:] - padded[:, :-2], padded[2:] - padded[:-2]
        sobel = np.hypot(
            across[:-2] + 2 * across[1:-1] + across[2:],
            down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:],
        )
        assert np.abs(edges.get_fdata(dtype=np.float32) - sobel).max() < 1e-5
