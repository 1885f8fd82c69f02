"""Decides whether a sum of tensors goes through torch's NCCL group instead of the core."""

import torch
import torch.distributed as dist

from instep._job.lookup import Group, checked


def nccl_carries(group: Group, device: torch.device) -> bool:
    """Local. NCCL's calls are not checked, so the ranks must agree on the answer first."""
    if device.type != "cuda" or (known := checked(group)) is None:
        return False
    return "cuda:nccl" in dist.get_backend_config(known)
