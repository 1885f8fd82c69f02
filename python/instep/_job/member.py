"""A rank under `instep run`: its place in the views, and the group that each view has."""

import contextlib
import dataclasses
import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import NoReturn, TypeVar

import torch.distributed as dist

from instep import _core
from instep._comm.communicator import FOLLOWED, Communicator
from instep._job import backend, init, job, joining
from instep._job.job_folder import REPLACE, Card, JobFolder
from instep._job.script import Script
from instep._support.errors import Error, PeerLostError, TimeoutError
from instep._support.rng import RandomState
from instep._torch import c10d, fsdp

T = TypeVar("T")

LOSSES = (PeerLostError, TimeoutError)

_TOP, _NO_PROGRESS = 0, -1
_FOR_A_HOST = 0.5  # For the other ranks of a host to check in, when one of them is unreachable.
_FOR_A_RESTART = 3.0  # After that, a new generation begins with whoever is there.
_FOR_LAST_KEYS = 0.1  # The others may have met already, and would wait for a rank that gives up.
_FOR_A_SET_UP = timedelta(seconds=10)  # After that the members try again, for twice as long.
_BETWEEN_LOOKS = 0.02  # For newcomers.


class _Repeat(Exception):
    """Undoes a call that cannot be committed."""


@dataclasses.dataclass
class _ViewStore:
    """For joining, which must not wait for a member that has gone before it can be watched."""

    member: "Member"
    view: _core.View
    _ends_at: float = math.inf

    def set(self, key: str, value: bytes) -> None:
        self.member.folder.set(self._file(key), value)

    def get(self, key: str) -> bytes | None:
        return self.member.folder.get(self._file(key))

    def check(self, keys: list[str]) -> bool:
        is_there = self.member.folder.check([self._file(key) for key in keys])
        if self.member.is_outdated(self.view):
            self._ends_at = min(self._ends_at, time.monotonic() + _FOR_LAST_KEYS)
            if not is_there or time.monotonic() > self._ends_at:
                raise RuntimeError("a member has gone")
        return is_there

    def _file(self, key: str) -> str:
        return f"join.{self.view.number}.{key.replace('/', '.')}"


