"""Code does not travel. The coordinator names a strategy or a function, and a site has its own."""

import functools
from collections.abc import Iterator
from typing import Any

from instep.federated._strategies import Strategy

Named = tuple[str, dict[str, Any]]


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def name_strategy(strategy: Strategy) -> Named:
    """A site needs only the class that has `correction`, if that is one of instep's."""
    kind = next(each for each in type(strategy).__mro__ if "correction" in vars(each))
    if kind is Strategy:
        return _name_of(kind), {}
    plain = (type(None), int, float, str)
    settings = {name: each for name, each in vars(strategy).items() if isinstance(each, plain)}
    return _name_of(kind if kind.__module__.startswith("instep.") else type(strategy)), settings


def _family_of(kind: type[Strategy]) -> Iterator[type[Strategy]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family_of(child)


def find_strategy(name: str, settings: dict[str, Any]) -> Strategy:
    """Among the classes that this process has imported by itself."""
    if not (kind := {_name_of(each): each for each in _family_of(Strategy)}.get(name)):
        raise ValueError(
            f"this site does not know the strategy {name}; import it in the module that calls "
            "instep.flower.client()"
        )
    strategy = object.__new__(kind)
    vars(strategy).update(settings)
    return strategy


def name_function(function: Any) -> str | None:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", None)
