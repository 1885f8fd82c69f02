"""`instep doctor`: what is installed, and whether it works."""

import importlib.metadata
import platform
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from instep import _core
from instep._job.spawn import spawn
from instep._support.errors import Error
from instep._torch import adapter


def examine() -> int:
    """Prints a line for each finding. Returns the exit status."""
    findings: dict[str, Callable[[], str]] = {
        "instep": _instep,
        "python": lambda: f"{platform.python_version()} on Linux {platform.release()}",
        "torch": lambda: f"{torch.__version__} in {Path(torch.__file__).parent}",
        "cpu": lambda: f"{_core.usable_cores()} usable cores, {_core.kernels()} kernels",
        "hosts": lambda: "by Gloo" if dist.is_gloo_available() else "one only: torch has no Gloo",
        "gpu": _gpus,
        "compiler": lambda: " ".join(adapter.find_compiler() or ["none found"]),
        "adapter": lambda: str(adapter.load()),
        "two ranks": _try_two_ranks,
    }
    for name, find in findings.items():
        try:
            print(f"{name:<10} {find()}", flush=True)
        except (Error, OSError, ValueError) as error:
            print(f"{name:<10} FAILED: {error}")
            return 1
    return 0


def _instep() -> str:
    return f"{importlib.metadata.version('instep')}, protocol {_core.PROTOCOL_VERSION}"


def _gpus() -> str:
    if not torch.cuda.is_available():
        return "none"
    return f"{torch.cuda.device_count()}, {'with' if dist.is_nccl_available() else 'without'} NCCL"


def _sum_of_ranks() -> int:
    value = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(value)
    return int(value)


def _try_two_ranks() -> str:
    sums = spawn(_sum_of_ranks, 2)
    if sums != [3, 3]:
        raise Error(f"the all-reduce of 1 and 2 gave {sums}")
    return "an all-reduce works"
