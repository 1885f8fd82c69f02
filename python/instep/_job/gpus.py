"""Chooses each rank's GPU, and decides for all ranks together whether NCCL can serve them."""

import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist

from instep import _core
from instep._comm.communicator import Communicator
from instep._comm.mismatch import rank_list

KIND, BACKEND = "cuda", "nccl"

_NAME = "init"


def select(comm: Communicator, local_rank: int) -> torch.device | None:
    """Collective. Returns this rank's GPU, if every rank has NCCL and a GPU of its own."""
    with comm.agree(_NAME) as seen:
        seen.flag = has_gpu = torch.cuda.is_available()
        current = torch.cuda.current_device() if has_gpu and torch.cuda.is_initialized() else 0
    if not seen.flag:
        return None
    # A rank on the first GPU may have chosen it or not; its neighbours show which.
    machine = _core.machine()
    chosen = any(
        index for place, index in comm.all_gather(_NAME, (machine, current)) if place == machine
    )
    with comm.agree(_NAME):
        if has_gpu and not chosen:
            torch.cuda.set_device(current := local_rank % torch.cuda.device_count())
        own = _identify(machine, current) if has_gpu and dist.is_nccl_available() else None
    obstacle = _obstacle(comm.all_gather(_NAME, own))
    if obstacle and comm.rank == 0:
        warnings.warn(
            f"instep.init() sends CUDA tensors through the CPU instead of NCCL, because {obstacle}",
            stacklevel=4,
        )
    return None if obstacle else torch.device(KIND, current)


def binding(device: torch.device) -> torch.device | None:
    """For `device_id`, which torch takes only for the one kind that it calls the accelerator."""
    accelerator = torch.accelerator.current_accelerator()
    return device if accelerator is not None and accelerator.type == device.type else None


def _identify(machine: str, index: int) -> str:
    """An index will not do where a launcher shows each rank one GPU, as its first."""
    if torch.cuda.is_initialized():
        return str(torch.cuda.get_device_properties(index).uuid)
    return f"{machine}/{index}"


def _obstacle(gpus: Sequence[str | None]) -> str | None:
    if without := [rank for rank, gpu in enumerate(gpus) if gpu is None]:
        return f"there is no GPU or no NCCL on {rank_list(without)}"
    if sharing := [rank for rank, gpu in enumerate(gpus) if gpus.count(gpu) > 1]:
        return f"GPUs are shared by {rank_list(sharing)}"
    return None
