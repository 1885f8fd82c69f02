"""Lets the collectives notice a Loader's fillers on their way into a result over all ranks."""

from instep._support.warn import warn

passes: set[object] = set()
"""Those whose present step has the weight 0."""


def warn_of(name: str, remedy: str) -> None:
    warn(
        f"{name}() got values in a Loader step of weight 0, whose samples are fillers and would "
        f"count twice. {remedy}, or use instep.Steps, which has no fillers"
    )
