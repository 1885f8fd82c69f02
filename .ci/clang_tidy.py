"""Runs clang-tidy: clang_tidy.py BUILD_FOLDER... [FILE...] [--each]. Without files, on all C++.

Most of a file's time goes into its headers. So the files that the build compiles as one unit are
first checked as one text, and one by one only if that has findings. `--each` skips that shortcut,
which misses, say, a using-declaration that only a neighbour uses.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from instep._torch import toolchain

ROOT = Path(__file__).resolve().parents[1]
GCC_ONLY = ("-Wno-restrict", "-Wno-tsan", "-fno-semantic-interposition", "-Werror", "-mmemset-")


class Unit(NamedTuple):
    """One run of the compiler, as compile_commands.json has it."""

    directory: str
    command: str
    file: str

    def sources(self) -> list[Path]:
        if (file := Path(self.file)).parent.name != "Unity":
            return [file]
        return [Path(name) for name in re.findall(r'#include "(.*)"', file.read_text())]

    def flags(self) -> list[str]:
        words = shlex.split(self.command)[1:]
        return [word for word in words if not word.startswith((*GCC_ONLY, self.file))]


def units_of(builds: list[Path], sources: list[Path]) -> dict[Unit, list[Path]]:
    """Sources that no build knows are compiled against torch, a top folder at a time."""
    built = [
        Unit(entry["directory"], entry["command"], entry["file"])
        for build in reversed(builds)
        for entry in json.loads((build / "compile_commands.json").read_text())
    ]
    known = {source: unit for unit in built for source in unit.sources()}
    with_torch = shlex.join(["c++", *toolchain.compile_flags(), f"-I{ROOT}/include"])
    units = defaultdict(list)
    for source in sources:
        folder = ROOT / source.relative_to(ROOT).parts[0]
        units[known.get(source) or Unit(str(ROOT), with_torch, f"{folder}/*")].append(source)
    return units


def tidy(unit: Unit, source: Path, *options: str) -> str:
    """What clang-tidy objects to, or nothing."""
    program = Path(sys.executable).with_name("clang-tidy")
    command = [program, "--quiet", f"--config-file={ROOT}/.clang-tidy", *options, source]
    done = subprocess.run(
        [*command, "--", *unit.flags()], cwd=unit.directory, capture_output=True, text=True
    )
    return f"{source}:\n{done.stdout}{done.stderr}" if done.returncode else ""


def pass_together(unit: Unit, sources: list[Path]) -> bool:
    """They are pasted into one file, since some checks would skip an included one."""
    folders = dict.fromkeys(f"--extra-arg=-iquote{source.parent}" for source in sources)
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as joined:
        joined.writelines(source.read_text() for source in sources)
        joined.flush()
        return not tidy(
            unit, Path(joined.name), "--checks=-readability-duplicate-include", *folders
        )


def main() -> int:
    given = [Path(argument).resolve() for argument in sys.argv[1:] if argument != "--each"]
    builds = [path for path in given if path.is_dir()]
    tracked = subprocess.check_output(["git", "ls-files", "*.cpp"], cwd=ROOT, text=True).split()
    sources = [path for path in given if path not in builds] or [ROOT / name for name in tracked]
    units = units_of(builds, sources)
    joined = [unit for unit in units if len(units[unit]) > 1 and "--each" not in sys.argv]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = pool.map(lambda unit: pass_together(unit, units[unit]), joined)
        clean = {unit for unit, passed in zip(joined, verdicts, strict=True) if passed}
        alone = [(unit, source) for unit in units if unit not in clean for source in units[unit]]
        findings = [text for text in pool.map(lambda each: tidy(*each), alone) if text]
    print(*findings, sep="\n")
    print(f"clang-tidy: {len(sources)} files, {len(alone)} singly, {len(findings)} with findings")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
