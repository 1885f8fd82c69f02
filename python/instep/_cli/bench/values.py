"""Gathering Python values with instep, and with torch's object calls on Gloo."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import instep
from instep._cli.bench import timing
from instep._cli.table import Table

_ARRAYS, _ELEMENTS = 512, 65536


def _peak_growth(call: Callable[[], object]) -> list[int]:
    """Each rank's peak resident bytes during `call`, above those before it."""

    def peak() -> int:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    # Or memory that an earlier call freed would count as no growth.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    call()
    return instep.all_gather(peak() - before)


def _large(gloo: dist.ProcessGroup) -> tuple[list[str], Table]:
    ranks, base = dist.get_world_size(), torch.arange(float(_ELEMENTS))
    value = {f"array{i}": (base + i + dist.get_rank()).numpy() for i in range(_ARRAYS)}

    def on_gloo() -> Any:
        gathered: Any = [None] * ranks if dist.get_rank() == 0 else None
        dist.gather_object(value, gathered, group=gloo)
        return gathered

    def verify(name: str, gathered: Any) -> None:
        timing.require(len(gathered or []) == (ranks if dist.get_rank() == 0 else 0), name)
        for rank, arrays in enumerate(gathered or []):
            for i in range(_ARRAYS):
                timing.require((arrays[f"array{i}"] == (base + i + rank).numpy()).all(), name)

    calls = {"instep": lambda: instep.gather(value), "gloo": on_gloo}
    each = _ARRAYS * base.nbytes
    growths = {name: _peak_growth(call) for name, call in calls.items()}
    rows = [
        [name, f"{root / (each * ranks):.2f} times the data", timing.size(max(senders))]
        for name, (root, *senders) in growths.items()
    ]
    name = f"gather {_ARRAYS} arrays, {timing.size(each)} a rank"
    memory = Table("Growth of peak memory in that gather", ["", "root", "sender"], rows)
    return timing.against_gloo(name, timing.interleaved(calls, 5, verify=verify)), memory


def _small(gloo: dist.ProcessGroup) -> list[str]:
    everyone = [{"rank": rank, "loss": rank / 7, "name": "epoch"} for rank in range(gloo.size())]
    value = everyone[gloo.rank()]

    def on_gloo() -> Any:
        gathered: Any = [None] * len(everyone)
        dist.all_gather_object(gathered, value, group=gloo)
        return gathered

    medians = timing.interleaved(
        {"instep": lambda: instep.all_gather(value), "gloo": on_gloo},
        15,
        verify=lambda name, gathered: timing.require(gathered == everyone, name),
        burst=20,
    )
    return timing.against_gloo("all_gather a small dict", medians)


def measure() -> list[Table]:
    gloo = timing.gloo_group()
    large, memory = _large(gloo)
    return [Table("Python values", timing.AGAINST_GLOO, [_small(gloo), large]), memory]
