"""dist.all_reduce of 4 bytes on 2 ranks: instep against a C++ backend that does nothing.

    python benchmarks/call_overhead.py

Both are timed in a loop, and one call at a time between other work, as `instep bench` times them.
Take the median of three runs.
"""

import subprocess
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import instep
from instep._cli.bench import timing
from instep._torch import adapter, toolchain


def measure(library: str, calls: int) -> dict[str, float]:
    torch.ops.load_library(library)
    idle = dist.ProcessGroup(dist.HashStore(), instep.rank(), instep.world_size())
    torch.ops.idle_backend.install(idle.boxed())
    tensor = torch.zeros(1)

    def calls_on(group: dist.ProcessGroup) -> None:
        for _ in range(calls):
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group)

    return timing.interleaved(
        {"instep": lambda: calls_on(dist.group.WORLD), "idle": lambda: calls_on(idle)},
        200,
        burst=20 if calls == 1 else 1,
        before=lambda: tensor.fill_(instep.rank()),
        verify=lambda name, _: timing.require(
            tensor == (instep.rank() if name == "idle" else 1), name
        ),
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        library, source = f"{folder}/idle.so", Path(__file__).with_name("idle_backend.cpp")
        compiler = [*(adapter.find_compiler() or ["c++"]), *toolchain.compile_flags()]
        subprocess.run([*compiler, source, "-o", library, *toolchain.link_flags()], check=True)
        for method, calls in (("in a loop", 1000), ("one at a time", 1)):
            medians = instep.spawn(measure, 2, library, calls)[0]
            ours, idle = (seconds / calls for seconds in medians.values())
            times = f"instep {timing.duration(ours)}, no-op {timing.duration(idle)}"
            print(f"{method}: {times}, {ours / idle:.2f} times")


if __name__ == "__main__":
    main()
