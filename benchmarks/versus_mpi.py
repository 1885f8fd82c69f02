"""Runs the C++ comparison with an MPI, prints its tables and draws its plot.

    make bench-mpi ARGS="--runs 10"                  # with Open MPI's mpirun on the PATH
    make bench-intel-mpi ARGS="--runs 8 --ranks 2"   # installs Intel MPI

Open MPI runs the `ob1` messaging layer, the `sm` transport with `cma` single copies, and the
`tuned` collectives. With more ranks than cores it is told so, yields when idle, and runs once.
Intel MPI runs with I_MPI_FABRICS=shm, and may do better on Intel's processors than on AMD's.

The input is rewritten before each call. All ranks start at one instant of the host's clock, and a
call lasts until the slowest has finished; reading the clock adds about 0.08 µs to every time. A
size is a rank's whole buffer of float32, aligned to a cache line.

A virtual machine's host may move its cores, which changes times and ratios severalfold. On an EPYC
a flag passes between two cores in about 45 ns while they share a cache, and in 160 ns or more while
they do not. So the flag is timed before and after each turn. A turn is near if both times are below
130 ns, far if neither is, and otherwise left out.
"""

import argparse
import csv
import functools
import os
import re
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from instep._cli.bench.timing import duration, size
from instep._cli.table import Table

Launcher = Callable[..., subprocess.CompletedProcess[str]]
# Median seconds by operation, then by bytes, then by contender.
Results = dict[str, dict[int, dict[str, float]]]

OURS = {"instep": "ordinary memory", "shared": "shared buffers"}
LIMITS = ("x += y", "memcpy", "a peer's memory")
FAR_FROM = 130e-9  # A flag has taken about 50 ns through a shared cache, and over 200 without.
CORES = len(os.sched_getaffinity(0))


class Turn(NamedTuple):
    operation: str
    bytes: int
    contender: str
    seconds: float
    latencies: tuple[float, float]
    """Of a flag between ranks 0 and 1, before and after; 0 if ranks outnumber cores."""


def run(*words: object, **variables: str) -> subprocess.CompletedProcess[str]:
    command, env = list(map(str, words)), {**os.environ, **variables}
    return subprocess.run(command, capture_output=True, text=True, check=True, env=env)


def open_mpi(ranks: int, *words: object) -> subprocess.CompletedProcess[str]:
    # Told that it lacks cores, Open MPI yields when idle.
    crowded = ["--oversubscribe", "--bind-to", "none"] if ranks > CORES else []
    local = ["--mca", "btl", "self,sm", "--mca", "osc", "sm"]
    return run("mpirun", "--allow-run-as-root", *local, "-n", ranks, *crowded, *words)


def intel_mpi(prefix: Path, ranks: int, *words: object) -> subprocess.CompletedProcess[str]:
    crowded = {"I_MPI_WAIT_MODE": "1", "I_MPI_PIN": "0"} if ranks > CORES else {}
    launcher = [prefix / "bin/mpiexec.hydra", "-launcher", "fork", "-n", ranks]
    return run(*launcher, *words, I_MPI_ROOT=str(prefix), I_MPI_FABRICS="shm", **crowded)


def components(program: Path) -> str:
    """Asks Open MPI what it selected, in a run of its own."""
    verbose = [
        w for part in ("pml", "btl", "smsc", "coll") for w in ("--mca", f"{part}_base_verbose", 10)
    ]
    log = open_mpi(2, *verbose, program, "all_reduce", 1 << 20).stderr
    patterns = {
        "pml": r"select: component (\w+) selected",
        "btl": r"Using (\w+) btl",
        "smsc": r"selected shared-memory single-copy component: (\w+)",
        "coll": r"comm_select: component available: (\w+, priority: \d+)",
    }
    found = {part: sorted(set(re.findall(pattern, log))) for part, pattern in patterns.items()}
    version = subprocess.check_output(["mpirun", "--version"], text=True).splitlines()[0]
    return "\n  ".join([version, *(f"{part}: {'; '.join(names)}" for part, names in found.items())])


def turns_in(output: str) -> list[Turn]:
    return [
        Turn(operation, int(count), contender, float(seconds), (float(before), float(after)))
        for operation, count, contender, seconds, before, after in csv.reader(output.splitlines())
    ]


def by_placement(turns: list[Turn]) -> dict[str, list[Turn]]:
    """A virtual machine's cores move. A turn in which they did so belongs to neither kind."""
    if not any(turns[0].latencies):
        return {f"on {CORES} cores": turns}
    kinds = {
        "near": [turn for turn in turns if max(turn.latencies) < FAR_FROM],
        "far": [turn for turn in turns if min(turn.latencies) >= FAR_FROM],
    }
    placements = {}
    for kind, own in kinds.items():
        if own:
            latency = statistics.median(turn.latencies[0] for turn in own)
            placements[f"{kind} cores (a flag takes {latency * 1e9:.0f} ns)"] = own
    return placements


