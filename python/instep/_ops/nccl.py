"""Decides whether a sum of tensors goes through NCCL, or its like, instead of the core."""

import torch

from instep._job.lookup import Group, checked
from instep._torch import c10d


def nccl_carries(group: Group, device: torch.device) -> bool:
    """Local. NCCL's calls may be unchecked, so the ranks must agree on the answer first."""
    known = checked(group)
    return known is not None and c10d.has_device_backend(known, device)
