"""Keeps a Loader's fillers out of results over all ranks.

A loop can only tell them by their weight of 0, so that weight notices whether it is looked at.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from instep._torch.pytree import tree_map_only


@dataclasses.dataclass
class _Fillers:
    are_present: bool = False
    """Whether the loop seems to be in a step of weight 0."""
    are_unheeded: bool = False
    """Whether it has looked at no weight since such a step began."""


_fillers = _Fillers()


class Weight(float):
    """A float. Making one begins a step. With a `flaw` it can only be compared."""

    _on_use: Callable[[], None]
    _flaw: str | None

    def __new__(cls, value: float, on_use: Callable[[], None], flaw: str | None) -> "Weight":
        weight = super().__new__(cls, value)
        weight._on_use, weight._flaw = on_use, flaw
        _fillers.are_present = not value
        _fillers.are_unheeded |= not value
        return weight

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (self._used(),)

    def __hash__(self) -> int:
        return hash(self.real)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Weight, Weight._used, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _heeded(self) -> float:
        _fillers.are_present, _fillers.are_unheeded = not self.real, False
        return self.real

    def _used(self) -> float:
        if self._flaw:
            raise ValueError(self._flaw)
        self._on_use()
        return self._heeded()


def _delegate(names: str, plain: Callable[[Weight], float]) -> None:
    for name in (f"__{each}__" for each in names.split()):

        def method(weight: Weight, *others: Any, name: str = name) -> Any:
            return getattr(plain(weight), name)(*others)

        setattr(Weight, name, method)


_delegate("bool eq ne lt le gt ge", Weight._heeded)
_delegate("float add radd sub rsub mul rmul truediv rtruediv", Weight._used)


def end_pass() -> None:
    _fillers.are_present = False


def check_rows(name: str, rows: Tensor | None, ids: Tensor | None) -> None:
    """With ids, fillers are dropped as repeats. There are two, or some views of each."""
    if ids is not None:
        _fillers.are_unheeded = False
        return
    count = 0 if rows is None else len(rows)
    if count and (_fillers.are_unheeded or (_fillers.are_present and count % 2 == 0)):
        raise _refusal(name, "Pass ids, or rows[:0] where the weight is 0")


def check_terms(name: str, terms: Iterable[Any]) -> None:
    """Of a sum over the ranks."""
    for term in terms if _fillers.are_unheeded or _fillers.are_present else ():
        is_suspect = _fillers.are_unheeded or getattr(term, "requires_grad", False)
        if is_suspect and (term.any() if isinstance(term, Tensor) else term):
            raise _refusal(name, "Leave such steps out, or multiply their values by (weight > 0)")


def _refusal(name: str, remedy: str) -> ValueError:
    _fillers.are_unheeded = False
    return ValueError(
        f"{name}() may count samples twice: this rank has had a Loader step of weight 0, whose "
        f"samples are fillers. {remedy}; or use instep.Steps or instep.predict, which have none"
    )
