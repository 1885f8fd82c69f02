"""dist.all_reduce of float32 on instep and on Gloo."""

import torch
import torch.distributed as dist

from instep._cli.bench import timing
from instep._cli.table import Table

SIZES = (4, 4 << 10, 64 << 10, 1 << 20, 25 << 20)


def compare(size: int, gloo: dist.ProcessGroup, repeats: int = 15) -> dict[str, float]:
    pattern = (torch.arange(size // 4) % 1000).float()
    ranks = dist.get_world_size()
    mine, expected = pattern + dist.get_rank(), pattern * ranks + ranks * (ranks - 1) // 2
    tensor = torch.empty_like(mine)
    return timing.interleaved(
        {
            "instep": lambda: dist.all_reduce(tensor),
            "gloo": lambda: dist.all_reduce(tensor, group=gloo),
        },
        repeats,
        before=lambda: tensor.copy_(mine),
        verify=lambda name, _: timing.require(torch.equal(tensor, expected), name),
        burst=20 if size <= 1 << 20 else 3,
    )


def measure() -> list[Table]:
    gloo = timing.gloo_group()
    rows = [timing.against_gloo(timing.size(size), compare(size, gloo)) for size in SIZES]
    return [Table("dist.all_reduce, float32", timing.AGAINST_GLOO, rows)]
