"""Checks of the numbers that users pass."""

import math
import numbers
import operator
from typing import Any


def integer(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def number(name: str, value: Any, *, positive: bool = False, most: float = math.inf) -> float:
    """A finite number that is not negative; a tensor or array of one element will do."""
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    real = float(value)
    if not (math.isfinite(real) and 0 <= real <= most) or (positive and real == 0):
        low = "above 0" if positive else "at least 0"
        high = "finite" if math.isinf(most) else f"at most {most:g}"
        raise ValueError(f"{name} must be {low} and {high}, not {value}")
    return real


def decay(name: str, value: Any) -> float:
    if (rate := number(name, value, most=1)) == 1:
        raise ValueError(f"{name} must be below 1")
    return rate
