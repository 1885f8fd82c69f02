"""Trains a MONAI U-Net on patches of NIfTI scans, and segments a cohort of scans by windows.

    torchrun --nproc-per-node 2 examples/predict_volumes.py
    torchrun --nproc-per-node 2 examples/predict_volumes.py new.nii.gz ... [--masks mask.nii.gz ...]
        --train scan.nii.gz mask.nii.gz [--train ...]

A mask's foreground is whatever is not 0. Without files it learns to find the brain in two scans of
Debian's mricron-data. Each rank predicts, scores and writes its own scans, and the masks are
identical on any number of ranks. Training repeats exactly, so a restart segments only the rest.
"""

import argparse
import functools
import statistics
import zlib
from collections.abc import Iterator
from pathlib import Path

import nibabel
import torch
from matplotlib.figure import Figure
from monai import transforms
from monai.data import MetaTensor
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric, do_metric_reduction
from monai.networks.nets import UNet
from torch import Tensor, nn

import instep

TEMPLATES = Path("/usr/share/mricron/templates")
BRAINS = [
    [TEMPLATES / "ch2.nii.gz", TEMPLATES / "ch2bet.nii.gz"],
    [TEMPLATES / "inia19-t1-brain.nii.gz", TEMPLATES / "inia19-NeuroMaps.nii.gz"],
]
PATCHES_A_SCAN = 64

load = transforms.LoadImage(ensure_channel_first=True, dtype=torch.float32)


def to_model_grid(spacing: float) -> transforms.Compose:
    orient = transforms.Orientation("RAS", labels=("LR", "PA", "IS"))
    return transforms.Compose([orient, transforms.Spacing(spacing)])


def read_scan(path: Path) -> MetaTensor:
    scan = load(path)
    if scan.ndim != 4 or len(scan) != 1:
        raise ValueError(f"{path} is not one 3D volume")
    return (scan - scan.mean()) / scan.std().clamp(1e-12)


def read_mask(path: Path, scan: MetaTensor) -> MetaTensor:
    """On the scan's grid."""
    return transforms.ResampleToMatch("nearest", "zeros")(load(path) != 0, scan)


def cut_patches(pair: list[Path], spacing: float, window: int) -> Iterator[dict[str, MetaTensor]]:
    scan = to_model_grid(spacing)(read_scan(pair[0]))
    whole = {"image": scan, "label": read_mask(pair[1], scan)}
    crop = transforms.RandSpatialCropSamplesd(list(whole), window, PATCHES_A_SCAN)
    crop.set_random_state(int(torch.randint(1 << 31, ())))  # prepare() seeds torch by the source.
    yield from crop(transforms.SpatialPadd(list(whole), window)(whole))


def unet() -> nn.Module:
    return UNet(3, 1, 1, (8, 16, 32), (2, 2), num_res_units=2, norm="batch")


def train(model: nn.Module, patches: object, epochs: int, device: torch.device) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    dice = DiceCELoss(sigmoid=True, smooth_nr=100, smooth_dr=100)  # Some patches have no brain.
    steps = instep.Steps(patches, global_batch_size=8, micro_batch_size=2, shuffle=True)

    def loss_of(batch: dict[str, MetaTensor]) -> Tensor:
        image, label = (batch[key].as_tensor().to(device) for key in ("image", "label"))
        return dice(model(image), label)

    for epoch in range(epochs):
        losses = []
        for step in steps:
            losses.append(step.backward(model, loss_of))
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
        if instep.rank() == 0:
            print(f"epoch {epoch}: loss {statistics.mean(losses):.4f}")


def save(mask: MetaTensor, scan: Path, target: Path) -> None:
    """The mask, and a picture of the slice that holds most of it."""
    voxels = mask[0].numpy().astype("uint8")
    nibabel.Nifti1Image(voxels, mask.affine.numpy()).to_filename(target)
    plane, (width, height, _) = voxels.sum((0, 1)).argmax(), mask.pixdim.tolist()
    axes = Figure(layout="tight").subplots()
    axes.imshow(load(scan)[0, :, :, plane].T, "gray", origin="lower", aspect=height / width)
    axes.contour(voxels[:, :, plane].T, [0.5], colors="red")
    axes.set_title(f"{scan.name}, slice {plane}", parse_math=False)
    axes.figure.savefig(f"{target}.png")


