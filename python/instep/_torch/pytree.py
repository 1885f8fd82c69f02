"""Walks nested values."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["Path", "flatten", "subscripts", "tree_leaves", "tree_map_only"]

Path = tuple[Any, ...]
"""The keys and indices that lead to a leaf."""


def subscripts(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def flatten(
    value: Any,
    is_leaf: Callable[[Path, Any], bool] = lambda *_: False,
    *,
    subclasses: bool = True,
    path: Path = (),
) -> tuple[dict[Path, Any], Callable[[Mapping[Path, Any]], Any]]:
    """The leaves by their paths, and a function that builds the same structure from other leaves.

    torch's pytree enters only the types that are registered, which may differ between ranks. This
    enters every mapping, list and tuple. A mapping is rebuilt as a dict. Named tuples keep their
    type, and so do other `subclasses`.
    """
    if not isinstance(value, (Mapping, list, tuple)) or is_leaf(path, value):
        return {path: value}, operator.itemgetter(path)
    kind: Any = type(value)
    leaves, builders = {}, {}
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        inner, builders[key] = flatten(item, is_leaf, subclasses=subclasses, path=(*path, key))
        leaves.update(inner)
    if isinstance(value, Mapping):
        return leaves, lambda new: {key: build(new) for key, build in builders.items()}
    if not subclasses and not hasattr(kind, "__match_args__"):  # As torch.max's result has.
        kind = list if isinstance(value, list) else tuple
    make = getattr(kind, "_make", kind)
    return leaves, lambda new: make([build(new) for build in builders.values()])
