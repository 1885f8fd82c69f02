"""Memory, bytes between hosts and time of a step of Steps, beside DDP's and FSDP2's. Takes root.

    python benchmarks/large_models.py [--hosts 1 2 4] [--micro-batches 1 4 16] [--rate 1gbit]

The model has large weights and small activations, and trains with AdamW on 4 ranks of one thread,
all on instep's backend. Each figure is a ratio to the peer, from a job of its own. Memory is the
ranks' peak of resident bytes beyond those before the model was made, with a shared page divided
among its users. Pretend hosts talk over the loopback of a new network namespace, whose
bytes are counted, and which `--rate` slows for all directions together.
"""

import argparse
import contextlib
import ctypes
import itertools
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import instep

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/python"))
from harness import run

RANKS, WIDTH, LAYERS = 4, 1024, 16
M_MMAP_THRESHOLD = -3


def resident() -> int:
    """Its own pages, and its share of the shared ones."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(int(x.split()[1]) for x in lines if x.startswith(("Pss_Anon", "Pss_Shmem"))) << 10


def sent() -> int:
    return int(Path("/proc/self/net/dev").read_text().split("lo:")[1].split()[0])


def stepper(way: str, dtype: torch.dtype, each: int) -> Callable[[], None]:
    torch.manual_seed(0)
    model: nn.Module = nn.Sequential(
        *(nn.Linear(WIDTH, WIDTH, bias=False, dtype=dtype) for _ in range(LAYERS))
    )
    for part in (*model.children(), model) if way in ("FSDP2", "sharded", "sharded chain") else ():
        fully_shard(part)
    model = DistributedDataParallel(model) if way == "DDP" else model
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.ones(2, WIDTH, dtype=dtype)
    sizes = {"global_batch_size": RANKS * each, "micro_batch_size": 1}
    chain = each if way.endswith("chain") else 1
    steps = iter(
        instep.Steps(range(1 << 20), collate_fn=lambda _: batch, accumulate=chain, **sizes)
    )

    def step() -> None:
        if way in ("DDP", "FSDP2"):
            for left in reversed(range(each)):
                with model.no_sync() if left and way == "DDP" else contextlib.nullcontext():
                    model(batch).sum().backward()
        else:
            next(steps).backward(model, lambda inputs: model(inputs).sum())
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(way: str, dtype: torch.dtype, each: int, with_memory: bool) -> list[float]:
    """Peak bytes, bytes on the wire, and seconds."""
    torch.optim.AdamW(fully_shard(nn.Linear(4, 4)).parameters())  # Imports what is needed.
    peaks, is_over = [before := resident()], threading.Event()

    def sample() -> None:
        while not is_over.wait(0.004):
            peaks.append(resident())

    if with_memory:
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)  # What is freed does not count.
    step = stepper(way, dtype, each)
    step(), step()
    if with_memory:
        threading.Thread(target=sample, daemon=True).start()
    marks = []
    for _ in range(2 if with_memory else 5):
        instep.barrier()
        marks.append((sent(), time.perf_counter()))
        instep.barrier()
        step()
    is_over.set()
    deltas = [[b - a for a, b in zip(*pair, strict=True)] for pair in itertools.pairwise(marks)]
    return [max(peaks) - before, *map(statistics.median, zip(*deltas, strict=True))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="*", default=[1, 2, 4])
    parser.add_argument(
        "--micro-batches", type=int, nargs="*", default=[1, 4, 16, 64], help="a rank"
    )
    parser.add_argument("--dtypes", nargs="*", default=["float32", "bfloat16"])
    parser.add_argument("--rate", help="such as 1gbit")
    parser.add_argument("--memory", action="store_true", help="in place of bytes and time")
    args = parser.parse_args()
    if "INSTEP_OWN_NETWORK" not in os.environ:
        os.environ["INSTEP_OWN_NETWORK"] = "1"
        os.execvp("unshare", ["unshare", "--net", sys.executable, *sys.argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    if args.rate:
        bucket = ["tbf", "rate", args.rate, "burst", "256kb", "latency", "200ms"]
        subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *bucket], check=True)
    for name, hosts, each in itertools.product(args.dtypes, args.hosts, args.micro_batches):
        placement = [rank * hosts // RANKS for rank in range(RANKS)]
        dtype, cells = getattr(torch, name), []
        for peer, *ways in (("DDP", "chain"), ("FSDP2", "sharded chain", "sharded")):
            ways = ways if args.memory and each > 1 else ways[:1]
            jobs = (
                run(measure, RANKS, x, dtype, each, args.memory, hosts=placement, limit=3000)
                for x in (peer, *ways)
            )
            theirs, *ours = (torch.tensor(job).mean(0) for job in jobs)
            for way, (memory, wire, seconds) in zip(ways, (x / theirs for x in ours), strict=True):
                figures = f"time {seconds:.2f}" + f", bytes {wire:.2f}" * (hosts > 1)
                sizes = theirs[0] / (LAYERS * WIDTH**2 * dtype.itemsize)
                cells.append(
                    f"{way}: " + (f"{memory:.2f} of {sizes:.1f} models" if args.memory else figures)
                )
        print(f"{name}, {hosts} hosts, {each} a rank:", "; ".join(cells), flush=True)


if __name__ == "__main__":
    main()
