"""What instep raises. Bad arguments and bad data are ValueError or TypeError instead."""

import builtins
from collections.abc import Iterable

from torch.distributed import DistBackendError


class Error(DistBackendError):
    """`ranks` lists the ranks at fault."""

    __module__ = "instep"

    def __init__(self, message: str = "", *, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class MismatchError(Error):
    """Ranks made calls that do not fit together."""

    __module__ = "instep"


class PeerLostError(Error):
    """A rank died, or left while others still needed it."""

    __module__ = "instep"


class DeadlockError(Error):
    """Ranks wait for each other in a cycle."""

    __module__ = "instep"


class TimeoutError(Error, builtins.TimeoutError):
    """Living ranks were later than the caller allowed."""

    __module__ = "instep"


class RemoteError(Error):
    """The user's code failed on another rank. The group stays usable."""

    __module__ = "instep"
