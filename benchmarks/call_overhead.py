"""dist.all_reduce of 4 bytes on 2 ranks: instep against a C++ backend that does nothing."""

import subprocess
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import instep
from instep._cli.bench import timing
from instep._torch import adapter

CALLS = 1000


def measure(library: str) -> dict[str, float]:
    torch.ops.load_library(library)
    idle = dist.ProcessGroup(dist.HashStore(), instep.rank(), instep.world_size())
    torch.ops.idle_backend.install(idle.boxed())
    tensor = torch.zeros(1)

    def calls_on(group: dist.ProcessGroup) -> None:
        for _ in range(CALLS):
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group)

    return timing.interleaved(
        {"instep": lambda: calls_on(dist.group.WORLD), "idle": lambda: calls_on(idle)},
        200,
        before=lambda: tensor.fill_(instep.rank()),
        verify=lambda name, _: timing.require(
            tensor == (instep.rank() if name == "idle" else 1), name
        ),
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        library, source = f"{folder}/idle.so", Path(__file__).with_name("idle_backend.cpp")
        compiler = [*(adapter.find_compiler() or ["c++"]), *adapter.compile_flags()]
        subprocess.run([*compiler, source, "-o", library, *adapter.link_flags()], check=True)
        ours, idle = (seconds / CALLS for seconds in instep.spawn(measure, 2, library)[0].values())
    print(f"instep {timing.duration(ours)}, no-op {timing.duration(idle)}: {ours / idle:.2f} times")


if __name__ == "__main__":
    main()