def segment(
    case: tuple[Path, Path | None], model: nn.Module, args: argparse.Namespace
) -> dict[str, object]:
    """One scan from file to file, on the rank that takes it."""
    (scan, truth), device = case, next(model.parameters()).device
    grid = to_model_grid(args.spacing)
    ((_, probabilities),) = instep.predict_windows(
        lambda windows: model(windows.to(device)).sigmoid(),
        [grid(read_scan(scan))],
        model=model,
        size=args.window,
        overlap=0.5,
        mode="gaussian",
        batch_size=4,
    )
    mask = grid.inverse(probabilities) > 0.5  # On the grid of its file.
    save(mask, scan, target := args.out / f"mask-{scan.name}")
    print(f"rank {instep.rank()} wrote {target}\n", end="", flush=True)
    row = {"scan": scan, "mask": target, "checksum": zlib.crc32(target.read_bytes())}
    if truth:  # The metric's own aggregate() would miss other ranks' scans, and earlier runs'.
        row["dice"] = DiceMetric(ignore_empty=False)(mask[None], read_mask(truth, mask)[None])
    return row


def report(rows: instep.Prepared, args: argparse.Namespace) -> None:
    width = max(len(path.name) for path in args.files)
    for row in rows:
        line, mask = row["scan"].name.ljust(width), row["mask"]
        if args.masks:
            is_known = any(row["scan"].samefile(each) for each, _ in args.train)
            line += f"  Dice {row['dice'].item():.4f}" + " (trained on)" * is_known
        if not mask.exists() or zlib.crc32(mask.read_bytes()) != row["checksum"]:
            line += f"  {mask} has changed since; delete {rows.folder} to write all again"
        print(line)
    if args.masks:
        mean, _ = do_metric_reduction(torch.cat([row["dice"] for row in rows]), "mean")
        print(f"mean Dice {mean.item():.4f} over {len(rows)} scans")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path, help="to segment; default: those of --train")
    parser.add_argument("--masks", nargs="+", type=Path, help="one for each file, to report Dice")
    parser.add_argument("--train", nargs=2, type=Path, action="append", metavar=("SCAN", "MASK"))
    parser.add_argument("--out", type=Path, default=Path("predict_volumes"))
    parser.add_argument("--spacing", type=float, default=3, help="of the model's voxels, in mm")
    parser.add_argument("--window", type=int, default=32, help="in voxels; a multiple of 4")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()
    args.train = args.train or BRAINS
    if not args.files and not args.masks:
        args.files, args.masks = zip(*args.train, strict=True)
    if args.masks and len(args.masks) != len(args.files):
        parser.error("--masks needs one mask for each file")
    if len({path.name for path in args.files}) < len(args.files):
        parser.error("two files have the same name, so their outputs would too")
    if args.window < 8 or args.window % 4:
        parser.error("--window must be a multiple of 4, from 8 on")
    for path in (*args.files, *(args.masks or ()), *(path for pair in args.train for path in pair)):
        if not path.is_file():
            parser.error(f"{path} is missing" + " (it is in mricron-data)" * (args.train is BRAINS))
    return args


def main() -> None:
    args = arguments()
    instep.init()
    torch.set_num_threads(1)  # The same bits need the same number of threads.
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    cut = functools.partial(cut_patches, spacing=args.spacing, window=args.window)
    patches = instep.prepare(args.train, cut, cache=args.out / "patches")

    torch.manual_seed(0)
    model = unet().to(device)
    train(model, patches, args.epochs, device)

    cases = list(zip(args.files, args.masks or [None] * len(args.files), strict=True))
    rows = instep.prepare(cases, lambda case: segment(case, model, args), cache=args.out / "scores")
    if instep.rank() == 0:
        report(rows, args)


if __name__ == "__main__":
    main()
