"""Keeps a DDP wrapper from communicating, where ranks run different numbers of batches."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import PackedSequence

from instep._torch.pytree import tree_map_only


def _forward_locally(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids:
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        # A PackedSequence moves itself, and keeps its batch_sizes on the CPU.
        args, kwargs = tree_map_only(
            (Tensor, PackedSequence),
            lambda each: each.to(device),
            (args, kwargs),
            is_leaf=lambda each: isinstance(each, PackedSequence),
        )
    return wrapper.module(*args, **kwargs)


def wrappers_among(modules: Iterable[nn.Module]) -> list[DistributedDataParallel]:
    return [each for each in modules if isinstance(each, DistributedDataParallel)]


@contextlib.contextmanager
def without_ddp(wrappers: list[DistributedDataParallel]) -> Iterator[None]:
    """Even under no_sync, a DDP wrapper's forward pass may communicate; so it is bypassed."""
    earlier = [vars(wrapper).get("forward") for wrapper in wrappers]
    for wrapper in wrappers:
        vars(wrapper)["forward"] = functools.partial(_forward_locally, wrapper)
    try:
        yield
    finally:
        for wrapper, forward in zip(wrappers, earlier, strict=True):
            del vars(wrapper)["forward"]
            if forward is not None:
                vars(wrapper)["forward"] = forward
