"""predict_windows beside MONAI's sliding_window_inference. Every process has one thread.

    python benchmarks/windows_speed.py [scan] [root] [memory] [cohort] [--scan FILE] [--turns N]

scan: One MRI head of 181 x 217 x 181 voxels from Debian's mricron-data, shared by 1 and 2 ranks,
    with a U-Net of 8, 16 and 32 channels. The model's own time moves by a tenth between runs, so
    the time outside it is printed too.
root: The root's CPU time on 4 ranks and on 1, for a model that returns the same 14 classes for each
    window of 96 voxels a side. Without `post` the root must touch 774 MB of new memory either way,
    which takes a virtual machine's kernel anything from 0.05 to 2 seconds.
memory: How much a process grows while it turns such a model's 117 classes into labels.
cohort: 8 copies of the head, each read, resampled to 2 mm, predicted, inverted and written: by
    prepare on 2 ranks, and by MONAI in one process. On a busy machine, go by the CPU time.
"""

import argparse
import functools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import nibabel
import numpy as np
import torch
from monai import transforms
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet
from torch import Tensor

import instep
from instep._cli.bench import timing

WINDOW = 96
COHORT = 8


def unet() -> UNet:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return UNet(3, 1, 2, (8, 16, 32), (2, 2), num_res_units=1).eval()


def by_instep(
    fn: Callable, volume: Tensor, size: int, batch: int = 1, **options: object
) -> Tensor | None:
    options.update(size=size, batch_size=batch, progress=False)
    return dict(instep.predict_windows(fn, [volume], **options)).get(0)


@torch.no_grad()
def by_monai(fn: Callable, volume: Tensor, size: int, batch: int = 1, **options: object) -> Tensor:
    post = options.pop("post", None)
    scores = sliding_window_inference(volume[None], size, batch, fn, **options)[0]
    return post(scores) if post else scores


def labels_of(scores: Tensor) -> Tensor:
    return scores.max(0, keepdim=True).indices.byte()


def compare(model: UNet, volume: Tensor, turns: int, size: int, batch: int, mode: str) -> str:
    """MONAI runs on rank 0, while any other rank sleeps."""

    inside, outside = 0.0, {"ours": [], "MONAI": []}

    def timed_model(windows: Tensor) -> Tensor:
        nonlocal inside
        start = time.perf_counter()
        output = model(windows)
        inside += time.perf_counter() - start
        return output

    def timed(name: str, predict: Callable) -> Tensor | None:
        if name == "MONAI" and instep.rank() != 0:
            return None
        start = time.perf_counter() - inside
        output = predict(timed_model, volume, size, batch, mode=mode)
        outside[name].append(time.perf_counter() - inside - start)
        return output

    latest, errors = {}, [0.0]

    def verify(name: str, output: Tensor | None) -> None:
        latest[name] = output
        if instep.rank() == 0 and name == "MONAI":
            errors.append(float((latest["ours"] - output).abs().max()))
            timing.require(errors[-1] <= 1e-5, f"it is {errors[-1]} from MONAI's")

    ways = {"ours": lambda: timed("ours", by_instep), "MONAI": lambda: timed("MONAI", by_monai)}
    mine, monai = timing.interleaved(ways, turns, verify=verify).values()
    overheads = " and ".join(timing.duration(statistics.median(x or [0])) for x in outside.values())
    return (
        f"{instep.world_size()} rank(s), windows of {size} in batches of {batch}, {mode}: "
        f"{timing.duration(mine)}, MONAI {timing.duration(monai)}; "
        f"{monai / mine:.2f} times as fast, and within {max(errors):.1e}; "
        f"{overheads} outside the model"
    )


def scan_on_each_rank(scan: Path, turns: int) -> list[str]:
    loaded = transforms.LoadImage(ensure_channel_first=True)(scan)
    volume = transforms.ScaleIntensity()(loaded).as_tensor().contiguous()
    settings = [(64, 1, "constant"), (64, 2, "gaussian"), (32, 4, "gaussian")]
    return [compare(unet(), volume, turns, *each) for each in settings]


def scan(args: argparse.Namespace) -> None:
    for ranks in (1, 2):
        print(*instep.spawn(scan_on_each_rank, ranks, args.scan, args.turns)[0], sep="\n")


def free_model(classes: int) -> Callable[[Tensor], Tensor]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    scores = torch.rand(1, classes, WINDOW, WINDOW, WINDOW)
    return lambda _: scores


