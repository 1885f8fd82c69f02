"""Decides whether a sum of tensors goes through torch's NCCL group instead of the core."""

from collections.abc import Iterable

import torch
import torch.distributed as dist

from instep._lookup import Group, checked


def nccl_carries(group: Group, devices: Iterable[torch.device]) -> bool:
    """Local. NCCL's calls are not checked, so the ranks must agree on the answer first."""
    known = checked(group)
    if known is None or any(device.type != "cuda" for device in devices):
        return False
    return "cuda:nccl" in dist.get_backend_config(known)
