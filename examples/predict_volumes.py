"""Predicts NIfTI volumes slice by slice on all ranks, and writes each as soon as it is whole.

    torchrun --nproc-per-node 2 examples/predict_volumes.py [scan.nii.gz ...]

Without files it generates small volumes. The files that it writes are identical on any number of
ranks. The model is a fixed edge detector; put your own in its place.
"""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path

import nibabel
import torch
from torch import Tensor, nn

import example_scans
import instep


class Edges(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sobel = torch.tensor([1.0, 2.0, 1.0]).outer(torch.tensor([-1.0, 0.0, 1.0]))
        self.register_buffer("kernels", torch.stack([sobel, sobel.t()])[:, None])

    def forward(self, planes: Tensor) -> Tensor:
        return nn.functional.conv2d(planes, self.kernels, padding=1).square().sum(1).sqrt()


def predicted_slices(sizes: dict[Path, int]) -> Iterator[tuple[Path, int, Tensor]]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = Edges().to(device).eval()
    slices = [(path, index) for path, size in sizes.items() for index in range(size)]
    read = functools.lru_cache(1)(example_scans.read)  # A rank's slices are consecutive.
    for number in instep.ShardSampler(slices):
        path, index = slices[number]
        plane = torch.tensor(read(path)[:, :, index], device=device)
        with torch.no_grad():
            prediction = model(plane[None, None])[0]
        yield path, index, prediction


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--out", type=Path, default=Path("predict_volumes"))
    args = parser.parse_args()
    if len({path.name for path in args.files}) < len(args.files):
        parser.error("two files have the same name, so their outputs would too")

    files = args.files or instep.once(lambda: example_scans.generate(args.out), per="host")
    sizes = {path: nibabel.load(path).shape[2] for path in files}
    args.out.mkdir(parents=True, exist_ok=True)
    for path, volume in instep.assemble(predicted_slices(sizes), sizes=sizes):
        source, target = nibabel.load(path), args.out / f"edges-{path.name}"
        voxels = volume.movedim(0, 2).numpy()
        image = nibabel.Nifti1Image(voxels, source.affine, source.header, dtype=voxels.dtype)
        image.to_filename(target)
        print(f"wrote {target} {image.shape}")


if __name__ == "__main__":
    main()