def cpu_times(predict: Callable, turns: int) -> dict[str, np.ndarray]:
    """In all, and outside the kernel."""
    model, volume, found = free_model(14), torch.zeros(1, 240, 240, 240), {}
    for overlap in (0.25, 0.5):
        for name, post in (("scores", None), ("labels", labels_of)):
            times = []
            for _ in range(turns):
                start = np.array([time.process_time(), os.times().user])
                predict(model, volume, WINDOW, overlap=overlap, mode="gaussian", post=post)
                times.append([time.process_time(), os.times().user] - start)
            found[f"overlap {overlap}, {name}"] = np.median(times, 0)
    return found


def root(args: argparse.Namespace) -> None:
    one, four = (instep.spawn(cpu_times, ranks, by_instep, args.turns)[0] for ranks in (1, 4))
    monai = cpu_times(by_monai, 1)
    for name in one:
        ratio, own = four[name] / one[name]
        shared, alone, theirs = (timing.duration(each[name][0]) for each in (four, one, monai))
        print(
            f"the root's CPU time, {name}: {shared} on 4 ranks, {alone} on 1, or {ratio:.2f}; "
            f"{own:.2f} outside the kernel; MONAI {theirs}"
        )


def growth(predict: Callable) -> tuple[float, Tensor]:
    """In GiB. Like a real model, this one allocates its output."""

    def peak() -> float:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20

    def model(windows: Tensor) -> Tensor:
        return (windows - torch.linspace(0, 1, 117).view(-1, 1, 1, 1)).abs_().neg_()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    volume = torch.randint(117, (1, 240, 240, 240)) / 116
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    labels = predict(model, volume, WINDOW, mode="gaussian", post=labels_of)
    return peak() - before, labels


def memory(_: argparse.Namespace) -> None:
    (mine, labels), (monai, expected) = (
        instep.spawn(growth, 1, x)[0] for x in (by_instep, by_monai)
    )
    timing.require(torch.equal(labels, expected), "the labels differ from MONAI's")
    print(f"117 classes of 240^3: {mine:.2f} GiB, MONAI {monai:.2f} GiB, or {mine / monai:.2f}")


def segment(path: Path, model: UNet, predict: Callable, out: Path) -> list[int]:
    spacing = transforms.Spacing(2)
    loaded = transforms.LoadImage(ensure_channel_first=True)(path)
    scores = predict(model, spacing(transforms.ScaleIntensity()(loaded)), 64, mode="gaussian")
    mask = labels_of(spacing.inverse(scores).as_tensor())[0].numpy()
    nibabel.Nifti1Image(mask, loaded.affine.numpy()).to_filename(out / path.name)
    return [int(mask.sum())]


def cohort_on_each_rank(paths: list[Path], folder: Path, turns: int) -> str:
    model = unet()

    def ours() -> None:
        fn = functools.partial(segment, model=model, predict=by_instep, out=folder / "ours")
        cache = instep.once(lambda: tempfile.mkdtemp(dir=folder))
        instep.prepare(paths, fn, cache=cache, version=1, progress=False)

    def theirs() -> None:
        for path in paths if instep.rank() == 0 else ():
            segment(path, model, by_monai, folder / "MONAI")

    def note_cpu_time(name: str, _: object) -> None:
        busy[name].append(instep.combine(time.process_time() - starts[-1], op="max"))

    busy, starts, ways = {"ours": [], "MONAI": []}, [], {"ours": ours, "MONAI": theirs}
    mine, monai = timing.interleaved(
        ways, turns, before=lambda: starts.append(time.process_time()), verify=note_cpu_time
    ).values()
    by_cpu = statistics.median(busy["MONAI"][1:]) / statistics.median(busy["ours"][1:])
    return (
        f"{len(paths)} scans from files to files: {timing.duration(mine)} on 2 ranks, "
        f"MONAI {timing.duration(monai)}; {monai / mine:.2f} times as fast, "
        f"and {by_cpu:.2f} by the CPU time of the busiest process"
    )


def cohort(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, ways = Path(name), ("ours", "MONAI")
        for way in ways:
            (folder / way).mkdir()
        paths = [shutil.copy(args.scan, folder / f"{n}{args.scan.name}") for n in range(COHORT)]
        line = instep.spawn(cohort_on_each_rank, 2, paths, folder, args.turns)[0]
        for path in paths:
            mine, monai = (nibabel.load(folder / way / path.name).get_fdata() for way in ways)
            timing.require(np.mean(mine != monai) < 1e-5, f"{path.name} differs from MONAI's")
    print(line)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (scan, root, memory, cohort)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(parts)} (default: all)")
    parser.add_argument("--scan", type=Path, default="/usr/share/mricron/templates/ch2.nii.gz")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no part is called {', '.join(sorted(unknown))}")
    for each in arguments.parts or parts:
        parts[each](arguments)
