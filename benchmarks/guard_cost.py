"""What the guard adds to a call and to a DDP step.

    python benchmarks/guard_cost.py [--ranks 1] [--hosts 2] [--cuda] [--cpu-time]

Two jobs, one with INSTEP_GUARD=1 and one without, take short turns, so both meet the same noise.
Calls go to a stand-in device whose backend does nothing, or with --cuda to NCCL. DDP runs on Gloo,
and its figure moves by up to 2 points from run to run, so take the median of three. Across hosts,
the threads that carry the guard's packets share the ranks' cores.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from instep._job import guarding
from instep._torch import adapter

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/python"))
import standin

CALLS = 2000
STEP = "DDP step"


def workloads(options: argparse.Namespace) -> dict[str, Callable[[], None]]:
    device = "cuda" if options.cuda else "cpu"
    tensor = torch.zeros(1).to("cuda" if options.cuda else "standin")

    def calls(asynchronous: bool) -> None:
        for _ in range(CALLS):
            if work := dist.all_reduce(tensor, async_op=asynchronous):
                work.wait()

    layers = [layer for _ in range(8) for layer in (nn.Linear(512, 512), nn.ReLU())]
    model = DistributedDataParallel(nn.Sequential(*layers).to(device), bucket_cap_mb=2)
    optimizer, batch = (
        torch.optim.SGD(model.parameters(), 0.01),
        torch.randn(64, 512, device=device),
    )

    def step() -> None:
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return {"call": lambda: calls(False), "async call and wait": lambda: calls(True), STEP: step}


def serve(
    rank: int, guarded: bool, folder: str, options: argparse.Namespace, link: Connection
) -> None:
    """Runs each workload that it is told to, and answers with the seconds that it took."""
    os.environ.update(INSTEP_HOST=str(rank % options.hosts), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if options.cuda:
        torch.cuda.set_device(rank)
    else:
        standin.load(folder)
        standin.do_nothing()
    if guarded:
        guarding.enable()
    backend = "nccl" if options.cuda else "cpu:gloo,standin:standin"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=options.ranks)
    known, clock = workloads(options), time.process_time if options.cpu_time else time.perf_counter
    for name in iter(link.recv, None):
        began = clock()
        known[name]()
        seconds = clock() - began
        if options.cuda:
            torch.cuda.synchronize()
        link.send(seconds)
    dist.destroy_process_group()


def start(
    guarded: bool, options: argparse.Namespace, stack: contextlib.ExitStack
) -> list[Connection]:
    context = multiprocessing.get_context("spawn")
    folder, links = stack.enter_context(tempfile.TemporaryDirectory()), []
    for rank in range(options.ranks):
        link, theirs = context.Pipe()
        process = context.Process(
            target=serve, args=(rank, guarded, folder, options, theirs), daemon=True
        )
        process.start()
        stack.callback(process.join, 20)
        links.append(link)
    for link in links:
        stack.callback(link.send, None)
    return links


def turn(links: list[Connection], name: str) -> float:
    for link in links:
        link.send(name)
    return max([link.recv() for link in links])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", action="store_true", help="NCCL for both, on up to two GPUs")
    parser.add_argument(
        "--cpu-time", action="store_true", help="of all threads; for a busy machine"
    )
    parser.add_argument("--hosts", type=int, default=1, help="pretend hosts")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument(
        "--turns", type=int, default=200, help="for calls; DDP gets 5 times as many"
    )
    options = parser.parse_args()
    adapter.build()
    if options.cuda:
        options.ranks = min(options.ranks, torch.cuda.device_count())
    else:
        standin.build()
    with contextlib.ExitStack() as stack:
        jobs = [start(guarded, options, stack) for guarded in (False, True)]
        for name in ("call", "async call and wait", STEP):
            pairs = []
            for number in range(5 + options.turns * (5 if name == STEP else 1)):
                order = (1, 0) if number % 2 else (0, 1)
                seconds = {job: turn(jobs[job], name) for job in order}
                pairs.append((seconds[0], seconds[1]))
            plain = statistics.median(each for each, _ in pairs[5:])
            added = statistics.median(guarded - each for each, guarded in pairs[5:])
            if name == STEP:
                print(f"{name}: {plain * 1e3:.2f} ms, and the guard adds {added / plain:.2%}")
            else:
                plain, added = (each / CALLS * 1e6 for each in (plain, added))
                print(f"{name}: {plain:.2f} µs, and the guard adds {added:.2f} µs")


if __name__ == "__main__":
    main()
