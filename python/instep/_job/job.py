"""All that a process knows of the job that it is in."""

import atexit
import contextlib
import contextvars
import dataclasses
import multiprocessing.util
import os
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from instep import _core
from instep._comm.communicator import Communicator

if TYPE_CHECKING:
    from instep._job.member import Member


@dataclasses.dataclass
class Job:
    timeout: timedelta | None = None
    """That of `init()`, for the groups that name none."""
    own_timeouts: set[int] = dataclasses.field(default_factory=set)
    """The handles of the subgroups that do."""
    device: torch.device | None = None
    """Barriers wait for it, as those of its own backend would."""
    stores: dict[tuple[str, int], dist.Store] = dataclasses.field(default_factory=dict)
    """By address. Rank 0's server must outlive every group, and torch may share it later."""
    guard: _core.Group | None = None
    """The group through which the guard's ranks talk, while it runs."""
    member: "Member | None" = None
    """Under `instep run`."""
    outlasts_sigterm: bool = False
    """Whether that signal only asks for a checkpoint, which loader workers must live to see."""

    communicators: "weakref.WeakKeyDictionary[dist.ProcessGroup, Communicator]" = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
    """One for each of torch's groups that a call has used."""
    launched: Communicator | None = None
    """The launcher's ranks, for calls that come before torch has a group."""
    joined: _core.Group | None = None
    """Ranks that have met, and are about to become torch's default group."""
    plain: Communicator | None = None
    """This process, while no launcher names others."""
    alone: Communicator | None = None
    """This rank by itself, for the calls that a callback makes."""

    _finaliser: multiprocessing.util.Finalize | None = None
    # For each thread: another one may go on with the job's own calls.
    _replacement: contextvars.ContextVar[Communicator | None] = dataclasses.field(
        default_factory=lambda: contextvars.ContextVar("group", default=None)
    )

    @property
    def replacement(self) -> Communicator | None:
        """What instep's calls use at present, in place of the groups that they name."""
        return self._replacement.get()

    @contextlib.contextmanager
    def replaced_by(self, comm: Communicator) -> Iterator[None]:
        token = self._replacement.set(comm)
        try:
            yield
        finally:
            self._replacement.reset(token)

    def stop_guard(self) -> None:
        if self.guard is not None:
            torch.ops.instep_guard.stop()
            self.guard = None

    def leave_at_exit(self) -> None:
        """multiprocessing's children skip atexit, but run its own finalisers."""
        if multiprocessing.parent_process() and self._finaliser is None:
            self._finaliser = multiprocessing.util.Finalize(None, _leave, exitpriority=-100)

    def forked(self) -> "Job":
        """A child keeps the groups, which refuse its calls. It must not join them a second time."""
        kept = {"launched": self.launched, "outlasts_sigterm": self.outlasts_sigterm}
        return Job(communicators=self.communicators, **kept)  # type: ignore[arg-type]


# A forked child's ancestors stay here, since their stores must not be closed from the child.
_jobs = [Job()]


def current() -> Job:
    return _jobs[-1]


def _leave() -> None:
    current().stop_guard()
    _core.close_all()
    _core.retire()


atexit.register(_leave)  # At import, so that the program's own handlers run before it.
os.register_at_fork(after_in_child=lambda: _jobs.append(current().forked()))
