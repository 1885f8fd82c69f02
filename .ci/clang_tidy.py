"""Runs clang-tidy on every C++ source: clang_tidy.py BUILD_FOLDER... [FILE...]"""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from instep._torch import adapter

ROOT = Path(__file__).resolve().parents[1]
GCC_ONLY = ("-Wno-restrict", "-Wno-tsan", "-fno-semantic-interposition", "-Werror", "-mmemset-")


def sources_in(unit: Path) -> list[str]:
    """Those that a unity build has joined. Some checks would skip an included file."""
    if unit.parent.name != "Unity":
        return [str(unit)]
    return re.findall(r'#include "(.*)"', unit.read_text())


def commands(builds: list[Path], sources: list[Path]) -> list[dict[str, str]]:
    """One for each source. Those that no build knows are compiled against torch, at run time."""
    known = {
        Path(name): {**entry, "command": entry["command"].replace(entry["file"], name)}
        for build in reversed(builds)
        for entry in json.loads((build / "compile_commands.json").read_text())
        for name in sources_in(Path(entry["file"]))
    }
    torch_command = " ".join(["c++", *adapter.compile_flags(), f"-I{ROOT}/include", "-c"])
    entries = []
    for source in sources:
        entry = known.get(source, {"directory": str(ROOT), "command": f"{torch_command} {source}"})
        words = [word for word in entry["command"].split() if not word.startswith(GCC_ONLY)]
        entries.append({**entry, "file": str(source), "command": " ".join(words)})
    return entries


def main() -> int:
    given = [Path(argument).resolve() for argument in sys.argv[1:]]
    tracked = subprocess.check_output(["git", "ls-files", "*.cpp"], cwd=ROOT, text=True).split()
    sources = [path for path in given if path.is_file()] or [ROOT / name for name in tracked]
    with tempfile.TemporaryDirectory() as folder:
        database = commands([path for path in given if path.is_dir()], sources)
        Path(folder, "compile_commands.json").write_text(json.dumps(database))

        def passes(source: Path) -> bool:
            tidy = [Path(sys.executable).with_name("clang-tidy"), "--quiet", "-p", folder, source]
            done = subprocess.run(tidy, capture_output=True, text=True)
            if done.returncode != 0:
                print(done.stdout + done.stderr, flush=True)
            return done.returncode == 0

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            failures = list(pool.map(passes, sources)).count(False)
    print(f"clang-tidy: {len(sources)} files, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
