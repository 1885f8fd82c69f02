"""Walks nested values, with torch's pytree."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils._pytree import MappingKey, tree_flatten_with_path, tree_leaves, tree_map_only

__all__ = ["Path", "flatten", "subscripts", "tree_leaves", "tree_map_only"]

Path = tuple[Any, ...]
"""The keys and indices that lead to a leaf."""


def subscripts(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def flatten(
    value: Any,
    is_leaf: Callable[[Any], bool] = lambda _: False,
    *,
    subclasses: bool = True,
    path: Path = (),
) -> tuple[dict[Path, Any], Callable[[Mapping[Path, Any]], Any]]:
    """The leaves by their paths, and a function that builds the same structure from other leaves.

    Unlike pytree itself, it enters every mapping, list and tuple and nothing else, whatever types
    other libraries have registered. A mapping is rebuilt as a dict. Named tuples keep their type,
    and so do other `subclasses`.
    """
    if not isinstance(value, (Mapping, list, tuple)) or is_leaf(value):
        return {path: value}, operator.itemgetter(path)
    kind: Any = type(value)
    base: Any = dict if isinstance(value, Mapping) else list if isinstance(value, list) else tuple
    plain = dict(value.items()) if base is dict else base(value)  # type: ignore[union-attr]
    found, structure = tree_flatten_with_path(
        plain, lambda node: type(node) not in (dict, list, tuple) or is_leaf(node)
    )
    leaves, builders = {}, []
    for keys, node in found:
        steps = (key.key if isinstance(key, MappingKey) else key.idx for key in keys)  # type: ignore[attr-defined]
        inner, builder = flatten(node, is_leaf, subclasses=subclasses, path=(*path, *steps))
        leaves.update(inner)
        builders.append(builder)

    def build(new: Mapping[Path, Any]) -> Any:
        built = structure.unflatten([builder(new) for builder in builders])
        if base is tuple and hasattr(kind, "_make"):
            return kind._make(built)
        is_kept = subclasses or hasattr(kind, "n_fields")  # As the result of torch.max has.
        return kind(built) if is_kept and base is not dict else built

    return leaves, build
