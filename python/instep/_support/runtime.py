"""What the core asks of the interpreter when it explains a wait or a failure."""

import functools
import signal
import sys
import sysconfig
import traceback
from pathlib import Path
from types import FrameType

import torch

from instep._support import errors

# In the order of the core's Failure::Kind.
_ERRORS = (
    errors.Error,
    errors.MismatchError,
    errors.PeerLostError,
    errors.DeadlockError,
    errors.TimeoutError,
)
_USER, _LIBRARY, _PLUMBING = range(3)

fatal_error: BaseException | None = None
"""The uncaught exception that is ending this process."""


def error_of(kind: int, message: bytes, ranks: list[int]) -> errors.Error:
    return _ERRORS[kind](message.decode(errors="replace"), ranks=ranks)


@functools.cache
def _origin(filename: str) -> tuple[int, str]:
    path = Path(filename)
    if any(map(path.is_relative_to, (Path(torch.__file__).parent, Path(__file__).parents[1]))):
        return _PLUMBING, path.name
    if {"site-packages", "dist-packages"} & set(path.parts):
        return _LIBRARY, path.name
    standard = filename.startswith("<frozen") or path.is_relative_to(sysconfig.get_path("stdlib"))
    return _PLUMBING if standard else _USER, path.name


def caller() -> tuple[str, bool]:
    """The user's innermost frame (or else a library's), and whether it is in backward()."""
    frame: FrameType | None = sys._getframe()
    best, text, in_backward = _PLUMBING, "", False
    while frame is not None and best != _USER:
        code = frame.f_code
        origin, name = _origin(code.co_filename)
        if origin < best:
            best, text = origin, f"{name}:{frame.f_lineno} in {code.co_name}"
        in_backward = in_backward or (origin == _PLUMBING and code.co_name == "backward")
        frame = frame.f_back
    return printable(text), in_backward


def printable(text: str) -> str:
    """File names may hold bytes that are no UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def describe(error: BaseException) -> str:
    return printable("".join(traceback.format_exception(error)).rstrip())


def current_error() -> str:
    """The exception that is being handled or has ended the program, for the peers to show."""
    error = sys.exc_info()[1] or fatal_error
    if (
        isinstance(error, SystemExit) and error.code
    ):  # As torch.multiprocessing ends a failed child.
        error = error.__context__
    if error is None or isinstance(error, (SystemExit, GeneratorExit)):
        return ""
    return f"this exception:\n{describe(error)}"


def sigint_raises() -> bool:
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler
