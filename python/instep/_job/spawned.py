"""The life of a rank that `spawn` started."""

import contextlib
import ctypes
import io
import pickle
import signal
import sys
from multiprocessing.connection import Connection

import torch.distributed as dist

from instep._job import by_value, init
from instep._job.spawn import Failed
from instep._support import runtime

_PR_SET_PDEATHSIG = 1


def main(link: Connection) -> None:
    # No rank outlives the process that waits for it. If that has gone already, the link is closed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    job = pickle.Unpickler(io.BytesIO(link.recv_bytes()))
    try:
        fn, args = job.load()
        vars(sys.modules["__main__"]).update(job.load())
        init.init()
        link.send_bytes(by_value.dumps(fn(*args)))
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
