"""A run does nothing until a loop asks for it, which is easy to miss."""

import weakref
from collections.abc import Generator
from typing import TypeVar

from instep._support.warn import warn

T = TypeVar("T")


def warned_if_unused(call: str, steps: Generator[T, None, None]) -> Generator[T, None, None]:
    def watched() -> Generator[T, None, None]:
        reminder.detach()
        yield from steps

    result = watched()
    message = f"{call}() has trained nothing, because nothing looped over its result"
    reminder = weakref.finalize(result, warn, message)
    return result
