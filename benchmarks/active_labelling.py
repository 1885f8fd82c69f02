"""How Loop's own time grows, how long the worst sheets take, and how soon the page answers a key.

    python benchmarks/active_labelling.py [loop] [rounds] [sheets] [page]

All run in one process.

- loop: random picks from 100,000 samples, and an oracle that answers at once; medians of three.
- rounds: the same through sheets of 100 rows, which are filled in at once; CPU time, which leaves
  out the pauses between two looks at a sheet.
- sheets: hostile sheets of up to the largest size for a query of 10,000, and large clean ones.
- page: headless Chromium, with 10,000 images in a query and the job watching the sheet. It times
  300 keys, each until the frame that has the confirmation and the next image.
"""

import argparse
import contextlib
import io
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import instep
from instep._cli.bench.timing import Table, duration, require
from instep._support import limits
from instep.active._labelling.sheet import SPARE_ROWS, read_sheet
from instep.active._labelling.vocabulary import Vocabulary

SAMPLES = 10_000
KEYS = 300
CLASSES = [f"class {number}" for number in range(10)]

# The time from a key to the frame that confirms its answer, and has the next image.
STOPWATCH = """
window.times = [];
addEventListener("keydown", (key) => {
  const check = () => {
    const isSaved = document.getElementById("progress").textContent.startsWith(times.length + 1);
    if (!isSaved || !document.querySelector("#sample img").complete) requestAnimationFrame(check);
    else times.push(performance.now() - key.timeStamp);
  };
  requestAnimationFrame(check);
});"""


