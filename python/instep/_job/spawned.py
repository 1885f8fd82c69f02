"""The life of a rank that `spawn` started."""

import contextlib
import ctypes
import io
import multiprocessing
import pickle
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed as dist

from instep._comm import runtime
from instep._job import by_value, init
from instep._job.spawn import Failed, Joined

_PR_SET_PDEATHSIG = 1


class _Task:
    """The function and its arguments, and the names of the parent's `__main__` that they use.

    Loading it defines those names here. It travels on with every process that this rank starts
    without a fork, such as a loader's worker, whose dataset may be of such a class.
    """

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled
        unpickler = pickle.Unpickler(io.BytesIO(pickled))
        self.fn, self.args = unpickler.load()
        vars(sys.modules["__main__"]).update(unpickler.load())

    def __reduce__(self) -> Any:
        return _Task, (self._pickled,)


def die_with_parent() -> None:
    """No rank outlives the process that waits for it."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def main(link: Connection) -> None:
    die_with_parent()  # If that has gone already, the link is closed.
    pickled_task = link.recv_bytes()
    try:
        task = _Task(pickled_task)
        # A child inherits this dict, and unpickles it before its target.
        multiprocessing.current_process()._config["instep_task"] = task  # type: ignore[attr-defined]
        init.init()
        link.send(Joined())
        link.send_bytes(by_value.dumps(task.fn(*task.args)))
    except (Exception, KeyboardInterrupt) as error:
        pickled = None
        with contextlib.suppress(Exception):
            pickled = by_value.dumps(error)
        link.send(Failed(runtime.describe(error), pickled))
        _leave()  # While the exception is current, so that the other ranks show it.
        sys.exit(1)
    _leave()


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
