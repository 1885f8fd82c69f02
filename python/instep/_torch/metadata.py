"""Tensors that carry metadata, above all MONAI's MetaTensor. MONAI itself is optional."""

import copy
import importlib
import sys
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate
from torch.utils.data._utils import collate as collating

from instep._torch import objects

State = dict[str, Any]
"""All of a MetaTensor but its values: its affine, its file's header, and its transforms."""

_MODULE = "monai.data.meta_tensor"


def meta_tensor_class() -> type[Tensor]:
    kind: type[Tensor] = importlib.import_module(_MODULE).MetaTensor
    return kind


def is_meta_tensor(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get(_MODULE), "MetaTensor", None)


def stripped(tensor: Tensor) -> Tensor:
    """A plain tensor in place of a subclass with attributes, which operations would pass on."""
    has_attributes = type(tensor) is not Tensor and vars(tensor)
    return objects.as_plain(tensor) if has_attributes and objects.is_unwrapped(tensor) else tensor


def state_of(value: Any) -> State | None:
    """A copy, if `value` is a MetaTensor."""
    return copy.deepcopy(vars(value)) if is_meta_tensor(value) else None


def portable_state_of(tensor: Tensor) -> State:
    """Without the addresses of its transforms, so that another process can invert them."""
    alias = with_state(stripped(tensor), dict(vars(tensor)))
    importlib.import_module("monai.transforms.utils").reset_ops_id(alias)
    return vars(alias)


def with_state(values: Tensor, state: State | None) -> Tensor:
    if state is None:
        return values
    tensor = values.as_subclass(meta_tensor_class())
    tensor.__dict__ = state
    return tensor


def states_of_rows(batch: Any) -> list[State] | None:
    """None if the MetaTensor has one sample's metadata for all, as after torch's own collation."""
    if not batch.is_batch:
        return [copy.deepcopy(vars(batch))] if len(batch) == 1 else None
    if batch.affine.shape[:-2] != batch.shape[:1]:
        return None
    rows = sys.modules["monai.data.utils"].decollate_batch(batch, detach=False)
    return [copy.deepcopy(vars(row)) for row in rows]


def collated(rows: list[Tensor], states: list[State]) -> Tensor:
    """A batch as MONAI's loader would make it."""
    collate = importlib.import_module("monai.data.utils").collate_meta_tensor
    batch: Tensor = collate(list(map(with_state, rows, states)))
    return batch


def collate(samples: Any) -> Any:
    """As torch does, but a batch of MetaTensors has each sample's metadata, and not the first's."""
    if _MODULE not in sys.modules:
        return default_collate(samples)
    own = importlib.import_module("monai.data.utils").collate_meta_tensor_fn
    return collating.collate(
        samples, collate_fn_map=collating.default_collate_fn_map | {meta_tensor_class(): own}
    )
