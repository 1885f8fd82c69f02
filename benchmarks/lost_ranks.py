"""What a death, `instep run` itself and a slow rank cost, beside torchrun and any torchft.

    python benchmarks/lost_ranks.py

Three ranks train a small network in steps of about 50 ms. A micro-batch mostly sleeps, so that the
ranks need no core of their own. A pause lasts from a SIGKILL to the end of the next step.
"""

import importlib.util
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import instep
from instep._train import pacing

STEPS, MICRO_BATCHES, PAUSE = 120, 21, 0.0065


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Linear(64, 16))


def train(folder: Path, how: str) -> None:
    instep.init()
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    data = torch.randn(STEPS * MICRO_BATCHES * 2, 16)
    steps = instep.Steps(data, global_batch_size=MICRO_BATCHES * 2, micro_batch_size=2)
    if how == "slow, equal shares":
        pacing.Pacing.note = lambda *_: None  # type: ignore[method-assign]
    state = {"model": model, "optimizer": optimizer, "done": 0}
    slowness = 3 if how.startswith("slow") and instep.rank() == 1 else 1

    def loss(batch: torch.Tensor) -> torch.Tensor:
        mark = folder / f"kill-{state['done'] // 30}"
        if how == "kills" and state["done"] % 30 == 29 and instep.rank() == 0 and not mark.exists():
            mark.write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(PAUSE * slowness)
        return (model(batch) - batch).square().mean()

    restarts = how == "kills" and "TORCHELASTIC_RUN_ID" in os.environ
    for _ in steps.epochs(1, state, folder / "saved" if restarts else None):
        for step in steps:
            step.backward(model, loss)
            optimizer.step()
            optimizer.zero_grad()
            state["done"] += 1
            if instep.rank() == 0:
                with (folder / "times").open("a") as file:
                    print(time.time(), file=file)


def timed(how: str, launcher: str) -> tuple[float, list[float]]:
    """The median step, and each pause."""
    with tempfile.TemporaryDirectory() as folder:
        if launcher == "torchrun":
            words = [
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--nproc-per-node=3",
                "--max-restarts=9",
            ]
        else:
            ranks = "3" if launcher == "one host" else "1"
            words = [
                "-m",
                "instep",
                "run",
                "--job",
                f"{folder}/job",
                "--ranks",
                ranks,
                "--start",
                "3",
            ]
        jobs = [
            subprocess.Popen(
                [sys.executable, *words, __file__, folder, how],
                env={**os.environ, "INSTEP_HOST": str(host), "OMP_NUM_THREADS": "1"},
                stderr=subprocess.DEVNULL,
            )
            for host in range(3 if launcher == "three hosts" else 1)
        ]
        if any([each.wait() for each in jobs]):  # noqa: C419 (all are awaited)
            raise RuntimeError(f"{launcher} failed")
        times = list(map(float, Path(folder, "times").read_text().split()))
        kills = [float(each.read_text()) for each in Path(folder).glob("kill-*")]
    pauses = [next(each for each in times if each > kill) - kill for kill in kills]
    return statistics.median(map(float.__sub__, times[1:], times)), pauses


def main() -> None:
    for launcher in ("one host", "three hosts", "torchrun"):
        step, pauses = timed("kills", launcher)
        print(
            f"{launcher}: a pause of {statistics.median(pauses):.2f} s, a step {step:.3f} s",
            flush=True,
        )
    if importlib.util.find_spec("torchft"):
        pause = importlib.import_module("lost_ranks_torchft").pause
        print(f"torchft: a pause of {statistics.median(pause() for _ in range(3)):.2f} s")
    ratios = [timed("calm", "one host")[0] / timed("calm", "torchrun")[0] for _ in range(3)]
    print(f"without faults, a step takes {statistics.median(ratios):.3f} times that under torchrun")
    gain = timed("slow, equal shares", "one host")[0] / timed("slow", "one host")[0]
    print(f"with one rank 3 times slower: {gain:.2f} times as fast as equal shares")


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else main()
