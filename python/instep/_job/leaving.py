"""Leaves all groups when the program ends, and tells the peers of the exception that ended it."""

import atexit
import contextlib
import multiprocessing.process
import multiprocessing.util
import sys
import traceback
from collections.abc import Callable
from types import CodeType

from instep import _core
from instep._comm import runtime

_SPARE_MONITOR = 4  # sys.monitoring reserves 0, 1, 2 and 5.

_finaliser: multiprocessing.util.Finalize | None = None
_first: list[Callable[[], None]] = []


def run_first(action: Callable[[], None]) -> None:
    """Has `action` run when the program ends, while the groups are still open."""
    _first.append(action)


def _leave() -> None:
    runtime.fatal_error = runtime.fatal_error or getattr(sys, "last_value", None)
    for action in _first:
        action()
    _core.close_all()
    _core.retire()


atexit.register(_leave)  # At import, so that the program's own handlers run before it.


def watch_child() -> None:
    """multiprocessing's children skip atexit, but run its own finalisers."""
    global _finaliser
    if multiprocessing.parent_process() and not (_finaliser and _finaliser.still_active()):
        _finaliser = multiprocessing.util.Finalize(None, _leave, exitpriority=-100)
        _watch_for_uncaught_exception()


def _watch_for_uncaught_exception() -> None:
    """Newer Pythons run the finalisers only after they have dropped the child's exception."""
    if sys.version_info >= (3, 12):
        bootstrap = vars(multiprocessing.process.BaseProcess)["_bootstrap"].__code__
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        callees = (f.f_code for f in frames if f.f_back and f.f_back.f_code is bootstrap)
        outermost = next(callees, None)

        def on_unwind(code: CodeType, _offset: int, error: BaseException) -> None:
            if code is outermost:
                runtime.fatal_error = error

        with contextlib.suppress(ValueError):  # Another tool has that number.
            sys.monitoring.use_tool_id(_SPARE_MONITOR, "instep")
        if sys.monitoring.get_tool(_SPARE_MONITOR) == "instep":
            event = sys.monitoring.events.PY_UNWIND
            sys.monitoring.register_callback(_SPARE_MONITOR, event, on_unwind)
            sys.monitoring.set_events(_SPARE_MONITOR, event)
