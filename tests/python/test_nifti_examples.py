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
@pytest.mark.slow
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


def ball_in_noise(folder, name, shape, affine):
    """The paths of a scan and of its mask."""
    axes = np.meshgrid(*(np.linspace(-1, 1, length) for length in shape), indexing="ij")
    mask = (axes[0] - 0.3) ** 2 + (axes[1] + 0.2) ** 2 + (axes[2] - 0.1) ** 2 < 0.4
    voxels = 500 * mask + np.random.default_rng(0).uniform(0, 200, shape)
    paths = folder / f"{name}.nii.gz", folder / f"{name}-mask.nii.gz"
    for path, data in zip(paths, (voxels, mask), strict=True):
        nibabel.Nifti1Image(data.astype(np.int16), np.array(affine, float)).to_filename(path)
    return paths


@pytest.mark.slow
def test_segmented_scans_have_their_own_affines_on_any_number_of_ranks(tmp_path):
    turned = [[0, 0, -3, 40], [1.5, 0, 0, -7], [0, -1, 0, 2], [0, 0, 0, 1]]
    pairs = [
        ball_in_noise(tmp_path, "plain", (30, 34, 26), np.diag([2, 2, 2, 1])),
        ball_in_noise(tmp_path, "turned", (44, 50, 21), turned),
    ]
    scans, masks = zip(*pairs, strict=True)
    options = [*scans, "--masks", *masks, "--train", *pairs[0], "--window", 16, "--epochs", 4]
    alone, shared = (
        example("predict_volumes.py", ranks, *options, "--out", tmp_path / str(ranks))
        for ranks in (1, 3)
    )
    assert re.findall(r"(?:loss|Dice) \S+", alone) == re.findall(r"(?:loss|Dice) \S+", shared)
    scores = []
    for scan, mask in pairs:
        written = [tmp_path / ranks / f"mask-{scan.name}" for ranks in "13"]
        assert written[0].read_bytes() == written[1].read_bytes()
        np.testing.assert_allclose(nibabel.load(written[1]).affine, nibabel.load(scan).affine)
        found, truth = (nibabel.load(path).get_fdata() for path in (written[1], mask))
        scores.append(2 * (found * truth).sum() / (found.sum() + truth.sum()))
        assert written[1].with_name(f"{written[1].name}.png").read_bytes().startswith(b"\x89PNG")
    assert min(scores) > 0.8
    assert f"mean Dice {np.mean(scores):.4f} over 2 scans" in shared
    more = [*scans, masks[0], "--masks", *masks, masks[0], *options[5:], "--out", tmp_path / "3"]
    again = example("predict_volumes.py", 2, *more)
    assert (shared.count(" wrote "), again.count(" wrote "), again.count("Dice")) == (2, 1, 4)
    assert "changed" not in again


@NEEDS_REAL
@pytest.mark.slow
def test_segmenting_debians_scans(tmp_path):
    output = example("predict_volumes.py", 2, "--epochs", 1, "--spacing", 4, "--out", tmp_path)
    assert "over 2 scans" in output
    for name in ("ch2.nii.gz", "inia19-t1-brain.nii.gz"):
        scan, mask = nibabel.load(TEMPLATES / name), nibabel.load(tmp_path / f"mask-{name}")
        assert mask.shape == scan.shape
        np.testing.assert_allclose(mask.affine, scan.affine)