def seconds_of(work: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def label(count: int, per_round: int) -> None:
    def oracle(ids: list[int]) -> dict[int, int]:
        return dict.fromkeys(ids, 1)

    with tempfile.TemporaryDirectory() as journal:
        settings = {"budget": count, "per_round": per_round, "journal": journal, "oracle": oracle}
        for round in instep.active.Loop(range(100_000), strategy="random", **settings):
            require(len(round.dataset) == len(round.ids), "labels are missing")
            round.query()
        require(len(round.ids) == count, "the budget is not spent")


def loop() -> Table:
    rows = []
    for count, per_round in [(500, 10), (5000, 100)]:
        few, many = (
            statistics.median(seconds_of(label, each, per_round) for _ in range(3))
            for each in (count, 10 * count)
        )
        times = duration(few), duration(many), f"{many / few:.1f}"
        rows.append([f"{count:,}, {per_round} a round", *times])
    header = ["labels", "time", "10 times as many", "ratio"]
    return Table("Loop with random picks from 100,000 samples", header, rows)


def label_sheets(count: int) -> float:
    class Prompt(instep.active.CsvOracle):
        def _create(self, query: Any) -> Any:
            number, tickets = super()._create(query)
            rows = "".join(f"{id},class 1\n" for id in tickets)
            (self.folder / f"sheet-{number:03}.csv").write_text(f"id,label\n{rows}")
            return number, tickets

    start = time.process_time()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        settings = {"budget": 100 * count, "per_round": 100, "journal": Path(folder, "journal")}
        oracle = Prompt(folder, classes=CLASSES)
        for round in instep.active.Loop(
            range(20_000), oracle=oracle, strategy="random", **settings
        ):
            round.query()
        require(len(round.ids) == 100 * count, "the budget is not spent")
    return time.process_time() - start


def rounds() -> Table:
    label_sheets(1)  # Imports.
    few, many = label_sheets(10), label_sheets(100)
    row = [duration(few), duration(many), f"{many / few:.1f}"]
    return Table("Loop with CsvOracle", ["10 sheets", "100 sheets", "ratio"], [row])


def sheets() -> Table:
    def filled(text: str) -> str:
        return text * ((limits.SHEET.size - 99) // len(text.encode()))

    def rows_of(cell: Callable[[int], str]) -> str:
        return "".join(f"{id % SAMPLES},{cell(id)}\n" for id in range(SPARE_ROWS + 2 * SAMPLES))

    bodies = {
        "200,000 CRs": "\r" * 200_000 + "1,class 1",
        "blank lines": filled("\n"),
        "rows of commas": filled(",,\r\n"),
        "one row of commas": "1" + filled(","),
        "short rows": filled("1,x\n"),
        "quoted line ends": filled('1,"' + "\n" * 100_000 + 'x"\n'),
        "long runs of accents": filled("1,x" + "\u0301\u0323" * 30_000 + "\n"),
        "short runs of accents": rows_of(lambda id: str(id) + "\u0301\u0323" * 45),
        "long numbers": rows_of(lambda id: f"'{id}" + "1." * 40 + "x"),
        "ids with a fraction": rows_of(lambda id: f"{id}.5").replace(",", ".0,"),
        "near headers": "",
    }
    rows = []
    for name, body in bodies.items():
        data = (f"id,label\n{body}" if body else filled("label,a;b|c\n")).encode()
        vocabularies = Vocabulary(CLASSES, "skip"), Vocabulary(None, "skip")
        worst = max(seconds_of(read_sheet, data, range(SAMPLES), each) for each in vocabularies)
        rows.append([name, f"{len(data) / 2**20:.1f} MiB", duration(worst)])
    for count in (100_000, 450_000):  # The blank sheet of a larger query exceeds its limit.
        data = ("id,label\n" + "".join(f"{id},class 1\n" for id in range(count))).encode()
        seconds = seconds_of(read_sheet, data, range(count), Vocabulary(CLASSES, "skip"))
        rows.append(
            [f"{count:,} samples, clean", f"{len(data) / 2**20:.1f} MiB", duration(seconds)]
        )
    return Table(
        f"Reading a sheet, by default of {SAMPLES:,} samples", ["content", "size", "time"], rows
    )


def page() -> Table:
    from playwright.sync_api import sync_playwright

    images = torch.rand(SAMPLES, 28, 28)
    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # The job still writes.
    with scratch as folder, sync_playwright() as playwright:
        oracle = instep.active.CsvOracle(folder, classes=CLASSES, show=images.__getitem__)
        threading.Thread(
            target=list, args=[oracle(range(SAMPLES))], daemon=True
        ).start()  # The job.
        words = [sys.executable, "-m", "instep", "label", folder]
        with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = next(line for line in server.stdout if "http:" in line).strip()
                tab = playwright.chromium.launch(
                    executable_path=shutil.which("chromium")
                ).new_page()
                tab.add_init_script(STOPWATCH)
                tab.context.add_cookies([{"name": "instep_name", "value": "Ann", "url": url}])
                tab.goto(url)
                tab.wait_for_selector("#sample img")
                for count in range(1, KEYS + 1):
                    tab.keyboard.press(str(count % 10))
                    while tab.evaluate("times.length") < count:
                        time.sleep(0.02)
                times = sorted(each / 1000 for each in tab.evaluate("times"))
            finally:
                server.kill()
        sheet = Path(folder, "sheet-001.csv").read_bytes()
        require(sheet.count(b'"class ') == KEYS, "answers are missing")
        write = statistics.median(
            seconds_of(synced, Path(folder, "peer"), sheet) for _ in range(99)
        )
    row = [statistics.median(times), times[KEYS * 99 // 100], times[-1], write]
    header = ["median", "99th percentile", "slowest", "one synced write of the sheet"]
    return Table(
        f"{KEYS} keys in a query of {SAMPLES:,} images", header, [list(map(duration, row))]
    )


def synced(path: Path, data: bytes) -> None:
    with path.open("wb", buffering=0) as file:
        file.write(data)
        os.fsync(file.fileno())


def main() -> None:
    parts = {part.__name__: part for part in (loop, rounds, sheets, page)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(parts)} (default: all)")
    names = parser.parse_args().parts or parts
    if not parts.keys() >= set(names):
        parser.error(f"the parts are {', '.join(parts)}")
    for name in names:
        print(parts[name](), flush=True)


if __name__ == "__main__":
    main()