def medians(turns: list[Turn]) -> Results:
    """Leaves out a size at which some contender has had fewer than three turns."""
    seconds: dict[tuple[str, int], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn in turns:
        seconds[turn.operation, turn.bytes][turn.contender].append(turn.seconds)
    results: Results = defaultdict(dict)
    for (operation, count), times in sorted(seconds.items()):
        if all(len(times[name]) >= 3 for name in {"instep", "mpi", *times}):
            results[operation][count] = {name: statistics.median(times[name]) for name in times}
    return results


def speedups(by_size: dict[int, dict[str, float]], name: str) -> dict[int, float]:
    return {count: times["mpi"] / times[name] for count, times in by_size.items() if name in times}


def table(title: str, results: Results, peer: str) -> Table:
    rows = []
    for operation, by_size in results.items():
        for count, times in by_size.items():
            row = [operation, size(count), duration(times["mpi"])]
            for name in OURS:
                seconds = times.get(name)
                row += [duration(seconds), f"{times['mpi'] / seconds:.2f}"] if seconds else ["", ""]
            limits = (
                " and ".join(f"{times[name] / times[limit]:.2f}" for name in OURS) + f" of {limit}"
                for limit in LIMITS
                if limit in times
            )
            rows.append([*row, "; ".join(limits)])
        if len(by_size) > 1:
            row = [operation, f"geometric mean of {len(by_size)}", ""]
            for name in OURS:
                ratios = speedups(by_size, name).values()
                row += ["", f"{statistics.geometric_mean(ratios):.2f}" if ratios else ""]
            rows.append([*row, ""])
    ours = [word for memory in OURS.values() for word in (memory, "times faster")]
    return Table(f"\n{title}", ["", "size", peer, *ours, "time"], rows)


def plot(by_title: dict[str, Results], peer: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.6 * max(2, len(by_title)), 6), layout="constrained")
    grid = figure.subplots(len(OURS), len(by_title), sharex=True, sharey=True, squeeze=False)
    everything = [item for results in by_title.values() for item in results.items()]
    counts = sorted({count for _, by_size in everything for count in by_size if count})
    operations = sorted({operation for operation, by_size in everything if 0 not in by_size})
    lines = {}
    for panels, (name, memory) in zip(grid, OURS.items(), strict=True):
        panels[0].set_ylabel(f"times faster than {peer},\n{memory}")
        for panel, (title, results) in zip(panels, by_title.items(), strict=True):
            for colour, operation in enumerate(operations):
                ratios = speedups(results.get(operation, {}), name)
                places = [counts.index(count) for count in ratios]
                (lines[operation],) = panel.plot(
                    places, list(ratios.values()), f"C{colour}o-", markersize=4
                )
            panel.axhline(1, color="black", linewidth=0.8)
            panel.set_title(title, fontsize=9)
            panel.set_xticks(range(len(counts)), map(size, counts), fontsize=8)
            panel.set_yscale("log", base=2)
            panel.yaxis.set_major_formatter("{x:g}")
            panel.grid(alpha=0.3)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=6, fontsize=9)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the built versus_mpi")
    parser.add_argument("--intel", type=Path, metavar="PREFIX", help="if it links to Intel MPI")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8], help="even numbers")
    parser.add_argument("--only", nargs=1, default=[], metavar="OPERATION")
    parser.add_argument(
        "--runs", type=int, default=1, help="where each rank has a core, to meet near and far"
    )
    parser.add_argument("--plot", type=Path, default=Path("build/versus-mpi.png"))
    arguments = parser.parse_args()
    if any(ranks < 2 or ranks % 2 for ranks in arguments.ranks):
        parser.error("--ranks takes even numbers, since ping-pong is played in pairs")
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    launch: Launcher = open_mpi
    peer = "Open MPI"
    by_title = {}
    try:
        if arguments.intel:
            launch, peer = functools.partial(intel_mpi, arguments.intel.resolve()), "Intel MPI"
        else:
            print(components(arguments.program))
        for ranks in arguments.ranks:
            count = arguments.runs if ranks <= CORES else 1
            runs = (launch(ranks, arguments.program, *arguments.only) for _ in range(count))
            turns = turns_in("".join(each.stdout for each in runs))
            if not turns:
                parser.error(f"there is no operation {arguments.only[0]}")
            for placement, own in by_placement(turns).items():
                if results := medians(own):
                    by_title[title := f"{ranks} ranks, {placement}"] = results
                    print(table(title, results, peer), flush=True)
    except subprocess.CalledProcessError as error:
        raise SystemExit(error.stderr) from error
    plot(by_title, peer, arguments.plot)
    print(f"\nThe plot is in {arguments.plot}")


if __name__ == "__main__":
    main()
