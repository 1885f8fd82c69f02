"""The `instep` command."""

import argparse
import sys
from pathlib import Path

from instep._cli import bench, cache, doctor, label, status
from instep._job import run


def main() -> int:
    parser = argparse.ArgumentParser(prog="instep")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check the installation and build the torch adapter")
    showing = commands.add_parser("status", help="show what the ranks on this host are doing")
    showing.add_argument("--json", action="store_true", help="print a JSON list, one item per rank")
    showing.add_argument("--job", type=Path, help="the folder of a job of `instep run`")
    running = commands.add_parser("run", help="run a script on ranks that may die and join")
    running.add_argument("--job", type=Path, help="a folder that all hosts see (default: one host)")
    running.add_argument("--ranks", type=int, required=True, help="the processes on this host")
    running.add_argument("--start", type=int, help="the ranks to begin with (default: --ranks)")
    running.add_argument(
        "--patience", type=float, help="drop a rank that holds up a step for so many seconds"
    )
    running.add_argument("script")
    running.add_argument("args", nargs=argparse.REMAINDER)
    timing = commands.add_parser("bench", help="compare instep with Gloo on this host")
    timing.add_argument(
        "parts", nargs="*", help=f"some of: {', '.join(bench.PARTS)} (default: all)"
    )
    timing.add_argument("--ranks", type=int, default=2)
    labelling = commands.add_parser("label", help="label a CsvOracle's samples in a browser")
    labelling.add_argument("folder", type=Path, help="the folder of the sheets")
    labelling.add_argument("--port", type=int, default=0, help="default: any that is free")
    caching = commands.add_parser("cache", help="show the versions in a cache of prepare()")
    caching.add_argument("folder", type=Path)
    caching.add_argument(
        "--remove", nargs="*", metavar="NAME", help="these folders, or all that no job is using"
    )
    arguments = parser.parse_args()
    if arguments.command == "cache":
        return cache.manage(arguments.folder, arguments.remove)
    if arguments.command == "label":
        if not 0 <= arguments.port < 1 << 16:
            labelling.error("--port must be from 0 to 65535")
        return label.serve(arguments.folder, arguments.port)
    if arguments.command == "run":
        return _run(running, arguments)
    if arguments.command == "doctor":
        return doctor.examine()
    if arguments.command == "status":
        status.show(arguments.json, arguments.job)
        return 0
    if unknown := set(arguments.parts) - set(bench.PARTS):
        timing.error(f"no part is called {', '.join(sorted(unknown))}")
    if arguments.ranks < 2:
        timing.error("--ranks must be at least 2")
    bench.run(arguments.parts or bench.PARTS, arguments.ranks)
    return 0


def _run(parser: argparse.ArgumentParser, given: argparse.Namespace) -> int:
    start = given.ranks if given.start is None else given.start
    if min(given.ranks, start) < 1 or not (given.patience is None or given.patience > 0):
        parser.error("--ranks, --start and --patience must be positive")
    if start > given.ranks and given.job is None:
        parser.error("--start needs other hosts' ranks, and those need --job")
    command = [given.script, *given.args]
    try:
        launch = run.Launch(given.job, command)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    return launch.run(given.ranks, start, given.patience)


if __name__ == "__main__":
    sys.exit(main())
