"""Runs the C++ comparison with Open MPI, prints its table and draws its plot.

`make bench-mpi` builds the program and runs this. Open MPI's mpirun must be on the PATH.
"""

import argparse
import csv
import os
import re
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path

from instep._cli.bench.timing import duration, size
from instep._cli.table import Table

# Seconds by ranks and operation, then by bytes, then by contender.
Results = dict[tuple[int, str], dict[int, dict[str, float]]]
LIMITS = ("x += y", "memcpy")


def mpirun(ranks: int, *words: object) -> subprocess.CompletedProcess[str]:
    command = ["mpirun", "--allow-run-as-root", "--mca", "btl", "self,sm", "-n", str(ranks)]
    if ranks > len(os.sched_getaffinity(0)):
        command += ["--oversubscribe", "--bind-to", "none"]  # Open MPI then yields when idle.
    return subprocess.run([*command, *map(str, words)], capture_output=True, text=True, check=True)


def components(program: Path) -> str:
    """Asks Open MPI what it selected, in a run of its own."""
    verbose = [
        w for part in ("pml", "btl", "smsc", "coll") for w in ("--mca", f"{part}_base_verbose", 10)
    ]
    log = mpirun(2, *verbose, program, "all_reduce", 1 << 20).stderr
    patterns = {
        "pml": r"select: component (\w+) selected",
        "btl": r"Using (\w+) btl",
        "smsc": r"selected shared-memory single-copy component: (\w+)",
        "coll": r"comm_select: component available: (\w+, priority: \d+)",
    }
    found = {part: sorted(set(re.findall(pattern, log))) for part, pattern in patterns.items()}
    version = subprocess.check_output(["mpirun", "--version"], text=True).splitlines()[0]
    return "\n  ".join([version, *(f"{part}: {'; '.join(names)}" for part, names in found.items())])


def measure(program: Path, rank_counts: list[int], only: list[str]) -> Results:
    results: Results = defaultdict(lambda: defaultdict(dict))
    for ranks in rank_counts:
        for row in csv.reader(mpirun(ranks, program, *only).stdout.splitlines()):
            operation, count, _, contender, seconds = row
            results[ranks, operation][int(count)][contender] = float(seconds)
        print(table(results, ranks), flush=True)
    return results


def table(results: Results, ranks: int) -> Table:
    rows = []
    for (count, operation), by_size in results.items():
        if count != ranks:
            continue
        ratios = [times["mpi"] / times["instep"] for times in by_size.values()]
        for (count, times), ratio in zip(by_size.items(), ratios, strict=True):
            limit = [
                f"{times['instep'] / times[name]:.2f} of {name}" for name in LIMITS if name in times
            ]
            timings = duration(times["instep"]), duration(times["mpi"])
            rows.append([operation, size(count), *timings, f"{ratio:.2f}", "".join(limit)])
        if len(ratios) > 1:
            rows.append(
                [
                    operation,
                    "geometric mean",
                    "",
                    "",
                    f"{statistics.geometric_mean(ratios):.2f}",
                    "",
                ]
            )
    return Table(
        f"\n{ranks} ranks", ["", "size", "instep", "Open MPI", "times faster", "time"], rows
    )


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    rank_counts = sorted({ranks for ranks, _ in results})
    figure = Figure(figsize=(4 * len(rank_counts), 3.6), layout="constrained")
    panels = figure.subplots(1, len(rank_counts), sharey=True, squeeze=False)[0]
    for (ranks, operation), by_size in results.items():
        panel = panels[rank_counts.index(ranks)]
        ratios = [times["mpi"] / times["instep"] for times in by_size.values()]
        panel.plot(ratios, marker="o", markersize=4, label=operation)
        if len(ratios) > 1:
            panel.set_xticks(range(len(ratios)), map(size, by_size), fontsize=8)
    for ranks, panel in zip(rank_counts, panels, strict=True):
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_title(f"{ranks} ranks on {len(os.sched_getaffinity(0))} cores")
        panel.set_yscale("log", base=2)
        panel.yaxis.set_major_formatter("{x:g}")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("times faster than Open MPI")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=7, fontsize=8
    )
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the built versus_mpi")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8], help="even numbers")
    parser.add_argument("--only", nargs=1, default=[], metavar="OPERATION")
    parser.add_argument("--plot", type=Path, default=Path("build/versus-mpi.png"))
    arguments = parser.parse_args()
    if any(ranks < 2 or ranks % 2 for ranks in arguments.ranks):
        parser.error("--ranks takes even numbers, since ping-pong is played in pairs")
    try:
        print(components(arguments.program))
        plot(measure(arguments.program, arguments.ranks, arguments.only), arguments.plot)
    except subprocess.CalledProcessError as error:
        raise SystemExit(error.stderr) from error
    print(f"\nThe plot is in {arguments.plot}")


if __name__ == "__main__":
    main()
