"""The weighted mean of the ranks' models, once."""

import math
import struct

import torch
import torch.distributed as dist
from torch import Tensor, nn

from instep import _core
from instep._job.lookup import Group, checked, communicator_of
from instep._support import checks
from instep.federated._state import State

_NAME = "average"


def average(model: nn.Module, weight: float, *, group: Group = None) -> None:
    """Replaces the parameters and buffers by their mean, in which this rank counts `weight`."""
    comm = communicator_of(group)
    with comm.agree(_NAME) as call:
        state = State(model)
        weight = checks.number("weight", weight)
        if weight > 0:
            _require_finite(state)
        call.flag = not _suits_nccl(state, group)
    state.require_same(comm, _NAME)
    weights = comm.core.move_bytes("all_gather", 0, f"{_NAME}()", [struct.pack("<d", weight)])
    total = math.fsum(struct.unpack("<d", each)[0] for each in weights)
    if total == 0:
        raise ValueError(
            "every rank's weight is 0, so there is no average. The model is unchanged."
        )
    if call.flag:
        with state.writable() as tensors:
            _core.average(comm.core, tensors, weight, total)
    else:
        _average_through_nccl(state, weight, total, group)


def _require_finite(state: State) -> None:
    """A buffer may hold infinities, as a mask does."""
    tensors, count = state.tensors(), state.parameter_count
    if all(tensor.is_cpu for tensor in tensors):
        tensors = state.readable()
        index = _core.find_diverged(tensors[:count], None)
        if index is None and (buffer := _core.find_nan(tensors[count:])) is not None:
            index = count + buffer
    else:
        faults = (
            each.isnan() if i >= count else ~each.isfinite() for i, each in enumerate(tensors)
        )
        index = next((i for i, fault in enumerate(faults) if fault.any()), None)
    if index is not None:
        raise ValueError(
            f"{state.layout[index].name!r} holds NaN or infinity; pass the weight 0 to leave this "
            "rank's model out"
        )


def _suits_nccl(state: State, group: Group) -> bool:
    tensors = state.tensors()
    return (
        all(each.is_cuda and each.device == tensors[0].device for each in tensors)
        and not any(each.is_complex() for each in tensors)
        and (known := checked(group)) is not None
        and "nccl" in dist.get_backend_config(known)
    )


def _average_through_nccl(state: State, weight: float, total: float, group: Group) -> None:
    tensors = [tensor.detach() for tensor in state.tensors()]
    vector = torch.zeros(state.length, dtype=torch.float64, device=tensors[0].device)
    pieces = vector.split([tensor.numel() for tensor in tensors])
    parts: list[Tensor] = [a.view(b.shape) for a, b in zip(pieces, tensors, strict=True)]
    if weight > 0:
        for part, tensor in zip(parts, tensors, strict=True):
            part.add_(tensor.double(), alpha=weight)
    dist.all_reduce(vector, group=group)
    vector.div_(vector.new_tensor(total))  # CUDA would multiply by a plain number's reciprocal.
    pairs = zip(parts, tensors, strict=True)
    state.assign([part if like.is_floating_point() else part.round_() for part, like in pairs])
