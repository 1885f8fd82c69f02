"""How the values that several micro-batches leave in a buffer or an attribute become one."""

import fnmatch
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from instep._model.state import Key, name_of
from instep._support import checks
from instep._torch import objects

RULES = ("mean", "sum", "max", "min", "first")
ONCE = "once"
"""For a number that has no rule: a step changes it as each micro-batch does, if they agree."""
UNRULED = "unruled"
"""For a buffer that needs a rule, and has none."""

_NORM = {"running_mean": "mean", "running_var": "mean", "num_batches_tracked": "first"}
_OBSERVER = {"min_val": "min", "max_val": "max", "scale": "first", "zero_point": "first"}


def check_merge(merge: Any) -> dict[str, str]:
    given = {} if merge is None else checks.instance("merge", merge, Mapping, "a dict")  # type: ignore[type-abstract]
    for pattern, rule in given.items():
        checks.instance("a pattern in merge", pattern, str, "a string")
        checks.choice(f"merge[{pattern!r}]", rule, RULES)
    return dict(given)


def rule_of(merge: Mapping[str, str], module: nn.Module, key: Key) -> str | None:
    return _given_rule(merge, name_of(key)) or _torchs_rule(module, key[1])


def _given_rule(merge: Mapping[str, str], name: str) -> str | None:
    """A pattern may leave out the name's first parts, which wrappers such as DDP add."""
    for pattern, rule in merge.items():
        if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"*.{pattern}"):
            return rule
    return None


def _torchs_rule(module: nn.Module, buffer: str) -> str | None:
    """For the buffers of torch's own layers, and of their subclasses and scripted copies."""
    if buffer in _NORM and all(each in objects.buffer_table(module) for each in _NORM):
        return _NORM[buffer]
    if buffer.endswith(("_u", "_v")):
        is_spectral = f"{buffer[:-2]}_orig" in objects.parameter_table(module)
        return "mean" if is_spectral or _is_of(type(module), "torch.nn.utils.") else None
    if buffer in _OBSERVER and _is_of(type(module), "torch.ao."):
        is_moving = hasattr(module, "averaging_constant") and buffer.endswith("_val")
        return "mean" if is_moving else _OBSERVER[buffer]
    return None


def _is_of(kind: type, package: str) -> bool:
    return any(each.__module__.startswith(package) for each in kind.__mro__)


def needs_rule(name: str) -> ValueError:
    return ValueError(
        f"a forward pass changes {name}, and instep cannot tell how the changes of several batches "
        f'add up. Train with instep.Steps(..., merge={{{name!r}: RULE}}), where RULE is "mean" or '
        '"sum" of the changes, or "max", "min" or "first" of the values'
    )


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def merged(
    name: str, rule: str, start: Any, weights: Sequence[float], values: Sequence[Any]
) -> Any:
    """Of the micro-batches that changed it, in their order. Tensors are on the CPU."""
    first = values[0]
    if rule == "first":
        return first
    if rule == ONCE:
        # Any other step of an integer may be a number of samples or tokens.
        is_alike = all(is_number(each) and each == first for each in values)
        if not is_alike or (isinstance(first, int) and abs(first - start) > 1):
            raise needs_rule(name)
        return first
    are_numbers = all(map(is_number, values))
    if not are_numbers and not all(
        isinstance(each, Tensor) and each.shape == first.shape for each in values
    ):
        raise ValueError(
            f'the rule "{rule}" needs numbers, or tensors of one shape, but the micro-batches '
            f'leave other values in {name}. Only "first" can merge those'
        )
    if rule in ("max", "min"):
        of_numbers, of_tensors = (max, torch.maximum) if rule == "max" else (min, torch.minimum)
        return functools.reduce(of_numbers if are_numbers else of_tensors, values)  # type: ignore[arg-type]
    factors = weights if rule == "mean" else [1] * len(values)
    if are_numbers:
        base = start if is_number(start) else 0
        return base + sum(f * (each - base) for f, each in zip(factors, values, strict=True))
    wide = torch.promote_types(first.dtype, torch.float64)
    is_like = is_number(start) or (isinstance(start, Tensor) and start.shape == first.shape)
    base = torch.as_tensor(start if is_like else 0, dtype=wide, device="cpu").nan_to_num(0, 0, 0)
    total = base + sum(f * (x.to(wide) - base) for f, x in zip(factors, values, strict=True))
    is_whole = not (first.is_floating_point() or first.is_complex())
    return (total.round() if is_whole else total).to(first.dtype)
