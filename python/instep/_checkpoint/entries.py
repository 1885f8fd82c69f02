"""The entries of a `state`: what is stored of each, and how it is filled again."""

import collections
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from instep._checkpoint.extras import Extras, unwrapped
from instep._comm.communicator import Communicator
from instep._model import layout
from instep._support import checks
from instep._torch import fsdp, objects, pytree
from instep._torch.pytree import Path

_COMPILED = "_orig_mod."
_SCALARS = (int, float, str, bool, type(None))
_IN_FILES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
}


def checked_state(state: Any) -> MutableMapping[str, Any]:
    checks.instance("state", state, MutableMapping, 'a dict, such as {"model": model}')  # type: ignore[type-abstract]
    for name in state:
        checks.instance("each key of state", name, str, "a string")
    return state  # type: ignore[no-any-return]


def is_stateful(value: Any) -> bool:
    return all(callable(getattr(value, each, None)) for each in ("state_dict", "load_state_dict"))


def prepare(comm: Communicator, name: str, state: Mapping[str, Any]) -> None:
    """Collective. Brings to rank 0 what a ZeroRedundancyOptimizer has spread over the ranks."""
    with comm.agree(name) as call:
        call.terms["entries"] = [key for key in checked_state(state) if is_stateful(state[key])]
        spread = [each for each in state.values() if hasattr(each, "consolidate_state_dict")]
        if any(each.world_size != comm.size for each in spread):
            raise _needs_all_ranks(name)
    for each in spread:
        each.consolidate_state_dict(to=0)


def stored_of(value: Any, is_root: bool) -> Any:
    """A module's names are those without DDP's and torch.compile's wrappers."""
    if isinstance(value, nn.Module):
        found = unwrapped(value).state_dict(keep_vars=True)  # Tied weights stay one object.
        return {key.replace(_COMPILED, ""): each for key, each in found.items()}
    if hasattr(value, "consolidate_state_dict") and not is_root:
        return None
    return value.state_dict() if is_stateful(value) else value


def split(stored: Any) -> tuple[dict[Path, Tensor], Callable[[Mapping[Path, Any]], Any]]:
    """The tensors that a file of tensors can hold, and what builds the value with others there."""
    leaves, build = pytree.flatten(stored, _holds_no_tensor, subclasses=False)
    tensors = {path: each for path, each in leaves.items() if _fits_a_file(each)}
    return tensors, lambda others: build({**leaves, **others})


def joined(outline: Any, tensors: Mapping[Path, Tensor]) -> Any:
    """`outline` has None in each tensor's place."""
    inner = {path[:length] for path in tensors for length in range(len(path))}
    leaves, build = pytree.flatten(outline, lambda path, _: path not in inner)
    return build({**leaves, **tensors})


def require_group(comm: Communicator, name: str, tensor: Any) -> None:
    if fsdp.is_sharded(tensor) and tensor.device_mesh.size() > comm.size:
        raise _needs_all_ranks(name)


def placer(comm: Communicator, name: str, value: Any) -> Callable[[Path, Tensor], Tensor]:
    """What makes a whole stored tensor of `value` into this rank's part of it."""
    if isinstance(value, torch.optim.Optimizer):
        parameters = [each for group in value.param_groups for each in group["params"]]
        present = {("state", at): each for at, each in enumerate(parameters)}
    else:
        like = value.like() if isinstance(value, Extras) else stored_of(value, is_root=False)
        present = split(like)[0]  # type: ignore[assignment]
    for each in present.values():
        require_group(comm, name, each)

    def place(path: Path, whole: Tensor) -> Tensor:
        like = present.get(path[:2] if isinstance(value, torch.optim.Optimizer) else path)  # type: ignore[arg-type]
        if fsdp.is_sharded(like) and whole.ndim:
            return fsdp.sharded_like(like, whole)
        return whole if like is None or is_stateful(value) else whole.to(like.device)

    return place


def fill_all(state: MutableMapping[str, Any], found: Mapping[str, Any]) -> None:
    """What may still refuse comes first, as a loader does that has other settings."""
    for key, stored in found.items():
        _require_fit(key, state.get(key), stored)
    large = (nn.Module, torch.optim.Optimizer)
    for key in sorted(
        found, key=lambda x: (not is_stateful(state.get(x)), isinstance(state.get(x), large))
    ):
        _fill(state, key, found[key])


def _require_fit(key: str, value: Any, stored: Any) -> None:
    """Before anything is filled, since torch's own load stops half-way."""
    if isinstance(value, nn.Module):
        # A buffer may take the saved one's shape, as a quantiser's range does.
        own, module = stored_of(value, is_root=False), unwrapped(value)
        named = module.named_parameters(remove_duplicate=False)
        fixed = {name.replace(_COMPILED, "") for name, x in named if not nn.parameter.is_lazy(x)}
        here, there = (
            {
                name: f"of shape {list(x[name].shape)}" if name in fixed else "there"
                for name in sorted(x)
            }
            for x in (own, stored)
        )
        if here != there:
            change = layout.difference(here, "in it", there, "in the checkpoint")
            raise ValueError(f"state[{key!r}] is another model than was saved: {change}")
    elif isinstance(value, torch.optim.Optimizer):
        both = value.param_groups, stored.get("param_groups", ())
        sizes, saved = ([len(each["params"]) for each in groups] for groups in both)
        if sizes != saved:
            raise ValueError(f"state[{key!r}] has groups of {sizes} parameters, but had {saved}")


@torch.no_grad()
def _fill(state: MutableMapping[str, Any], key: str, stored: Any) -> None:
    """In place wherever others may hold the same object."""
    value: Any = state.get(key)
    if isinstance(value, nn.Module):
        own = (module := unwrapped(value)).state_dict()
        names = {name.replace(_COMPILED, ""): name for name in own}
        named: Any = collections.OrderedDict(
            (names.get(name, name), x) for name, x in stored.items()
        )
        vars(named).update(getattr(own, "__dict__", {}))  # The layers' versions.
        module.load_state_dict(named)
    elif is_stateful(value):
        value.load_state_dict(stored)
    elif isinstance(value, Tensor) and value.requires_grad and objects.is_like(stored, value):
        value.copy_(stored)
    elif type(value) is type(stored) and type(value) in (list, dict):
        value.clear()
        (value.extend if isinstance(value, list) else value.update)(stored)
    else:
        state[key] = stored


def _holds_no_tensor(_: Path, container: Any) -> bool:
    items = container.values() if isinstance(container, Mapping) else container
    return all(type(each) in _SCALARS for each in items)


def _fits_a_file(value: Any) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter) and objects.is_plain_and_dense(value)
    return (is_plain or fsdp.is_sharded(value)) and value.dtype in _IN_FILES


def _needs_all_ranks(name: str) -> ValueError:
    return ValueError(
        f"{name}() of something sharded needs all the ranks that hold it. Call it on each of them, "
        "and not inside once"
    )
