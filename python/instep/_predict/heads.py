"""What `fn` returns for a batch of windows: its heads, and how they lie on the volume."""

import copy
import importlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from instep._model.reach import reach
from instep._predict.pieces import dense_tensor
from instep._predict.window_batches import Plan
from instep._torch import metadata


class Head(NamedTuple):
    key: Any
    dtype: torch.dtype
    channels: int
    size: tuple[int, ...]

    def __str__(self) -> str:
        name = "" if self.key is None else f"{self.key!r} with "
        return f"{name}{self.channels} channels of {self.dtype}{list(self.size)}"


class Heads(NamedTuple):
    container: type | None
    each: tuple[Head, ...]

    def __str__(self) -> str:
        return " and ".join(map(str, self.each))

    def packed(self, outputs: list[Tensor]) -> Any:
        """In the structure that `fn` gave them."""
        if self.container is dict:
            return {head.key: output for head, output in zip(self.each, outputs, strict=True)}
        return tuple(outputs) if self.container else outputs[0]


def split(plan: Plan, windows: int, output: Any) -> tuple[Heads, list[Tensor]]:
    container: type | None = None
    items: list[tuple[Any, Any]] = [(None, output)]
    if isinstance(output, Mapping) and output:
        container, items = dict, list(output.items())
    elif isinstance(output, (tuple, list)) and output:
        container, items = tuple, list(enumerate(output))
    tensors = [_checked(plan, windows, key, value) for key, value in items]
    each = [
        Head(key, tensor.dtype, tensor.shape[1], tuple(tensor.shape[2:]))
        for (key, _), tensor in zip(items, tensors, strict=True)
    ]
    return Heads(container, tuple(each)), tensors


def _checked(plan: Plan, windows: int, key: Any, output: Any) -> Tensor:
    wanted = f"[{windows}, channels, {', '.join(map(str, plan.core))}]"
    where = "" if key is None else f" for {key!r}"
    try:
        values = dense_tensor(f"fn's output{where}", output)
    except TypeError as error:
        raise plan.place.unfit(f"{error}; return one of shape {wanted}") from None
    if values.ndim != len(plan.core) + 2 or len(values) != windows or not values.numel():
        raise plan.place.unfit(
            f"fn must return the shape {wanted}, or that at another resolution, but it returned "
            f"{list(values.shape)}{where}"
        )
    if values.is_complex():
        raise plan.place.unfit("fn must return real numbers; use two channels for complex ones")
    return values.resolve_neg()


def margin_of(plan: Plan, heads: Heads, callbacks: Any) -> list[int]:
    """What the largest head has lost at each side. Nothing if it only has another resolution."""
    found = max((head.size for head in heads.each), key=math.prod)
    if list(found) == plan.core:
        return plan.margin
    pairs = list(zip(plan.size, found, strict=True))
    may_be_cropped = all(size >= out and (size - out) % 2 == 0 for size, out in pairs)
    is_scaled = all(out >= size or size % out == 0 for size, out in pairs)
    if is_scaled and not (may_be_cropped and _has_unpadded_layer(callbacks)):
        return [0] * len(pairs)
    if may_be_cropped and not is_scaled:
        return [(size - out) // 2 for size, out in pairs]
    raise plan.place.unfit(
        f"fn turns windows of size {plan.size} into {list(found)}. Pass margin=0 if that is the "
        "whole window at another resolution, or else the number of voxels lost at each side"
    )


def _has_unpadded_layer(callbacks: Any) -> bool:
    return any(
        isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.Conv3d))
        and (layer.padding == "valid" or not any(layer.padding))
        and layer.kernel_size > layer.stride
        for _, layer in reach(callbacks)
    )


def with_metadata(plan: Plan, head: Head, output: Tensor) -> Tensor:
    """That of its volume, if it is a MetaTensor, made true of this output."""
    if plan.state is None:
        return output
    tensor: Any = metadata.with_state(output, copy.deepcopy(plan.state))
    for operation in tensor.applied_operations:
        # Scores are not in the scan's units, so inverting must leave their values alone.
        if operation.get("class") == "NormalizeIntensity":
            operation["extra_info"].update(sub=[0], div=[1], channel_wise=False, nonzero=False)
    if not output.is_floating_point():
        to_mode = importlib.import_module("monai.transforms.utils").convert_applied_interp_mode
        tensor.applied_operations = to_mode(tensor.applied_operations, "nearest", None)
    if list(head.size) != plan.core:
        zoom = torch.eye(len(tensor.affine), dtype=tensor.affine.dtype, device=tensor.affine.device)
        for axis, (core, size) in enumerate(
            zip(plan.core[: len(zoom) - 1], head.size, strict=False)
        ):
            zoom[axis, axis], zoom[axis, -1] = core / size, (core / size - 1) / 2
        tensor.affine = tensor.affine @ zoom
    return tensor  # type: ignore[no-any-return]
