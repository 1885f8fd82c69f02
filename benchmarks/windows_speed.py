"""predict_windows beside MONAI's sliding_window_inference, on an MRI volume and a small U-Net.

    python benchmarks/windows_speed.py [--scan FILE.nii.gz] [--turns N]

The default scan is a head of 181 x 217 x 181 voxels from Debian's mricron-data. The U-Net has 8, 16
and 32 channels, and the overlap is 0.25. MONAI runs in one process, and every process has one
thread. The model's own time moves by a tenth between runs, which is more than the two differ by on
one rank, so the time outside the model is printed too.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet
from monai.transforms import LoadImage, ScaleIntensity
from torch import Tensor

import instep
from instep._cli.bench import timing


def compare(model: UNet, volume: Tensor, turns: int, size: int, batch: int, mode: str) -> str:
    """MONAI runs on rank 0, while any other rank sleeps."""

    inside, outside = 0.0, {"ours": [], "MONAI": []}

    def timed_model(windows: Tensor) -> Tensor:
        nonlocal inside
        start = time.perf_counter()
        output = model(windows)
        inside += time.perf_counter() - start
        return output

    def timed(name: str, call: Callable[[], Tensor | None]) -> Tensor | None:
        start = time.perf_counter() - inside
        output = call()
        outside[name].append(time.perf_counter() - inside - start)
        return output

    def theirs() -> Tensor | None:
        if instep.rank() != 0:
            return None
        with torch.no_grad():
            return sliding_window_inference(volume[None], size, batch, timed_model, mode=mode)[0]

    def ours() -> Tensor | None:
        options = {"size": size, "batch_size": batch, "mode": mode, "progress": False}
        return dict(instep.predict_windows(timed_model, [volume], **options)).get(0)

    latest, errors = {}, [0.0]

    def verify(name: str, output: Tensor | None) -> None:
        latest[name] = output
        if instep.rank() == 0 and name == "MONAI":
            errors.append(float((latest["ours"] - output).abs().max()))
            timing.require(errors[-1] <= 1e-5, f"it is {errors[-1]} from MONAI's")

    candidates = {"ours": lambda: timed("ours", ours), "MONAI": lambda: timed("MONAI", theirs)}
    mine, monai = timing.interleaved(candidates, turns, verify=verify).values()
    overheads = " and ".join(timing.duration(statistics.median(x)) for x in outside.values())
    return (
        f"{instep.world_size()} rank(s), windows of {size} in batches of {batch}, {mode}: "
        f"{timing.duration(mine)}, MONAI {timing.duration(monai)}; "
        f"{monai / mine:.2f} times as fast, and within {max(errors):.1e}; "
        f"{overheads} outside the model"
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
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    for ranks in (1, 2):
        print(*instep.spawn(on_each_rank, ranks, args.scan, args.turns)[0], sep="\n")
