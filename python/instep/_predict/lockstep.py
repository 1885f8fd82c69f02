"""Keeps the ranks together while they run a model that FSDP has sharded.

Each of its units gathers its weights from all ranks, and would wait for one that has raised. So the
ranks agree before each unit, and a rank that has raised says so there.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from instep._comm.communicator import Communicator
from instep._torch import objects


@contextlib.contextmanager
def lockstep(comm: Communicator, name: str, units: Mapping[str, nn.Module]) -> Iterator[None]:
    """If the block raises on one rank, it raises on all."""
    all_know = False

    def meet(unit: str, *_: object) -> None:
        nonlocal all_know
        all_know = True
        with comm.agree(name, next_sharded_module=unit):
            pass
        all_know = False

    with contextlib.ExitStack() as hooks:
        for key, unit in units.items():
            hook = torch.compiler.disable(functools.partial(meet, key or "the model"))
            hooks.enter_context(unit.register_forward_pre_hook(hook, prepend=True))
        try:
            yield
            meet("none")
        except Exception:
            for unit in units.values():
                objects.end_fsdp_forward(unit)
            if all_know:
                raise
            with comm.agree(name):
                raise
