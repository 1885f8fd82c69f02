"""`instep run` on one host: keeps a number of ranks alive, and tells the job when one has gone."""

import contextlib
import dataclasses
import itertools
import os
import secrets
import select
import signal
import sys
import time

from instep import _core
from instep._job.job_folder import REPLACE, Card, JobFolder
from instep._support import files

_BEAT = 1.0
_SILENCE = 10.0  # After so long without a beat, a launcher and its ranks count as gone.
_LAST_WORDS = 5.0  # For ranks to end by themselves, once the job has.
_LONGEST_PAUSE = 60.0
_SHORT_LIFE, _MOST_SHORT_LIVES = 10.0, 10
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclasses.dataclass
class Rank:
    id: str
    slot: int
    card: Card
    launcher: int
    stopped_at: float | None = None
    killed_as: str = ""


class Forked(BaseException):
    """Takes a new process out of its launcher's loop."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank


class Launcher:
    def __init__(self, folder: JobFolder, ranks: int, patience: float | None) -> None:
        self._folder, self._patience = folder, patience
        self._id, self._serials = secrets.token_hex(4), itertools.count()
        self._membership = _core.Membership(folder, self._id)
        self._ranks: dict[int, Rank] = {}
        self._due = dict.fromkeys(range(ranks), 0.0)  # When each empty slot is filled.
        self._pauses = [0.0] * ranks
        self._signal = 0
        self._beats: dict[str, tuple[bytes | None, float]] = {}
        self._generations: dict[int, float] = {}
        self._wakeups = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def supervise(self) -> int:
        """Returns the job's exit status. In each new rank it raises Forked."""
        signal.set_wakeup_fd(self._wakeups[1], warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in _ENDING:
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._pass_on)
        beat_at, ended_at = 0.0, None
        while True:
            self._reap()
            now, ending = time.monotonic(), self._folder.ending()
            if now >= beat_at:
                self._folder.set(f"beat.{self._id}", str(now).encode())
                beat_at = now + _BEAT
            if not self._ranks and (ending or self._signal):
                return self._leave(ending)
            ended_at = ended_at or (now if ending and ending[0] else None)
            self._look_after(now, is_over=ended_at is not None and now > ended_at + _LAST_WORDS)
            for slot in [slot for slot, due in self._due.items() if due <= now]:
                if not (ending or self._signal):
                    self._fork(slot)
            if select.select(self._wakeups[:1], [], [], 0.25)[0]:
                os.read(self._wakeups[0], 4096)

    def _leave(self, ending: tuple[int, str] | None) -> int:
        view = self._membership.latest()
        if ending is None and (view is None or self._membership.has_ended(view)):
            self._folder.end(128 + self._signal, "")
        if ending and ending[1]:
            print(f"instep run: {ending[1]}", file=sys.stderr)
        return ending[0] if ending else 128 + self._signal

    def _pass_on(self, number: int, _: object) -> None:
        self._signal = number
        for pid in self._ranks:
            os.kill(pid, signal.SIGTERM)

    def _fork(self, slot: int) -> None:
        rank = Rank(f"{self._id}-{next(self._serials):06}", slot, Card(), os.getpid())
        sys.stdout.flush()
        signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING)  # Until each side has its own handlers.
        if pid := os.fork():
            self._ranks[pid] = rank
            del self._due[slot]
        else:
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, *_ENDING):
                if callable(signal.getsignal(number)):
                    is_ctrl_c = number == signal.SIGINT
                    signal.signal(
                        number, signal.default_int_handler if is_ctrl_c else signal.SIG_DFL
                    )
            for descriptor in self._wakeups:
                os.close(descriptor)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING)
        if not pid:
            raise Forked(rank)

    def _reap(self) -> None:
        for pid, rank in list(self._ranks.items()):
            changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if changed and (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
                rank.stopped_at = time.monotonic() if os.WIFSTOPPED(status) else None
            elif changed:
                del self._ranks[pid]
                self._judge(rank, pid, os.waitstatus_to_exitcode(status))

    def _judge(self, rank: Rank, pid: int, code: int) -> None:
        """The end of the job is written first, so that nobody goes on without this rank."""
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        how = f"{rank.killed_as or how} (process {pid} on {os.uname().nodename})"
        if rank.card.is_member and code >= 0 and code != REPLACE:
            self._folder.end(code, f"the job ends, since a rank {how}" if code else "")
        elif code < 0 and not self._signal and self._is_second_death(work := rank.card.work):
            self._folder.end(1, f"the job ends, since two ranks have died in {work}")
        self._membership.note_gone(rank.id, how)
        # One that never got in may fail again, and must not keep disturbing the job.
        pause = 0.0 if rank.card.is_member else self._pauses[rank.slot]
        self._pauses[rank.slot] = 0.0 if rank.card.is_member else min(2 * pause + 1, _LONGEST_PAUSE)
        self._due[rank.slot] = time.monotonic() + pause

    def _is_second_death(self, work: str) -> bool:
        """The work is repeated within two views. By a later one, it has succeeded meanwhile."""
        if not work or (view := self._membership.latest()) is None:
            return False
        key = f"died.{files.checksum(work.encode())}"
        first = self._folder.get(key)
        self._folder.set(key, b"%d" % view.number)
        return first is not None and view.number <= int(first) + 2

    def _look_after(self, now: float, is_over: bool) -> None:
        view = self._membership.latest()
        members = view.members if view else []
        for pid, rank in self._ranks.items():
            if self._patience and rank.stopped_at and now > rank.stopped_at + self._patience:
                rank.killed_as = f"was stopped for {self._patience:g} s, and then killed"
            elif is_over or (
                rank.card.is_member and not self._is_in(rank) and not self._folder.ending()
            ):
                rank.killed_as = "was dropped"
            if rank.killed_as:
                os.kill(pid, signal.SIGKILL)
        for launcher in {each.rpartition("-")[0] for each in members} - {self._id}:
            beat = self._folder.get(f"beat.{launcher}")
            if launcher not in self._beats or self._beats[launcher][0] != beat:
                self._beats[launcher] = beat, now
            elif now > self._beats[launcher][1] + _SILENCE:
                for each in (x for x in members if x.startswith(launcher)):
                    self._membership.note_gone(each, "was lost with its launcher")
        if view and view.generation not in self._generations:
            self._generations[view.generation] = now
            with contextlib.suppress(IndexError):
                if (
                    now - list(self._generations.values())[-_MOST_SHORT_LIVES]
                    < _SHORT_LIFE * _MOST_SHORT_LIVES
                ):
                    self._folder.end(1, "the job ends, since all its ranks keep dying")

    def _is_in(self, rank: Rank) -> bool:
        """Asked after its card was read, so that a rank which has just joined is in."""
        view = self._membership.latest()
        return view is not None and rank.id in view.members
