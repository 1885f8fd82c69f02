"""Checks of the arguments that users pass. Each takes the argument's name, then its value.

They return the value in its plain form. A wrong type is a TypeError, a wrong value a ValueError.
"""

import contextlib
import math
import numbers
import operator
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_LARGEST_COUNT = 2**63 - 1


def _wrong_type(name: str, wanted: str, value: Any) -> TypeError:
    return TypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def integer(name: str, value: Any, least: int | None = None) -> int:
    """An integer of Python, NumPy or torch, but no truth value."""
    whole = None
    if type(value) is int:
        whole = value
    elif not isinstance(value, bool) and "bool" not in str(getattr(value, "dtype", "")):
        with contextlib.suppress(TypeError):
            whole = operator.index(value)
    if whole is None:
        raise _wrong_type(name, "an integer", value)
    if least is not None and whole < least:
        raise ValueError(f"{name} must be at least {least}, not {whole}")
    return whole


def count(name: str, value: Any) -> int:
    """An integer from 0 on, capped at the largest int64, which no real count exceeds."""
    if (whole := integer(name, value)) < 0:
        raise ValueError(f"{name} must not be negative, but is {whole}")
    return min(whole, _LARGEST_COUNT)


def rank(name: str, value: Any, size: int) -> int:
    """A rank of a group of `size`."""
    if not 0 <= (whole := integer(name, value)) < size:
        raise ValueError(f"{name} is {whole}, but the group's ranks are 0 to {size - 1}")
    return whole


def _real(name: str, wanted: str, value: Any) -> float:
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise _wrong_type(name, wanted, value)
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf


def real(name: str, value: Any) -> float:
    """Any number, NaN and infinity too; a tensor or array of one element will do."""
    return _real(name, "a number", value)


def number(name: str, value: Any, *, positive: bool = False, most: float = math.inf) -> float:
    """A finite number that is not negative; a tensor or array of one element will do."""
    found = real(name, value)
    if not (math.isfinite(found) and 0 <= found <= most) or (positive and found == 0):
        low = "above 0" if positive else "at least 0"
        high = "finite" if math.isinf(most) else f"at most {most:g}"
        raise ValueError(f"{name} must be {low} and {high}, not {found:g}")
    return found


def amount(name: str, value: Any) -> float:
    """A `number` of things, which a mask of one element may give as a truth value."""
    if hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1:
        value = float(value.item() if hasattr(value, "item") else value)
    return number(name, value)


def decay(name: str, value: Any) -> float:
    """A rate from 0 up to, but without, 1."""
    if (rate := number(name, value, most=1)) == 1:
        raise ValueError(f"{name} must be below 1")
    return rate


def seconds(name: str, value: Any) -> float:
    """A positive duration, which may be infinite."""
    if not (found := _real(name, "a number of seconds", value)) > 0:
        raise ValueError(f"{name} must be positive, not {found:g}")
    return found


def function(name: str, value: T) -> T:
    if not callable(value):
        raise _wrong_type(name, "callable", value)
    return value


def instance(name: str, value: Any, kind: type[T], wanted: str) -> T:
    """`wanted` says `kind` in the message, as in "a tensor"."""
    if not isinstance(value, kind):
        raise _wrong_type(name, wanted, value)
    return value


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        *others, last = (f'"{each}"' for each in choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}")
    return value


def folder(name: str, value: Any) -> Path:
    """Absolute, so that it holds if the program changes its working directory."""
    if not isinstance(value, (str, os.PathLike)):
        raise _wrong_type(name, "a folder's path", value)
    return Path(value).absolute()
