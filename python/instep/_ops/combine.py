"""Sums, means and extremes of numbers and tensors, in whatever structure."""

import numbers
import sys
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch

from instep._comm.communicator import Communicator
from instep._comm.mismatch import rank_list
from instep._job.lookup import Group, communicator_of
from instep._ops import fillers
from instep._support import checks
from instep._torch import pytree
from instep._torch.pytree import Path

T = TypeVar("T")
_NAME = "combine"


def combine(value: T, *, op: str = "sum", differentiable: bool = True, group: Group = None) -> T:
    """Reduces the ranks' numbers or tensors, on every rank; not in place. Collective.

    Args:
        value: A number, tensor or NumPy array, or dicts, lists and tuples of them, with the same
            keys, shapes and dtypes on every rank. None adds nothing, and does not count in a mean.
        op: "sum", "mean", "min" or "max".
        differentiable: Whether gradients pass through, as they do through `all_gather_rows`: a
            value gets that of the sum of the ranks' losses, and backward() is collective.
        group: A torch process group; by default all ranks.

    Returns:
        The same structure with the results. Tensors are on their own device.
        Integer and bool tensors sum in int64, and their mean is float64.

    Raises:
        TypeError, ValueError: `op` is unknown, or `value` holds something that it cannot reduce;
            a sum may hold a Loader's fillers; or, on every rank, only some ranks' value requires
            grad.
        RemoteError: Another rank had such an error, or too little memory. The group stays usable.
        MismatchError: The ranks differ in `op`, or in a key, shape or dtype.
    """
    comm = communicator_of(group)
    leaves: dict[Path, Any] = {}
    build: Any = None

    def prepare() -> tuple[list[Any], int, str]:
        nonlocal build
        checks.choice("op", op, ("sum", "mean", "min", "max"))
        outline = None
        if value is not None:
            given, build = pytree.flatten(value)
            outline = {path: _note(leaves, op, path, leaf) for path, leaf in given.items()}
            if op in ("sum", "mean"):
                fillers.check_terms(_NAME, leaves.values())
        live = [path for path, leaf in leaves.items() if differentiable and _needs_gradient(leaf)]
        return [(outline, live)], 0, f"op={op!r}" + ", differentiable=False" * (not differentiable)

    outlines, lives = zip(*comm.exchange(_NAME, "all_gather", prepare), strict=True)
    by_rank = {rank: each for rank, each in enumerate(outlines) if each is not None}
    if not by_rank:
        return value
    _check_alike(comm, by_rank)
    giver, first = next(iter(by_rank.items()))
    if len(by_rank) < comm.size:
        structure = comm.broadcast(_NAME, build and build(dict.fromkeys(first, 0)), giver)
        build = build or pytree.flatten(structure)[1]

    arrays = {path: each for path, each in first.items() if isinstance(each, _Array)}
    results = _reduce_arrays(comm, arrays, leaves, op, len(by_rank)) if arrays else {}
    for path in first.keys() - arrays.keys():
        results[path] = _reduce_numbers([outline[path] for outline in by_rank.values()], op)
    if live := [path for path in arrays if any(path in each for each in lives)]:
        _carry_gradients(comm, group, op, live, lives, leaves, results)
    return cast(T, build(results))


def _needs_gradient(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.requires_grad and torch.is_grad_enabled()


def _carry_gradients(
    comm: Communicator,
    group: Group,
    op: str,
    live: list[Path],
    by_rank: Sequence[list[Path]],
    leaves: dict[Path, Any],
    results: dict[Path, Any],
) -> None:
    for path in live:
        if detached := [rank for rank, paths in enumerate(by_rank) if path not in paths]:
            raise ValueError(
                f"{_NAME}() got a {_name(path)} that requires grad, but none from "
                f"{rank_list(detached)}. Every rank takes part in backward(), so one without "
                "samples passes a sum over its model's output sliced [:0]. If no gradient is "
                "wanted, pass differentiable=False"
            )
    shares: list[Any] = [1 / comm.size if op == "mean" else 1] * len(live)
    if op in ("min", "max"):  # Ranks that tie split the gradient, as the elements of amax do.
        holds = [leaves[path] == results[path] for path in live]
        ties = combine(holds, group=group)
        shares = [own / count.clamp(min=1) for own, count in zip(holds, ties, strict=True)]
    known = [results[path] for path in live], shares, group
    results.update(zip(live, _Combined.apply(known, *(leaves[path] for path in live)), strict=True))


class _Combined(torch.autograd.Function):
    """One node for all of a call's tensors, so that every rank's backward pass makes one call."""

    @staticmethod
    def forward(ctx: Any, known: tuple[Any, ...], *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results, ctx.shares, ctx.group = known
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        sums = combine(gradients, group=ctx.group)
        return None, *(total * share for total, share in zip(sums, ctx.shares, strict=True))


class _Array:
    """Stands for a tensor or NumPy array in the outline that ranks compare."""

    def __init__(self, tensor: torch.Tensor, is_numpy: bool) -> None:
        self.dtype, self.shape, self.is_numpy = tensor.dtype, tuple(tensor.shape), is_numpy

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def _name(path: Path) -> str:
    return f"value{pytree.subscripts(path)}"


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


def _reduce_arrays(
    comm: Communicator, arrays: dict[Path, _Array], own: dict[Path, Any], op: str, givers: int
) -> dict[Path, Any]:
    with comm.agree(_NAME):
        results = {path: _operand(like, own.get(path), op) for path, like in arrays.items()}
    for path in arrays:
        comm.core.all_reduce(results[path], "sum" if op == "mean" else op, f"{_NAME}()")
    with comm.agree(_NAME):
        for path, like in arrays.items():
            result = results[path]
            if op == "mean":
                whole = _is_whole(like.dtype)
                result = result.double() / givers if whole else (result / givers).to(like.dtype)
            device = own[path].device if path in own else "cpu"
            results[path] = result.numpy() if like.is_numpy else result.to(device)
    return results


def _is_whole(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _operand(like: _Array, own: torch.Tensor | None, op: str) -> Any:
    """Integers and booleans add up in int64, as in torch.sum."""
    dtype = torch.int64 if _is_whole(like.dtype) and op in ("sum", "mean") else like.dtype
    working = torch.float32 if op == "mean" and dtype.itemsize == 2 else dtype
    if own is None:
        return torch.full(like.shape, _neutral(dtype, op), dtype=working, device="cpu")
    return torch.empty(like.shape, dtype=working, device="cpu").copy_(own.detach())
