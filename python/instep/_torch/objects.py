"""The private parts of tensors and modules."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._tensor import _rebuild_from_type_v2
from torch._utils import _get_obj_state


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table, which unlike named_buffers() has those that are None."""
    return module._buffers


def pickles_its_storage(kind: type[Tensor]) -> bool:
    """Unlike a Parameter, or a subclass that wraps other tensors."""
    return (
        kind.__reduce_ex__ is Tensor.__reduce_ex__
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def _same(tensor: Tensor) -> Tensor:
    return tensor


def reduce_to_plain(tensor: Tensor) -> tuple[Any, ...]:
    """For pickle: a subclass as a plain tensor, its type and its attributes."""
    with torch._C.DisableTorchFunctionSubclass():
        plain = tensor.as_subclass(Tensor)
    return _rebuild_from_type_v2, (_same, type(tensor), (plain,), _get_obj_state(tensor))
