"""Finds the objects that a callback, a dataset or a model can reach, without running any of it.

Ranks that run the same program find the same paths in the same order, with or without work.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

_DEEPEST = 12
_LONGEST = 100  # A longer list holds samples.
_ENTRIES = frozenset(("__getitem__", "__getitems__", "__iter__", "__call__", "forward"))
_INERT = (type(None), int, float, str, bytes, type, ModuleType)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"} - {"__main__", "test"}

Names = frozenset[str]
"""Those in the code that uses an object. Only such attributes of a mere holder are followed."""

_Member = tuple[str, Any, Names]


def reach(
    root: Any, is_last: Callable[[Any], bool] = lambda _: False, depth: int = _DEEPEST
) -> Iterator[tuple[str, Any]]:
    """Each object once, depth first, with its path. It does not enter those that are `is_last`."""
    return _Walk(is_last).visit("", root, frozenset(), depth)


class _Walk:
    """A closure that called itself would be a cycle, and keep all that it has seen in memory."""

    def __init__(self, is_last: Callable[[Any], bool]) -> None:
        self._is_last = is_last
        self._seen: dict[int, tuple[Any, Names]] = {}

    def visit(self, path: str, value: Any, names: Names, left: int) -> Iterator[tuple[str, Any]]:
        if not left or isinstance(value, _INERT) or _is_insteps(value):
            return
        if id(value) not in self._seen:
            yield path, value
        elif _is_used_whole(value) or names <= self._seen[id(value)][1]:
            return
        else:
            names |= self._seen[id(value)][1]
        self._seen[id(value)] = value, names
        if isinstance(value, Tensor) or self._is_last(value):
            return
        if isinstance(value, nn.Module):
            for name, child in value.named_children():
                yield from self.visit(_joined(path, name), child, frozenset(), left)
        for step, member, its_names in _members(value, names):
            yield from self.visit(_joined(path, step), member, its_names, left - 1)


def _joined(path: str, step: str) -> str:
    return f"{path}.{step}" if path and step[:1] not in "[" else path + step


def _is_insteps(value: Any) -> bool:
    return str(type(value).__module__).partition("._")[0] == "instep"


def _is_librarys(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_used_whole(value: Any) -> bool:
    return callable(value) or hasattr(type(value), "__getitem__") or isinstance(value, Dataset)


def _members(value: Any, names: Names) -> Iterator[_Member]:
    if isinstance(value, (list, tuple, dict)) and not isinstance(value, Dataset):
        yield from _items(value, names)
    elif isinstance(value, functools.partial):
        names = _names_in(value.func)
        yield "", value.func, names
        for key, argument in (*enumerate(value.args), *value.keywords.items()):
            yield f"argument {key}", argument, names
    elif inspect.ismethod(value):
        yield "self", value.__self__, _names_in(value) | {value.__name__}
        yield "", value.__func__, names
    elif inspect.isbuiltin(value):
        yield "", value.__self__, names
    elif inspect.isfunction(value):
        yield from _variables(value)
    elif not hasattr(type(value), "__array__"):
        yield from _attributes(value, names)


def _items(container: Any, names: Names) -> Iterator[_Member]:
    is_dict = isinstance(container, dict)
    first = next(iter(dict.values(container) if is_dict else container), None)
    if len(container) <= _LONGEST or isinstance(first, (Dataset, nn.Module)):
        for at, (key, item) in enumerate(
            dict.items(container) if is_dict else enumerate(container)
        ):
            yield f"[{key if isinstance(key, str) else at!r}]", item, names


def _variables(function: FunctionType) -> Iterator[_Member]:
    code, home, names = function.__code__, function.__globals__, _names_in(function)
    if _is_librarys(home.get("__name__")):  # Such as the wrapper that torch.compile makes.
        yield "", getattr(function, "__wrapped__", None), names
        return
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents, names
    for name in _ordered_names(code):
        value = home.get(name)
        # Following another module's functions would lead through whole libraries.
        if not inspect.isfunction(value) or value.__module__ == function.__module__:
            yield name, value, names
    positional = reversed(code.co_varnames[: code.co_argcount])
    defaults = zip(positional, reversed(function.__defaults__ or ()), strict=False)
    for name, default in (*defaults, *(function.__kwdefaults__ or {}).items()):
        yield name, default, names


def _attributes(value: Any, names: Names) -> Iterator[_Member]:
    is_whole = _is_used_whole(value)
    kind: type = type(value)
    methods, names = _methods(kind, names | _ENTRIES if is_whole else names)
    skipped = _OF_EVERY_MODULE if isinstance(value, nn.Module) else ()
    for name, member in list(getattr(value, "__dict__", {}).items()):
        if (is_whole or name in names) and name not in skipped:
            yield name, member, names
    for method in methods:
        yield "", method, names


@functools.lru_cache(1024)
def _methods(kind: type, names: Names) -> tuple[list[Any], Names]:
    """Those of these names and all that they call in turn, and all the names in them."""
    classes = [each for each in kind.__mro__ if not _is_librarys(each.__module__)]
    methods, known, waiting = [], set(names), sorted(names)
    for name in waiting:
        for each in classes:
            member = vars(each).get(name)
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if inspect.isfunction(function):
                methods.append(function)
                waiting += sorted(_names_in(function) - known)
                known |= _names_in(function)
    return methods, frozenset(known)


def _names_in(function: Any) -> Names:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return frozenset(_ordered_names(code)) if isinstance(code, CodeType) else frozenset()


@functools.lru_cache(1024)
def _ordered_names(code: CodeType) -> tuple[str, ...]:
    inner = (_ordered_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return sum(inner, code.co_names)
