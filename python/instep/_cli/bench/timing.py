"""How the benchmarks time their candidates and word the results."""

import time
from collections.abc import Callable, Mapping
from typing import cast

import torch
import torch.distributed as dist

import instep
from instep._cli.table import Table as Table
from instep._torch import c10d


def interleaved(
    candidates: Mapping[str, Callable[[], object]],
    repeats: int,
    *,
    before: Callable[[], object] = lambda: None,
    verify: Callable[[str, object], object] = lambda name, result: None,
    burst: int = 1,
) -> dict[str, float]:
    """Each candidate's median seconds per call on the slowest rank. Collective.

    The candidates take turns of `burst` calls, so that noise hits them alike. `before` and
    `verify` run around each call, untimed. The first turn is a warm-up.
    """
    seconds = torch.zeros(len(candidates), repeats + 1, burst, dtype=torch.float64)
    for turn in range(repeats + 1):
        for index, (name, candidate) in enumerate(candidates.items()):
            for call in range(burst):
                before()
                instep.barrier()
                start = time.perf_counter()
                result = candidate()
                elapsed = time.perf_counter() - start
                instep.barrier()  # Verifying must take no core from a rank still in the call.
                seconds[index, turn, call] = elapsed
                verify(name, result)
                del result
    medians = instep.combine(seconds[:, 1:], op="max").flatten(1).quantile(0.5, dim=1)
    return dict(zip(candidates, medians.tolist(), strict=True))


def require(condition: object, what: str) -> None:
    if not condition:
        raise RuntimeError(f"the benchmark got a wrong result: {what}")


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def size(count: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{count / scale:.4g} {unit}"
    return f"{count:.0f} B"


def gloo_group() -> dist.ProcessGroup:
    """All ranks, on the real Gloo."""
    group = cast(dist.ProcessGroup, dist.new_group(backend="gloo"))
    if c10d.cpu_backend(group).name() != "gloo":
        raise RuntimeError("unset INSTEP_REPLACE_GLOO to compare instep with Gloo")
    return group


def against_gloo(name: str, medians: Mapping[str, float]) -> list[str]:
    """A row under AGAINST_GLOO."""
    ours, theirs = medians["instep"], medians["gloo"]
    return [name, duration(ours), duration(theirs), f"{theirs / ours:.1f}"]


AGAINST_GLOO = ["", "instep", "Gloo", "times faster"]
