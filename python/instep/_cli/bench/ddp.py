"""A DDP training step on instep, on Gloo, and with no communication."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

from instep._cli.bench import timing
from instep._cli.table import Table

_BATCH = 64
_SILENT = "no communication"
_COPYING = "DDP's own copies alone"


def _model(group: dist.ProcessGroup | None) -> DistributedDataParallel:
    torch.manual_seed(0)
    layers = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    return DistributedDataParallel(nn.Sequential(*layers), process_group=group)


def measure() -> list[Table]:
    models = {_SILENT: _model(None), "instep": _model(None), "Gloo": _model(timing.gloo_group())}
    # DDP copies the gradients into its buckets and out again, whatever the backend does.
    models[_COPYING] = _model(None)
    models[_COPYING].register_comm_hook(None, noop_hook)
    optimisers = {name: torch.optim.SGD(m.parameters(), lr=0.01) for name, m in models.items()}
    torch.manual_seed(dist.get_rank())
    inputs, labels = torch.rand(_BATCH, 784), torch.randint(10, (_BATCH,))

    def step(name: str) -> None:
        optimisers[name].zero_grad()
        with models[name].no_sync() if name == _SILENT else contextlib.nullcontext():
            nn.functional.cross_entropy(models[name](inputs), labels).backward()
        optimisers[name].step()

    steps = {name: functools.partial(step, name) for name in models}
    medians = timing.interleaved(steps, 20, burst=10)
    for pair in zip(models["instep"].parameters(), models["Gloo"].parameters(), strict=True):
        timing.require(torch.allclose(*pair, atol=1e-3), "the trained weights differ")
    rows = [
        [name, timing.duration(seconds), f"{seconds / medians[_SILENT]:.2f}"]
        for name, seconds in medians.items()
    ]
    title = f"DDP step of a 784-1024-1024-10 MLP with SGD, batch {_BATCH} per rank"
    return [Table(title, ["", "step", "ratio"], rows)]
