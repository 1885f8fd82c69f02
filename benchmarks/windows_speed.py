"""predict_windows beside MONAI's sliding_window_inference, on an MRI volume and a small U-Net.

python benchmarks/windows_speed.py [--scan FILE.nii.gz] [--turns N]
"""

import argparse
from pathlib import Path

import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet
from monai.transforms import LoadImage, ScaleIntensity
from torch import Tensor

import instep
from instep._cli import timing


def compare(model: UNet, volume: Tensor, turns: int, size: int, batch: int, mode: str) -> str:
    """MONAI runs on rank 0, while any other rank sleeps."""

    def theirs() -> Tensor | None:
        with torch.no_grad():
            if instep.rank() == 0:
                return sliding_window_inference(volume[None], size, batch, model, mode=mode)[0]
        return None

    def ours() -> Tensor | None:
        options = {"size": size, "batch_size": batch, "mode": mode, "progress": False}
        return dict(instep.predict_windows(model, [volume], **options)).get(0)

    expected, errors = theirs(), [0.0]

    def verify(_name: str, output: Tensor | None) -> None:
        if instep.rank() == 0:
            errors.append(float((output - expected).abs().max()))
            timing.require(errors[-1] <= 1e-5, f"it is {errors[-1]} from MONAI's")

    mine, monai = timing.interleaved({"ours": ours, "MONAI": theirs}, turns, verify=verify).values()
    return (
        f"{instep.world_size()} rank(s), windows of {size} in batches of {batch}, {mode}: "
        f"{timing.duration(mine)}, MONAI {timing.duration(monai)}; "
        f"{monai / mine:.2f} times as fast, and within {max(errors):.1e}"
    )


def on_each_rank(scan: Path, turns: int) -> list[str]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    volume = ScaleIntensity()(LoadImage(ensure_channel_first=True)(scan)).as_tensor().contiguous()
    model = UNet(3, 1, 2, (8, 16, 32), (2, 2), num_res_units=1).eval()
    settings = [(64, 1, "constant"), (64, 2, "gaussian"), (32, 4, "gaussian")]
    return [compare(model, volume, turns, *each) for each in settings]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scan", type=Path, default="/usr/share/mricron/templates/ch2.nii.gz")
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()
    for ranks in (1, 2):
        print(*instep.spawn(on_each_rank, ranks, args.scan, args.turns)[0], sep="\n")
