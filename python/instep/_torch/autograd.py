"""What instep needs of autograd's graph and engine."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def runs_backward() -> bool:
    """Whether this thread is working on a backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)


def gradient_type(leaf: Tensor) -> torch.dtype | None:
    """The leaf's `grad_dtype`, where torch has that. None allows any."""
    return getattr(leaf, "grad_dtype", leaf.dtype)


def zero_gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf, dtype=gradient_type(leaf))


def leaves_of(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Every leaf that a backward pass from `tensors` would reach; some may come twice."""
    seen = set()
    for tensor in tensors:
        if tensor.is_leaf and tensor.requires_grad:
            yield tensor
        nodes = [tensor.grad_fn]
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
                if isinstance(node, torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
                    yield node.variable


def depends_on(result: Tensor, term: Tensor) -> bool:
    """Without a graph, only whether they are one tensor."""
    nodes, seen = [result.grad_fn], {None}
    while nodes and result is not term and term.grad_fn is not None:
        if (node := nodes.pop(0)) is term.grad_fn:
            return True
        if node is not None and node not in seen:
            seen.add(node)  # type: ignore[arg-type]
            nodes += [earlier for earlier, _ in node.next_functions]
    return result is term


def versions_of(tensors: Collection[Tensor]) -> list[int]:
    try:
        return [each._version for each in tensors]
    except RuntimeError:
        return list(map(version_of, tensors))


def version_of(tensor: Tensor) -> int:
    """Grows with each write in place, except through `.data` or to an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def hooks_of(tensor: Tensor) -> tuple[dict[int, Any] | None, ...]:
    """The tensor's own tables of hooks; None for one that is yet to be made."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks
