"""Cuts NIfTI volumes into cached tiles on all ranks, then trains a denoiser on them with DDP.

    torchrun --nproc-per-node 2 examples/tile_and_train.py [scan.nii.gz ...]

Without files it generates small volumes. A second run finds the tiles in the cache, and the losses
are the same on any number of ranks.
"""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import example_scans
import instep


def cut_tiles(path: Path, tile: int, slice_step: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields (noisy, clean) for each tile that is not background, so their number is unknown."""
    print(f"rank {instep.rank()} cuts {path.name}\n", end="", flush=True)
    volume = torch.from_numpy(example_scans.read(path))
    if min(volume.shape[:2]) < tile:
        raise ValueError(f"{path} has slices smaller than the tile size {tile}")
    noise = np.random.default_rng(0)
    for plane in volume.unbind(2)[::slice_step]:
        for clean in plane.unfold(0, tile, tile).unfold(1, tile, tile).reshape(-1, 1, tile, tile):
            if clean.mean() > 0.1:
                yield (
                    clean + 0.1 * torch.from_numpy(noise.standard_normal(clean.shape, "f4")),
                    clean,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--out", type=Path, default=Path("tile_and_train"))
    parser.add_argument("--tile", type=int, default=16)
    parser.add_argument("--slice-step", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    instep.init()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    files = args.files or instep.once(lambda: example_scans.generate(args.out), per="host")
    cut = functools.partial(cut_tiles, tile=args.tile, slice_step=args.slice_step)
    tiles = instep.prepare(files, cut, cache=args.out / "cache")
    if len(tiles) == 0:
        raise SystemExit("these volumes hold nothing but background")

    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 1, 3, padding=1))
    model = DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    loader = instep.Loader(tiles, global_batch_size=32, shuffle=True)
    for epoch in range(args.epochs):
        total = 0.0
        for (noisy, clean), weight in loader:
            loss = nn.functional.mse_loss(model(noisy.to(device)), clean.to(device))
            optimizer.zero_grad()
            (loss * weight).backward()
            optimizer.step()
            if weight > 0:
                total += loss.item() * len(clean)
        mean = instep.combine(total) / len(tiles)
        if instep.rank() == 0:
            print(f"epoch {epoch}: {len(tiles)} tiles, {len(loader)} steps, loss {mean:.6f}")
    if instep.rank() == 0:
        torch.save(layers.state_dict(), args.out / "denoiser.pt")


if __name__ == "__main__":
    main()
