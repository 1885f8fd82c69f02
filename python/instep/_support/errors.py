"""What instep raises. Bad arguments and bad data are ValueError or TypeError instead."""

import builtins
from collections.abc import Iterable

from torch.distributed import DistBackendError


class Error(DistBackendError):
    """The base of instep's errors. Unless it is a `RemoteError`, the group has usually ended.

    Attributes:
        ranks: The ranks at fault, counted within the group; for a deadlock, within the job.
    """

    __module__ = "instep"

    def __init__(self, message: str = "", *, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class MismatchError(Error):
    """Ranks made calls that do not fit together. No output was written, and the group has ended.

    The message gives each rank's call and line, and `ranks` those that differ from the most.
    """

    __module__ = "instep"


class PeerLostError(Error):
    """The `ranks` died, or left while others still needed them.

    The group's collectives have ended, but messages between living ranks still flow.
    """

    __module__ = "instep"


class DeadlockError(Error):
    """The `ranks` wait for each other in a cycle, which the message shows. The group has ended."""

    __module__ = "instep"


class TimeoutError(Error, builtins.TimeoutError):
    """The `ranks` are alive, but later than the caller allowed. The group has ended.

    It is also Python's built-in `TimeoutError`.
    """

    __module__ = "instep"


class RemoteError(Error):
    """Your code, a check or an allocation failed on other `ranks`. The group stays usable.

    The message has the first one's traceback. Those ranks raise their own exceptions.
    """

    __module__ = "instep"
