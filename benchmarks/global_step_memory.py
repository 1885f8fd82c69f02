"""How much global_step adds to a rank's peak resident memory, at 10 and 100 batches a rank.

    python benchmarks/global_step_memory.py

It takes one step on 2 ranks, in batches of 4,096 rows with about 20 MiB of activations each. The
figure is the growth of VmHWM, which depends on the allocator; the manual's are from glibc 2.36.
"""

from pathlib import Path

import torch
from torch import nn

import instep

RANKS, BATCH_SIZE, FEATURES, WIDTH = 2, 4096, 8, 256


def peak_mib() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def growth(batch_count: int, recompute: bool) -> float:
    torch.manual_seed(0)
    hidden = [nn.Linear(FEATURES, WIDTH), nn.GELU(), nn.Dropout(), nn.LayerNorm(WIDTH), nn.GELU()]
    encoder = nn.Sequential(*hidden, nn.Linear(WIDTH, 4))
    instep.global_step(encoder, [([0, 1], torch.randn(2, FEATURES))], torch.std)  # Loads code.
    own_ids = torch.arange(instep.rank(), RANKS * batch_count * BATCH_SIZE, RANKS)
    batches = [(ids, torch.randn(BATCH_SIZE, FEATURES)) for ids in own_ids.split(BATCH_SIZE)]
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = peak_mib()
    instep.global_step(encoder, batches, torch.std, recompute=recompute)
    return peak_mib() - before


if __name__ == "__main__":
    for recompute in (True, False):
        for batch_count in (10, 100):
            root, other = instep.spawn(growth, RANKS, batch_count, recompute)
            print(f"{recompute=}, {batch_count} batches: root {root:.0f}, other {other:.0f} MiB")
