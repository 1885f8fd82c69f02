"""The sums of what a callback passes to `step.add`."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

Added = dict[str, Any]


def add_to(added: Added, values: Mapping[str, Any]) -> None:
    for name, given in values.items():
        value = _widened(name, given)
        if name not in added:
            added[name] = value
        elif getattr(value, "shape", ()) == getattr(added[name], "shape", ()):
            added[name] = added[name] + value
        else:
            raise ValueError(f"step.add() got values of different shapes for {name}")


def sum_of(everyones: Iterable[Added]) -> Added:
    """In the order of the micro-batches."""
    totals: Added = {}
    for added in everyones:
        add_to(totals, added)
    return totals


def _widened(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        is_whole = not (value.is_floating_point() or value.is_complex())
        dtype = torch.int64 if is_whole else torch.promote_types(value.dtype, torch.float32)
        return value.detach().as_subclass(Tensor).to(dtype, copy=True)
    if getattr(value, "shape", None) == ():  # Of NumPy.
        value = value.item()
    if not isinstance(value, numbers.Number):
        raise TypeError(f"{name} must be a number or a tensor, not {type(value).__name__}")
    return int(value) if isinstance(value, bool) else value
