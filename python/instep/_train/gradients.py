"""One step's gradients: kept apart from earlier ones, summed over ranks, then added or dropped."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from instep import _core
from instep._comm.communicator import Communicator
from instep._comm.shared import Pool
from instep._job.lookup import Group
from instep._ops.nccl import nccl_carries
from instep._support import checks
from instep._torch.autograd import gradient_type, leaves_of, zero_gradient

T = TypeVar("T")

_BUCKET_BYTES = 16 << 20
UNUSED, SPARSE, DENSE = range(3)  # A parameter's gradient is the highest of the ranks' kinds.
# With `grad_dtype=None` a gradient has any type, and the widest of the ranks' is taken.
_TYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)


class NewGradients:
    """Inside the block, `.grad` of each watched leaf holds only what is new.

    Leaving it adds that to the earlier gradient; an exception puts the earlier one back.
    """

    def __init__(self) -> None:
        self._earlier: dict[Tensor, Tensor | None] = {}

    def __enter__(self) -> "NewGradients":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with torch.no_grad():
            for leaf, earlier in self._earlier.items():
                if failure or leaf.grad is None:
                    leaf.grad = earlier
                elif earlier is not None and earlier.is_sparse and not leaf.grad.is_sparse:
                    leaf.grad.add_(earlier)
                elif earlier is not None:
                    leaf.grad = earlier.add_(leaf.grad)  # In place: it may be a view of DDP's.

    def watch(self, tensors: Iterable[Tensor]) -> None:
        """Watches every leaf that a backward pass from `tensors` would reach."""
        for leaf in leaves_of(tensors):
            if leaf not in self._earlier:
                self._earlier[leaf], leaf.grad = leaf.grad, None


def backward(
    outputs: Sequence[Tensor], gradients: Sequence[Tensor] | None = None, *, retain: bool = False
) -> None:
    """Outside autocast, where a training loop would call it."""
    with contextlib.ExitStack() as stack:
        for kind in {"cpu", *(output.device.type for output in outputs)}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        torch.autograd.backward(outputs, gradients, retain_graph=retain)


def take_gradients(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    taken = [each.grad for each in parameters]
    for each in parameters:
        each.grad = None
    return taken


@torch.no_grad()
def set_gradients(parameters: Sequence[Tensor], values: Sequence[Tensor | None]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.grad = None if value is None else value.to(gradient_type(parameter))


def check_scaler(scaler: Any, parameters: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
    """Returns what scales a loss."""
    if scaler is None:
        return lambda loss: loss
    checks.instance("scaler", scaler, torch.amp.GradScaler, "a GradScaler")
    if parameters:  # Until it has scaled something it cannot step, and this rank may have no loss.
        scaler.scale(torch.zeros((), device=parameters[-1].device))
    return scaler.scale  # type: ignore[no-any-return]


def check_loss(source: str, wanted: str, loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"{source} must return {wanted}, not {type(loss).__name__}")
    if loss.numel() != 1 or loss.is_complex():
        raise ValueError(
            f"{source} must return a real scalar, not {loss.dtype} of shape {list(loss.shape)}"
        )
    return loss


def nothing_to_train(name: str) -> ValueError:
    return ValueError(
        "the loss depends on nothing that requires grad. If that is meant, as in an evaluation, "
        f"call {name}() under torch.no_grad()"
    )


@torch.no_grad()
def sum_over_ranks(
    comm: Communicator, name: str, group: Group, parameters: Sequence[Tensor]
) -> None:
    """Gives each parameter the sum of the ranks' gradients; None if no rank has one."""
    if comm.size == 1:
        return
    states = [
        (kind_of(each.grad), _type_of(each.grad), not nccl_carries(group, each.device))
        for each in parameters
    ]
    agreed = torch.tensor(states, dtype=torch.uint8, device="cpu")
    comm.core.all_reduce(agreed, "max", f"{name}()")
    sparse: list[Tensor] = []
    dense: dict[tuple[torch.dtype, bool], list[Tensor]] = {}
    with comm.agree(name):
        for parameter, (kind, widest, by_core) in zip(parameters, agreed.tolist(), strict=True):
            if kind == SPARSE:
                sparse.append(parameter)
            elif kind == DENSE:
                own = parameter.grad
                own = zero_gradient(parameter) if own is None else own.to_dense()
                parameter.grad = own = own.to(_TYPES[widest] or own.dtype)
                dense.setdefault((own.dtype, by_core), []).append(own)
    for (_, by_core), gradients in dense.items():
        for bucket in buckets_of(gradients, [each.nbytes for each in gradients]):
            _sum_bucket(comm, name, group, bucket, by_core)
    if sparse:
        _sum_sparse(comm, name, sparse)


def kind_of(gradient: Tensor | None) -> int:
    if gradient is None:
        return UNUSED
    return DENSE if gradient.layout == torch.strided else SPARSE


def _type_of(gradient: Tensor | None) -> int:
    return _TYPES.index(gradient.dtype) if gradient is not None and gradient.dtype in _TYPES else 0


def buckets_of(items: list[T], sizes: list[int]) -> list[list[T]]:
    buckets: list[list[T]] = [[]]
    filled = 0
    for item, nbytes in zip(items, sizes, strict=True):
        if buckets[-1] and filled + nbytes > _BUCKET_BYTES:
            buckets.append([])
            filled = 0
        buckets[-1].append(item)
        filled += nbytes
    return buckets


def _sum_bucket(
    comm: Communicator, name: str, group: Group, bucket: list[Tensor], by_core: bool
) -> None:
    first = bucket[0]
    device = torch.device("cpu") if by_core else first.device
    in_place = len(bucket) == 1 and first.is_contiguous() and first.device == device
    with comm.agree(name) as copied:
        copied.flag = not in_place
        if in_place:
            flat = first.view(-1)
        else:
            pool, count = Pool(_core.pool_of(comm.core)), sum(each.numel() for each in bucket)
            flat = pool.empty(count, first.dtype, device)
            torch.cat([each.reshape(-1).to(device) for each in bucket], out=flat)
    if by_core:
        comm.core.all_reduce(flat, "sum", f"{name}()")
    else:
        dist.all_reduce(flat, group=group)
    if copied.flag:
        with comm.agree(name):
            parts = flat.split([each.numel() for each in bucket])
            for gradient, part in () if in_place else zip(bucket, parts, strict=True):
                gradient.copy_(part.view_as(gradient))


def _sum_sparse(comm: Communicator, name: str, parameters: list[Tensor]) -> None:
    with comm.agree(name):
        own = [each.grad if each.grad is None else each.grad.cpu() for each in parameters]
    everyone = comm.all_gather(name, own)
    with comm.agree(name):
        for parameter, *parts in zip(parameters, *everyone, strict=True):
            first, *others = [part for part in parts if part is not None]
            parameter.grad = sum(others, first).to(parameter.device)
