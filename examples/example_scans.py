"""The NIfTI files that the examples work on: the user's own, or small generated ones."""

from pathlib import Path

import nibabel
import numpy as np


def generate(folder: Path, count: int = 5) -> list[Path]:
    """Bright ellipsoids in noise, each of another shape. Files that exist are left as they are."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"scan{number}.nii.gz" for number in range(count)]
    for number, path in enumerate(paths):
        if path.exists():
            continue
        shape = (48 + 16 * (number % 2), 48, 19 + 2 * number)
        axes = np.meshgrid(*(np.linspace(-1, 1, length) for length in shape), indexing="ij")
        inside = sum(axis**2 for axis in axes) < 0.8
        voxels = inside * (600 + 200 * np.sin(5 * axes[0]))
        voxels += np.random.default_rng(number).uniform(0, 20, shape)
        unfinished = path.with_name(f"unfinished-{path.name}")
        nibabel.Nifti1Image(voxels.astype(np.int16), np.diag([1, 1, 2.5, 1])).to_filename(
            unfinished
        )
        unfinished.replace(path)
    return paths


def read(path: Path) -> np.ndarray:
    """The voxels as float32, scaled so that the largest magnitude is 1."""
    voxels = np.nan_to_num(nibabel.load(path).get_fdata(dtype=np.float32))
    if voxels.ndim != 3:
        raise ValueError(f"{path} has the shape {voxels.shape}, which is not one 3D volume")
    return voxels / (np.abs(voxels).max() or np.float32(1))
