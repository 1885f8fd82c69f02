"""`instep bench`. Each part is a module whose `measure()` runs on every rank."""

import importlib
from collections.abc import Sequence

import torch

from instep._job.init import rank
from instep._job.spawn import spawn

PARTS = ("all_reduce", "ddp", "values", "rows", "data")


def run(parts: Sequence[str], ranks: int) -> None:
    print(f"{ranks} ranks, torch {torch.__version__}; medians, on the slowest rank", flush=True)
    for part in parts:
        spawn(_run_part, ranks, part)  # New processes, so that no part inherits another's heap.


def _run_part(part: str) -> None:
    for table in importlib.import_module(f"{__name__}.{part}").measure():
        if rank() == 0:
            print(f"\n{table}", flush=True)
