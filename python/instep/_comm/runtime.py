"""What the core asks of the interpreter when it explains a wait or a failure."""

import functools
import re
import signal
import sys
import sysconfig
import threading
import traceback
from pathlib import Path

import torch

from instep._support import errors
from instep._torch.autograd import runs_backward  # noqa: F401 (the core calls it)

# In the order of the core's Failure::Kind.
_ERRORS = (
    errors.Error,
    errors.MismatchError,
    errors.PeerLostError,
    errors.DeadlockError,
    errors.TimeoutError,
)
_USER, _LIBRARY, _PLUMBING = range(3)
# Python's frozen modules, torch.fx's graphs, and Inductor's files, which are named by a hash.
_GENERATED = re.compile(r"^<frozen|^<eval_with_key>|/c[a-z2-7]{51}\.py$")


def error_of(kind: int, message: bytes, ranks: list[int]) -> errors.Error:
    return _ERRORS[kind](message.decode(errors="replace"), ranks=ranks)


def origin_of(filename: str) -> tuple[int, str]:
    """Whose code a file holds, and its name in messages."""
    path = Path(filename)
    return _origin(path), printable(path.name)


@functools.lru_cache(1024)
def is_plumbing(filename: str) -> bool:
    """Whether it is a file of instep, torch or Python."""
    return _origin(Path(filename)) == _PLUMBING


def _origin(path: Path) -> int:
    if any(map(path.is_relative_to, (Path(torch.__file__).parent, Path(__file__).parents[1]))):
        return _PLUMBING
    if {"site-packages", "dist-packages"} & set(path.parts):
        return _LIBRARY
    standard = path.is_relative_to(sysconfig.get_path("stdlib"))
    return _PLUMBING if standard or _GENERATED.search(str(path)) else _USER


def printable(text: str) -> str:
    """File names may hold bytes that are no UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def describe(error: BaseException) -> str:
    return printable("".join(traceback.format_exception(error)).rstrip())


def current_error() -> str:
    """The exception that is being handled or has ended the program, for the peers to show."""
    is_ending = not threading.main_thread().is_alive()
    error = sys.exc_info()[1] or (getattr(sys, "last_value", None) if is_ending else None)
    if isinstance(error, SystemExit) and error.code:
        error = error.__context__  # That is how torch.multiprocessing ends a failed child.
    if error is None or isinstance(error, (SystemExit, GeneratorExit)):
        return ""
    return f"this exception:\n{describe(error)}"


def sigint_raises() -> bool:
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler
