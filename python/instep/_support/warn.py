"""Warnings that point at the user's line, however deep in instep they arise."""

import inspect
import warnings

_warned: set[tuple[str, int, str]] = set()


def warn(message: str, *, once: bool = False) -> None:
    """With `once`, a line gets it once in a process, whatever the filters of `warnings` say."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "instep":
        frame, level = frame.f_back, level + 1
    if once and frame:
        if (key := (frame.f_code.co_filename, frame.f_lineno, message)) in _warned:
            return
        _warned.add(key)
    warnings.warn(message, stacklevel=level)
