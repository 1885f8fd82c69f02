"""Time and memory of one coreset query on 2 ranks, beside greedy k-centre in one torch process.

    python benchmarks/active_selection.py

The query picks 1,000 samples after 100 labels, from embeddings of 128 numbers that are normal, or
lie in 500 clusters.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor

import instep
from instep._cli.bench.timing import Table, duration, require, size

RANKS = 2
WIDTH = 128
LABELLED = 100


def make_embeddings(count: int, clusters: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    embeddings = torch.randn(count, WIDTH, generator=generator)
    if clusters:
        middles = 3 * torch.randn(clusters, WIDTH, generator=generator)
        embeddings += middles[torch.randint(clusters, (count,), generator=generator)]
    return embeddings


def peak_memory() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def query(embeddings: Tensor, picks: int) -> tuple[list[int], float, int]:
    """The picks (on rank 0), and the worst rank's seconds and growth of resident memory."""
    picked: list[int] = []
    with tempfile.TemporaryDirectory() as journal:
        loop = instep.active.Loop(
            range(len(embeddings)),
            budget=LABELLED + picks,
            per_round=picks,
            journal=journal,
            oracle=lambda ids: picked.extend(ids) or dict.fromkeys(ids, 0),
            strategy="coreset",
            initial=dict.fromkeys(range(LABELLED), 0),
        )
        first = next(iter(loop))
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, start = peak_memory(), time.perf_counter()
        first.query(lambda ids: (None, embeddings[ids]), batch_size=4096, progress=False)
        costs = [time.perf_counter() - start, peak_memory() - before]
    return picked, *instep.combine(costs, op="max")


def follow_in_torch(embeddings: Tensor, picked: list[int]) -> float:
    """The seconds of the usual algorithm, one matrix-vector product for each pick, on all cores.

    It follows `picked`, so that a near tie that rounds the other way does not part the two, and
    checks that each was the farthest sample.
    """
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    start = time.perf_counter()
    lengths = embeddings.square().sum(1)
    nearest = torch.cdist(embeddings, embeddings[:LABELLED]).amin(1).square()
    for id in picked:
        require(nearest[id] >= nearest.max() * (1 - 1e-4), f"sample {id} was not the farthest")
        distances = torch.addmv(lengths + lengths[id], embeddings, embeddings[id], alpha=-2)
        torch.minimum(nearest, distances, out=nearest)
    return time.perf_counter() - start


def measure(count: int, clusters: int, picks: int) -> list[str]:
    embeddings = make_embeddings(count, clusters)
    query(embeddings[: 2 * LABELLED], 1)  # Loads what torch loads on first use.
    runs = [query(embeddings, picks) for _ in range(3)]
    picked, seconds = runs[0][0], sorted(run[1] for run in runs)[1]

    def check_and_time() -> float:
        require(len(set(picked)) == picks, "the picks are too few")
        return follow_in_torch(embeddings, picked)

    peer = instep.once(check_and_time)
    return [
        f"{count:,} x {WIDTH}, " + (f"{clusters} clusters" if clusters else "normal"),
        duration(seconds),
        duration(peer),
        f"{peer / seconds:.1f}",
        size(max(run[2] for run in runs)),
        size(embeddings.nbytes / RANKS),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=200_000)
    parser.add_argument("--picks", type=int, default=1000)
    args = parser.parse_args()
    if not 0 < args.picks <= args.samples // 4 - LABELLED:
        parser.error(f"--picks must be from 1 to a quarter of --samples, less {LABELLED}")
    cases = [(args.samples // 4, 0), (args.samples // 2, 0), (args.samples, 0), (args.samples, 500)]
    # New ranks for each case, so that none reuses memory that an earlier one freed.
    rows = [instep.spawn(measure, RANKS, *case, args.picks)[0] for case in cases]
    header = ["pool", "instep", "torch", "speed-up", "memory per rank", "its embeddings"]
    print(Table(f"coreset: {args.picks:,} picks after {LABELLED} labels", header, rows))


if __name__ == "__main__":
    main()
