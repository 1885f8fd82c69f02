"""Keeps the ranks together while they run a model that FSDP has sharded.

Each of its units gathers its weights from all ranks, and would wait for one that has raised. So the
ranks agree before each unit, and a rank that has raised says so there.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch import nn

from instep._comm.communicator import Agreement, Communicator
from instep._torch import fsdp


class Sharding:
    """Of some modules. It is false if none of them is sharded."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.units = fsdp.units_of(modules)
        self.of_first_generation = {key: x for key, x in modules.items() if fsdp.is_fsdp1(x)}
        self._modules = list(filter(fsdp.is_fsdp2, modules.values()))
        self._all_know = False

    def __bool__(self) -> bool:
        return bool(self.units or self.of_first_generation)

    def reset(self) -> None:
        for each in self._modules:
            fsdp.reset(each)

    def require_group(self, comm: Communicator, name: str) -> None:
        """Local."""
        for unit in self.units:
            ranks = ranks_of(comm)
            mesh = sorted(unit.shards[0].parameter.device_mesh.mesh.flatten().tolist())
            if mesh != sorted(ranks):
                raise ValueError(
                    f"FSDP has sharded {unit.name} over the ranks {mesh}, but {name}() runs on "
                    f"{ranks}. Call it on all of the former, and outside callbacks such as once's"
                )

    @contextlib.contextmanager
    def meeting(self, comm: Communicator, name: str, place: str) -> Iterator[Agreement]:
        """Within `lockstep`, an agreement that all ranks have come to one place."""
        self._all_know = True
        with comm.agree(name, next_sharded_module=place) as call:
            yield call
        self._all_know = False

    @contextlib.contextmanager
    def lockstep(self, comm: Communicator, name: str) -> Iterator[None]:
        """If the block raises on one rank, it raises on all."""

        def meet(place: str, *_: object) -> None:
            with self.meeting(comm, name, place):
                pass

        self._all_know = False
        with contextlib.ExitStack() as hooks:
            for unit in self.units:
                hooks.enter_context(unit.before_gathering(functools.partial(meet, unit.name)))
            for key, module in self.of_first_generation.items():
                hook = torch.compiler.disable(functools.partial(meet, key or "the model"))
                hooks.enter_context(module.register_forward_pre_hook(hook, prepend=True))
            try:
                yield
                meet("none")
            except BaseException:
                if self._all_know:
                    raise
                with comm.agree(name):
                    raise


def ranks_of(comm: Communicator) -> list[int]:
    """In torch's default group."""
    group = comm.torch_group
    return [dist.get_rank()] if group is None else dist.get_process_group_ranks(group)
