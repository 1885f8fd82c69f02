"""The weighted mean of the ranks' models, once."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from instep import _core
from instep._comm.communicator import Communicator
from instep._job.lookup import Group, communicator_of
from instep._support import checks
from instep.federated._frozen import frozen_on_all, unlike_on_some
from instep.federated._state import State

_NAME = "average"


def average(model: nn.Module, weight: float, *, group: Group = None) -> None:
    """Replaces the parameters and buffers by their weighted mean over the ranks. Collective.

    Sums are taken in float64, and integer buffers round to the nearest.

    Args:
        model: This rank's model, which is changed in place.
        weight: How much this rank counts, such as its number of samples. With 0 it adds nothing,
            whatever its model holds.
        group: A torch process group; by default all ranks.

    Raises:
        TypeError, ValueError: An argument is bad, the model holds NaN or an infinite parameter, or
            all weights are 0. The models are unchanged.
        RemoteError: Another rank had such an error, or too little memory. The group stays usable.
        MismatchError: The ranks' models differ in the name, shape or dtype of a tensor.

    Notes:
        - A parameter that is frozen and alike on all ranks is not sent. Integers above 2^53 lose
          their last bits. The model may be in DDP.
        - CUDA tensors go through NCCL if the group has it.
    """
    comm = communicator_of(group)
    with comm.agree(_NAME) as freezing:
        whole = State(model, summed=False)
        weight = checks.number("weight", weight)
        freezing.flag = not all(each.requires_grad for each in model.parameters())
    whole.require_same(comm, _NAME)
    names = set(whole.names)
    if freezing.flag:
        frozen = frozen_on_all(comm, _NAME, model)
        names -= frozen - unlike_on_some(comm, _NAME, State(model, frozen, summed=False))
    average_part(comm, model, names, weight)


def average_part(comm: Communicator, model: nn.Module, names: set[str], weight: float) -> None:
    with comm.agree(_NAME) as by_core:
        state = State(model, names)
        if weight > 0:
            _require_finite(state)
        by_core.flag = not names or not _suits_nccl(comm, state)
    if by_core.flag:
        with state.writable_together(comm, _NAME) as tensors:
            _core.average(comm.core, tensors, weight)
    else:
        _average_through_nccl(comm, state, weight)


def _require_finite(state: State) -> None:
    samples = [_telling_values(tensor.detach()) for tensor in state.tensors()]
    if (index := _core.find_unfit(samples, state.parameter_count)) is not None:
        raise ValueError(
            f"{state.layout[index].name!r} holds NaN or infinity; pass the weight 0 to leave this "
            "rank's model out"
        )


def _telling_values(tensor: Tensor) -> Tensor:
    """From a device only the extremes come, in which any NaN or infinity shows."""
    if tensor.is_floating_point() and not tensor.is_cpu and tensor.numel():
        tensor = torch.stack(tensor.aminmax())
    return tensor.cpu().contiguous()


def _suits_nccl(comm: Communicator, state: State) -> bool:
    tensors = state.tensors()
    device = tensors[0].device
    return comm.device_group(device) is not None and all(
        each.device == device and not each.is_complex() for each in tensors
    )


def _average_through_nccl(comm: Communicator, state: State, weight: float) -> None:
    total = _core.total_weight(comm.core, weight)
    with comm.agree(_NAME):
        tensors = [tensor.detach() for tensor in state.tensors()]
        vector = torch.zeros(state.length, dtype=torch.float64, device=tensors[0].device)
        pieces = vector.split([tensor.numel() for tensor in tensors])
        pairs = [(a.view(b.shape), b) for a, b in zip(pieces, tensors, strict=True)]
        if weight > 0:
            for part, tensor in pairs:
                part.add_(tensor.double(), alpha=weight)
    comm.on_device(_NAME, vector.device, lambda group: dist.all_reduce(vector, group=group))
    with comm.agree(_NAME):
        vector.div_(vector.new_tensor(total))  # CUDA would multiply by a number's reciprocal.
        state.assign([part if like.is_floating_point() else part.round_() for part, like in pairs])
