"""Sends each rank its tensors, from device to device where NCCL or its like can."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor

from instep._comm.communicator import Communicator


def trade(
    comm: Communicator, name: str, sent: list[list[Tensor]], device: torch.device
) -> list[list[Tensor]]:
    """Collective. A list for each rank, and from each. All ranks name the same type of device."""
    own, others = sent[comm.rank], [[] if at == comm.rank else x for at, x in enumerate(sent)]
    if comm.size == 1:
        return [own]
    is_staged = device.type == "cpu"
    if not is_staged:
        with comm.agree(name) as staged:
            staged.flag = comm.device_group(device) is None
        is_staged = staged.flag
    received = comm.all_to_all(name, others) if is_staged else _direct(comm, name, others, device)
    received[comm.rank] = own
    return received


def _direct(
    comm: Communicator, name: str, sent: list[list[Tensor]], device: torch.device
) -> list[list[Tensor]]:
    layouts = comm.all_to_all(name, [[(x.dtype, x.shape) for x in each] for each in sent])
    # All memory comes first, so that a rank that lacks it leaves nobody waiting in NCCL.
    with comm.agree(name):
        outgoing = [_room([(x.dtype, x.shape) for x in each], device) for each in sent]
        for (_, views), tensors in zip(outgoing, sent, strict=True):
            for view, tensor in zip(views, tensors, strict=True):
                view.copy_(tensor)
        incoming = [_room(layout, device) for layout in layouts]
    flats = [flat for flat, _ in incoming], [flat for flat, _ in outgoing]
    comm.on_device(name, device, functools.partial(dist.all_to_all, *flats))
    with comm.agree(name):
        return [views for _, views in incoming]


def _room(
    layout: list[tuple[torch.dtype, torch.Size]], device: torch.device
) -> tuple[Tensor, list[Tensor]]:
    """Bytes, and tensors that lie in them."""
    sizes = [dtype.itemsize * shape.numel() for dtype, shape in layout]
    aligned = [size + -size % torch.complex128.itemsize for size in sizes]
    flat = torch.empty(sum(aligned), dtype=torch.uint8, device=device)
    parts = zip(flat.split(aligned), sizes, layout, strict=True) if layout else ()
    return flat, [part[:size].view(dtype).view(shape) for part, size, (dtype, shape) in parts]
