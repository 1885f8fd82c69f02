"""Lets ranks that work on their own for long learn early that the work is in vain."""

from instep import _core
from instep._comm.communicator import Communicator


class Watch:
    """Making one is collective. Enter it inside the `agree` block that reports the failure."""

    def __init__(self, comm: Communicator, name: str) -> None:
        self._core = _core.FailureWatch(comm.core, f"{name}()")

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        if isinstance(error, Exception):
            self._core.report()
        del self._core  # Frees its counter, however long a traceback keeps this object.

    def another_failed(self) -> bool:
        """Whether another rank has raised or is lost. Leaving the block then says which."""
        return self._core.another_failed()
