"""The private parts of FSDP2, and of the tensors that it shards."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def is_fsdp1(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def is_fsdp2(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def is_in_use() -> bool:
    """Whether fully_shard has been applied to any module that still exists."""
    return bool(
        getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", ())
    )


def is_sharded(value: Any) -> bool:
    """Whether it is a DTensor."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part(tensor: Any) -> Tensor:
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def sharded_like(like: Any, whole: Tensor) -> Tensor:
    """Local. Along those of `like`'s dimensions that `whole` has too."""
    tensors = sys.modules["torch.distributed.tensor"]

    def fits(placement: Any) -> bool:
        at = slice(getattr(placement, "dim", 0), getattr(placement, "dim", 0) + 1)
        return bool(whole.ndim == like.ndim and whole.shape[at] == like.shape[at])

    placements = [each if fits(each) else tensors.Replicate() for each in like.placements]
    part = tensors.distribute_tensor(whole, like.device_mesh, placements, src_data_rank=None)
    return part.to(like.device, copy=True)  # type: ignore[no-any-return]


class Shard:
    """A parameter, of which each rank holds a part."""

    def __init__(self, own: Any) -> None:
        self._own = own
        self.dimension: int = own.fsdp_placement.dim
        self.is_nested: bool = own.is_dtensor
        """Whether it had been sharded in another way before, as by tensor parallelism."""

    @property
    def parameter(self) -> Any:
        return self._own.sharded_param

    @property
    def gathered(self) -> Tensor | None:
        """The leaf that forward passes use, once there has been one."""
        return getattr(self._own, "_unsharded_param", None)

    @property
    def gathered_type(self) -> torch.dtype:
        return getattr(self._own, "param_dtype", None) or self.parameter.dtype  # type: ignore[no-any-return]

    def take_gradient(self) -> Tensor | None:
        if (leaf := self.gathered) is None:
            return None
        gradient, leaf.grad = leaf.grad, None
        return gradient

    def as_sharded(self, part: Tensor) -> Tensor:
        local = local_part(self.parameter)
        return self._own.to_sharded_dtensor(part.to(local.device, local.dtype))  # type: ignore[no-any-return]


class Unit:
    """The parameters that are gathered together."""

    def __init__(self, name: str, group: Any) -> None:
        self.name, self._group = name or "the model", group
        self.device: torch.device = group.device
        self.shards = [Shard(each) for each in group.fsdp_params]

    def before_gathering(self, call: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        return self._preceded("unshard", call)

    @contextlib.contextmanager
    def after_backward(self, call: Callable[[], None]) -> Iterator[None]:
        """`call` takes the gradients, in place of FSDP's own reduction."""
        reduces, self._group.reduce_grads = self._group.reduce_grads, False
        try:
            with self._preceded("post_backward", call):
                yield
        finally:
            self._group.reduce_grads = reduces

    @contextlib.contextmanager
    def _preceded(self, method: str, call: Callable[[], None]) -> Iterator[None]:
        original = getattr(self._group, method)

        def both(*args: Any, **kwargs: Any) -> None:
            call()
            original(*args, **kwargs)

        setattr(self._group, method, torch.compiler.disable(both))
        try:
            yield
        finally:
            delattr(self._group, method)


def units_of(modules: Mapping[str, nn.Module]) -> list[Unit]:
    groups = {id(x): (name, x) for name, module in modules.items() for x in _groups_of(module)}
    return [Unit(*each) for each in groups.values()]


def _groups_of(module: Any) -> list[Any]:
    if not is_fsdp2(module):
        return []
    state = module._get_fsdp_state()
    return list(
        filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group])
    )


def reset(module: Any) -> None:
    """Leaves it sharded and idle, also after an exception in mid-pass.

    FSDP2's own reset_iter_state() is missing in older torch.
    """
    state = module._get_fsdp_state()
    idle, shared = type(state._training_state).IDLE, state._state_ctx
    state._training_state, shared.iter_forward_root = idle, None
    shared.post_backward_final_callback_queued = False
    state._modules_to_run_forward.clear()
    for group in _groups_of(module):
        group._training_state = idle
        group.wait_for_unshard()  # Of a prefetch.
        group._post_forward_indices.clear()  # They steer the next backward pass's prefetching.
        getattr(group.comm_ctx, "post_forward_order", []).clear()
    module.reshard()
