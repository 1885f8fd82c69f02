"""Sums, means and extremes of numbers and tensors, in whatever structure."""

import functools
import numbers
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch

from instep._comm.communicator import Communicator
from instep._job.lookup import Group, communicator_of

T = TypeVar("T")
Path = tuple[Any, ...]


def combine(value: T, *, op: str = "sum", group: Group = None) -> T:
    """The ranks' numbers or tensors, or dicts or lists of them, reduced by `op`; not in place.

    A rank that passes None adds nothing, and does not count in a mean.
    """
    comm = communicator_of(group)
    leaves: dict[Path, Any] = {}
    with comm.agree("combine", op=op):
        if op not in ("sum", "mean", "min", "max"):
            raise ValueError(f'op must be "sum", "mean", "min" or "max", not {op!r}')
        outline = None if value is None else _map(value, functools.partial(_note, leaves, op))
    outlines = comm.all_gather("combine", outline)
    givers = [rank for rank, each in enumerate(outlines) if each is not None]
    if not givers:
        return value
    by_rank: dict[int, dict[Path, Any]] = {rank: {} for rank in givers}
    for rank in givers:
        _map(outlines[rank], by_rank[rank].setdefault)
    _check_alike(comm, by_rank)

    results = {}
    for path, first in by_rank[givers[0]].items():
        if isinstance(first, _Array):
            results[path] = _reduce_array(comm, first, leaves.get(path), op, len(givers))
        else:
            results[path] = _reduce_numbers([by_rank[rank][path] for rank in givers], op)
    own = outlines[givers[0]] if value is None else value
    return cast(T, _map(own, lambda path, _: results[path]))


class _Array:
    """Stands for a tensor or NumPy array in the outline that ranks compare."""

    def __init__(self, tensor: torch.Tensor, is_numpy: bool) -> None:
        self.dtype, self.shape, self.is_numpy = tensor.dtype, tuple(tensor.shape), is_numpy

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def _map(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    if isinstance(value, Mapping):
        return {key: _map(item, change, (*path, key)) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [_map(item, change, (*path, index)) for index, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return change(path, value)


def _name(path: Path) -> str:
    return "value" + "".join(f"[{key!r}]" for key in path)


def _note(leaves: dict[Path, Any], op: str, path: Path, leaf: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(leaf, numpy.generic):
        leaf = leaf.item()
    is_numpy = bool(numpy and isinstance(leaf, numpy.ndarray))
    if is_numpy:
        leaf = torch.from_numpy(leaf.copy())
    if isinstance(leaf, torch.Tensor):
        if leaf.layout != torch.strided or (leaf.is_floating_point() and leaf.itemsize == 1):
            raise TypeError(f"{_name(path)} must be dense, and not of 8-bit floats")
        unordered = leaf.is_complex()
    elif isinstance(leaf, numbers.Number):
        unordered = isinstance(leaf, complex)
    else:
        raise TypeError(f"{_name(path)} is a {type(leaf).__name__}, not a number or a tensor")
    if unordered and op in ("min", "max"):
        raise TypeError(f"{_name(path)} is complex, and has no {op}")
    leaves[path] = leaf
    return _Array(leaf, is_numpy) if isinstance(leaf, torch.Tensor) else leaf


def _check_alike(comm: Communicator, by_rank: dict[int, dict[Path, Any]]) -> None:
    def kind(leaves: dict[Path, Any], path: Path) -> str:
        if path not in leaves:
            return "missing"
        return str(leaves[path]) if isinstance(leaves[path], _Array) else "a number"

    (first, expected), *others = by_rank.items()
    for rank, leaves in others:
        for path in (*expected, *leaves):
            if kind(leaves, path) != kind(expected, path):
                comm.mismatch(
                    f"ranks disagree in combine(): {_name(path)} is {kind(expected, path)} on "
                    f"rank {first}, but {kind(leaves, path)} on rank {rank}",
                    [rank],
                )


def _reduce_numbers(values: list[Any], op: str) -> Any:
    """In Python, whose integers do not overflow. NaN wins, as it does in tensors."""
    if op in ("sum", "mean"):
        return sum(values) if op == "sum" else sum(values) / len(values)
    return next((v for v in values if v != v), min(values) if op == "min" else max(values))


def _neutral(dtype: torch.dtype, op: str) -> float:
    if op in ("sum", "mean"):
        return 0
    if dtype == torch.bool:
        return op == "min"
    if dtype.is_floating_point:
        return torch.inf if op == "min" else -torch.inf
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min


def _reduce_array(
    comm: Communicator, like: _Array, own: torch.Tensor | None, op: str, givers: int
) -> Any:
    # Integers and booleans add up in int64, as in torch.sum, and their mean is float64.
    dtype, whole = like.dtype, not (like.dtype.is_floating_point or like.dtype.is_complex)
    if whole and op in ("sum", "mean"):
        dtype = torch.int64
    working = torch.float32 if op == "mean" and dtype.itemsize == 2 else dtype
    if own is None:
        result = torch.full(like.shape, _neutral(dtype, op), dtype=working, device="cpu")
    else:
        result = torch.empty(like.shape, dtype=working, device="cpu").copy_(own.detach())
    comm.core.all_reduce(result, "sum" if op == "mean" else op, "combine()")
    if op == "mean":
        result = result.double() / givers if whole else (result / givers).to(dtype)
    if like.is_numpy:
        return result.numpy()
    return result if own is None else result.to(own.device)