class Member:
    """Until it `is_admitted`, it is a newcomer that runs the script alone."""

    view: _core.View

    def __init__(
        self, folder: JobFolder, id: str, card: Card, local_rank: int, patience: float | None
    ) -> None:
        self.folder, self.id, self.card, self.patience = folder, id, card, patience
        self.membership, self.script = _core.Membership(folder, id), Script(folder)
        self._local_rank = local_rank
        self._comm: Communicator | None = None
        self._calls, self._progress, self._looked_at = 0, _NO_PROGRESS, 0.0
        self._has_committed = self._is_held = False
        self.is_admitted = self.is_replaying = self.is_in_call = self.has_had_joins = False
        self.can_restart = False

    def enter(self, start: int) -> None:
        """Before the script. It waits for a generation to begin, or is a newcomer to one."""
        membership, began, asked = self.membership, time.monotonic(), None

        def found() -> _core.View | None:
            nonlocal asked, began
            view = membership.latest()
            if view and self.id in view.members:
                return view
            if view and not membership.has_ended(view):
                began = time.monotonic()
                return None if self.folder.check([f"held.{view.generation}"]) else view
            if asked != (asked := view.number if view else -1):
                membership.request(_TOP)
            membership.start(1 if view and time.monotonic() > began + _FOR_A_RESTART else start)
            return None

        self.view = self._until(found)
        if self.id in self.view.members:
            self._progress = 0
            self.admit()
            self._connect()
        else:
            self.is_replaying = True
            self._set_up(dist.HashStore(), dist.HashStore(), 0, 1, _FOR_A_SET_UP)

    def admit(self) -> None:
        self.is_admitted = True
        self.card.note_membership()

    @property
    def is_held(self) -> bool:
        """Whether the ranks hold things that no other rank has, so that they cannot change."""
        return self._is_held or fsdp.is_in_use()

    def hold(self, *, can_restart: bool = False) -> None:
        """From now on, a loss has all ranks begin the script again, or ends the job."""
        if not self.is_admitted:
            self.await_for(lambda: None)
        if not self._is_held:
            self.folder.create(f"held.{self.view.generation}", b"")
        self._is_held, self.can_restart = True, self.can_restart or can_restart

    def run(self, attempt: Callable[[], T]) -> T:
        """Repeats `attempt` until all ranks that are left have its result."""
        if self.is_held:
            self.hold()
        draws = RandomState()
        while True:
            self.is_in_call, self._has_committed = True, False
            self._progress = 2 * self._calls if self.is_admitted else _NO_PROGRESS
            try:
                result = attempt()
                self.commit()
                return result
            except _Repeat:
                pass
            except LOSSES as error:
                if self.is_held:
                    raise
                self._regroup(error)
            finally:
                self.is_in_call, self.card.work = False, ""
            draws.restore()

    def commit(self) -> None:
        """The last thing in an attempt that can still be undone."""
        if self._has_committed or self._comm is None:
            return
        self._progress = 2 * self._calls + 1
        try:
            self._comm.core.barrier("the end of a call")
        except LOSSES as error:
            if self.is_held:
                raise
            self._regroup(error)
            if not self.view.commits(self._progress):
                raise _Repeat from None
        self._calls, self._has_committed = self._calls + 1, True
        self._progress = 2 * self._calls

    @contextlib.contextmanager
    def impatient(self) -> Iterator[None]:
        """In the block, a rank that is later than `--patience` is dropped."""
        if self.patience:
            _core.set_timeout(self.patience)
        try:
            yield
        finally:
            limit = job.current().timeout or backend.FOR_EVER
            _core.set_timeout(None if limit == backend.FOR_EVER else limit.total_seconds())

    def sees_newcomers(self, loop: int) -> bool:
        """Local."""
        if self.is_held or time.monotonic() < self._looked_at + _BETWEEN_LOOKS:
            return False
        self._looked_at = time.monotonic()
        return bool(self.membership.candidates(self.view, loop))

    def let_in(self, loop: int) -> bool:
        """Collective, between two calls. Whether newcomers were let in."""
        self._next_view(None, loop)
        admitting = self.view  # Only some ranks may see a loss while they connect, and move on.
        self._connect()
        return admitting.newcomers > 0

    def ask_to_join(self, loop: int) -> bool:
        """Waits until it is in a view, or the job has begun a later loop."""
        self.membership.request(loop)
        generation = self.view.generation

        def outcome() -> _core.View | int | None:
            view = self.membership.latest()
            if view and view.generation == generation and self.id in view.members:
                return view
            return self.script.loop_after(loop)

        if isinstance(found := self.await_for(outcome), int):
            return False
        self.view, self._calls = found, found.least_progress // 2
        self._connect()
        return True

    def await_for(self, look: Callable[[], T | None]) -> T:
        """A newcomer's wait, which ends its process if its generation ends first."""

        def checked() -> T | None:
            view = self.membership.latest()
            if (
                not view
                or view.generation != self.view.generation
                or self.membership.has_ended(view)
            ):
                self.card.note_membership()  # It is not to blame, so it is replaced at once.
                _exit(0 if self.folder.ending() else REPLACE)
            return look()

        return self._until(checked)

    def _until(self, look: Callable[[], T | None]) -> T:
        began = time.monotonic()
        while True:
            if (ending := self.folder.ending()) and (ending[0] or not self.is_admitted):
                _exit(ending[0])
            if (found := look()) is not None:
                return found
            time.sleep(min(0.001 + (time.monotonic() - began) / 20, 0.05))

    def _regroup(self, error: Error) -> None:
        self._next_view(error)
        self._connect()

    def _next_view(self, error: Error | None, loop: int = _TOP) -> None:
        last, began = self.view, time.monotonic()
        blames = isinstance(error, LOSSES) and FOLLOWED not in str(error)
        accused = [last.members[rank] for rank in error.ranks] if error and blames else []
        self.membership.check_in(last, self._progress, accused, loop)
        if self._progress == _NO_PROGRESS or self.membership.how_gone(self.id):
            _exit(REPLACE)
        if error and self._comm:
            self._comm.abandon(FOLLOWED)  # Another rank may be waiting for this one's message.
        self.view = self._until(
            lambda: self.membership.decide(last, time.monotonic() > began + _FOR_A_HOST)
        )
        if self.id not in self.view.members:
            _exit(REPLACE)
        if self.id == self.view.members[0]:
            for line in changes(self.membership, last, self.view):
                print(f"instep: {line}", file=sys.stderr, flush=True)

    def is_outdated(self, view: _core.View) -> bool:
        later = self.membership.view(view.number + 1)
        return later is not None or any(map(self.membership.how_gone, view.members))

    def _connect(self) -> None:
        for failures in itertools.count():
            view, self._comm = self.view, None
            c10d.drop_default_group()
            store = dist.FileStore(str(self.folder.root / f"torch.{view.number}"), -1)
            try:
                place = view.members.index(self.id), len(view.members)
                limit = _FOR_A_SET_UP * 2 ** min(failures, 10)
                return self._set_up(_ViewStore(self, view), store, *place, limit)
            except Error as error:
                # A rank that is late or has given up may only have seen the loss first.
                if self.is_outdated(view) or isinstance(error, TimeoutError):
                    self._next_view(None)
                elif isinstance(error, PeerLostError):
                    self._next_view(error)
                else:
                    raise

    def _set_up(
        self, meeting: joining.Store, store: dist.Store, rank: int, size: int, limit: timedelta
    ) -> None:
        timeout, hook = job.current().timeout or backend.FOR_EVER, sys.excepthook
        self._comm = init.create_default_group(
            meeting, store, rank, size, self._local_rank, timeout, limit
        )
        sys.excepthook = hook  # torch wraps it for each group, with a rank that will not last.


def changes(membership: _core.Membership, last: _core.View, view: _core.View) -> Iterator[str]:
    """A line for each loss and each join."""
    size = f"{len(view.members)} rank{'s' * (len(view.members) > 1)}"
    if view.generation != last.generation:
        yield f"no rank was left to go on, so the script began again on {size}"
        return
    for rank, id in enumerate(last.members):
        if id not in view.members:
            how = membership.how_gone(id) or "stopped answering"
            yield f"lost rank {rank}, which {how}; going on with {size}"
    for rank in range(len(view.members) - view.newcomers, len(view.members)):
        yield f"rank {rank} joined; going on with {size}"


def _exit(status: int) -> NoReturn:
    """Past the script's handlers, which must not save or report for a job that it is not in."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    os._exit(status)
