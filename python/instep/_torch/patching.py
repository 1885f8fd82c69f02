"""Puts instep's code around functions of torch's."""

import functools
import importlib.abc
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes the original first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def wrap_by_name(owner: Any, name: str, wrapper: Callable[[Any, dict[str, Any]], Any]) -> None:
    """`wrapper` takes the original, and all arguments by their names, which seldom change."""
    signature = inspect.signature(getattr(owner, name))

    def by_name(original: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        return wrapper(original, call.arguments)

    wrap(owner, name, by_name)


def after_import(name: str, patch: Callable[[ModuleType], None]) -> None:
    """For a module that is too slow to import just in case."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, patch))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name: str | None = name
        self._patch = patch

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        self._name = None  # It stays in the list, through which another thread may be going.
        spec = importlib.util.find_spec(name)

        def execute(original: Callable[[ModuleType], None], module: ModuleType) -> None:
            original(module)
            self._patch(module)

        if spec is not None:
            wrap(spec.loader, "exec_module", execute)
        return spec
