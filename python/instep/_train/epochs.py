"""The loop over epochs, between whose steps a job saves, ends on a signal, and lets ranks in."""

import contextlib
import copy
import itertools
import signal
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

import torch

from instep._checkpoint import checkpoint, entries
from instep._checkpoint.extras import Extras
from instep._comm.communicator import Communicator
from instep._job import job, surviving
from instep._job.lookup import communicator_of
from instep._support import checks

if TYPE_CHECKING:
    from instep._train.steps import Steps

_NAME = "Steps.epochs"
_EXTRAS, _POSITION = "instep_extras", "instep_position"
_WORK_FOR_A_SAVE = 49
_SAVES, _ADMITS, _STOPS = 1, 2, 4  # A sum over the ranks: only the last can come from several.

_serials = itertools.count()
_loaders: "weakref.WeakValueDictionary[int, Steps]" = weakref.WeakValueDictionary()


def note_loader(steps: "Steps") -> None:
    """Its position is part of any later loop's, since a validation's epoch advances too."""
    if job.current().replacement is None:
        _loaders[next(_serials)] = steps


class _Position:
    def __init__(self, steps: "Steps") -> None:
        self._steps, self._others = steps, {n: x for n, x in _loaders.items() if x is not steps}
        self.epoch = 0 if steps._loops else steps.epoch
        self.identity: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        others = {n: (each.state_dict(), each.epoch) for n, each in self._others.items()}
        own = self._steps.state_dict()
        return {"epoch": self.epoch, "steps": own, "others": others, "identity": self.identity}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._steps.load_state_dict(saved["steps"])
        self.epoch, self.identity = saved["epoch"], saved["identity"]
        for number in self._others.keys() & saved["others"].keys():
            with contextlib.suppress(ValueError):  # The script has other loaders now.
                self._others[number].load_state_dict(saved["others"][number][0])
                self._others[number].set_epoch(saved["others"][number][1])


class Epochs:
    def __init__(
        self, steps: "Steps", count: int, state: MutableMapping[str, Any], folder: Any
    ) -> None:
        self._steps, self._count, self._state, self._folder = steps, count, state, folder
        self._position = _Position(steps)
        self._own = {_POSITION: self._position, _EXTRAS: Extras(state)}
        self._member, self._loop = surviving.member(), 0
        self._found: dict[str, Any] | None = None  # Until the inner loop begins.
        self._has_stepped = self._is_stopping = False
        self._save_at = time.monotonic() + 1

    def __iter__(self) -> Iterator[int]:
        steps, position, member = self._steps, self._position, self._member
        surviving.call(self._check)
        steps._loops += 1
        key = member.script.next_key() if member else None
        with contextlib.ExitStack() as stack:
            if self._folder is not None:
                stack.enter_context(self._outlasting_sigterm())
            stack.callback(setattr, steps, "_epochs", steps._epochs)
            steps._epochs = self
            if not self._begin(int(key) if key and key.isdecimal() else 0):
                return
            first = position.epoch
            for position.epoch in range(first, self._count):
                before, self._has_stepped = steps.epoch, False
                head = key and f"{key}.{position.epoch}."
                with member.script.section(head) if member else contextlib.nullcontext():
                    yield position.epoch
                    self._go_on()
                steps.set_epoch(max(steps.epoch, before + 1))
            position.epoch = max(first, self._count)
            if self._folder is not None and first < self._count:
                self._save_at = 0
                self._meet(is_last=True)

    def begin_pass(self) -> bool:
        """Whether this is the epoch's own pass."""
        if self._has_stepped:
            return False
        self._go_on()
        if self._member:
            self._member.script.end_keys()
        return True

    def between_steps(self) -> None:
        self._has_stepped = True
        if self._folder is not None or self._member:
            self._meet(is_last=False)

    def _check(self) -> None:
        comm = communicator_of(self._steps._group)
        with comm.agree(_NAME, checkpoint=self._folder is not None) as call:
            call.terms["count"] = self._count = checks.integer("count", self._count, 0)
            entries.checked_state(self._state)
            if self._folder is not None:
                self._folder = checks.folder("checkpoint", self._folder)
                self._position.identity = self._identity()

    def _begin(self, loop: int) -> bool:
        """False for a newcomer, if the job has finished this loop."""
        member, self._loop = self._member, loop
        if member:
            member.can_restart |= self._folder is not None
            if any(hasattr(each, "consolidate_state_dict") for each in self._state.values()):
                member.hold()
            member.script.states += [self._state] * bool(loop)
        if member and member.is_replaying:
            if not loop or not member.ask_to_join(loop):
                return False
            self._found = self._share_state()
        elif self._folder is not None:
            self._found = surviving.call(self._read)
        if member and loop and not member.is_replaying:
            member.script.begin_loop(loop)
        self._fill()
        return True

    def _go_on(self) -> None:
        """After the lines above the inner loop, which a resumed or new rank has run once more."""
        self._fill()
        self._found = None
        if self._member and self._member.is_replaying and self._member.is_admitted:
            self._member.is_replaying = False
            surviving.call(self._await_newcomers)

    def _fill(self) -> None:
        if self._found is None:
            return
        large = (torch.nn.Module, torch.optim.Optimizer)
        found = {
            key: each if isinstance(self._state.get(key), large) else copy.deepcopy(each)
            for key, each in self._found.items()
            if key not in self._own
        }
        entries.fill_all(self._state, found)
        entries.fill_all(self._own, {key: self._found[key] for key in self._own})

    def _meet(self, is_last: bool) -> None:
        member = self._member
        view = surviving.view_number()

        def wishes() -> int:
            comm = communicator_of(self._steps._group)
            with comm.agree(_NAME) as call:
                call.count = _STOPS * self._is_stopping
                if comm.rank == 0:
                    call.count += _SAVES * (
                        self._folder is not None and time.monotonic() > self._save_at
                    )
                    admits = (
                        member and self._loop and not is_last and member.sees_newcomers(self._loop)
                    )
                    call.count += _ADMITS * bool(admits)
            return call.count

        wished = surviving.call(wishes, is_step=not is_last)
        if wished & _SAVES or wished >= _STOPS:
            began = time.monotonic()
            surviving.call(self._write)
            self._save_at = time.monotonic() + _WORK_FOR_A_SAVE * (time.monotonic() - began)
        if wished >= _STOPS:
            raise SystemExit(128 + signal.SIGTERM)
        # After a loss meanwhile, the ranks may differ in whether they have got here.
        if (
            member
            and wished & _ADMITS
            and view == surviving.view_number()
            and member.let_in(self._loop)
        ):
            self._share_state()
            surviving.call(self._await_newcomers)

    def _write(self) -> None:
        comm = communicator_of(self._steps._group)
        checkpoint.write(comm, _NAME, {**self._state, **self._own}, self._folder)

    def _read(self) -> dict[str, Any] | None:
        comm = communicator_of(self._steps._group)
        found = checkpoint.read(comm, _NAME, {**self._state, **self._own}, self._folder)
        with comm.agree(_NAME):
            if found is not None and (change := self._change_from(found[_POSITION])):
                raise ValueError(
                    f"the checkpoint in {self._folder} is of another run: {change}. Give this one "
                    "another folder, or take the weights with instep.load"
                )
        return found

    def _share_state(self) -> dict[str, Any]:
        """Collective. Rank 0 has been there before, and newcomers also lack the earlier loops'."""
        assert self._member is not None
        member, states = (
            self._member,
            [*self._member.script.states[:-1], {**self._state, **self._own}],
        )

        def attempt() -> list[dict[str, Any]]:
            comm = communicator_of(None)
            return [_from_rank_0(comm, each, keeps=not member.is_admitted) for each in states]

        *earlier, found = member.run(attempt)
        for state, stored in zip(states, earlier, strict=False):
            entries.fill_all(state, stored)
        member.admit()
        member.has_had_joins = True
        return found

    def _await_newcomers(self) -> None:
        communicator_of(None).core.barrier(f"{_NAME}()")

    def _identity(self) -> dict[str, Any]:
        steps = self._steps
        settings = steps.state_dict()["settings"] | {
            "loop": steps._loops,
            "samples": steps._length(),
        }
        del settings["threads"]
        settings.setdefault("accumulate", 1)
        if steps._is_seed_drawn:
            del settings["seed"]
        for key, each in self._state.items():
            for name, value in getattr(each, "defaults", {}).items():
                if name in ("lr", "weight_decay", "momentum", "betas", "eps"):
                    settings[f"{key}'s {name}"] = repr(value)
        return {"settings": settings, "probes": steps._same_data.probes()}

    def _change_from(self, saved: Mapping[str, Any]) -> str:
        theirs = saved["identity"]["settings"]
        for name, value in self._position.identity["settings"].items():
            if theirs.get(name, value) != value:
                return f"its {name} was {theirs[name]}, and here it is {value}"
        if saved["epoch"] > self._count:
            return f"it has done {saved['epoch']} epochs, and here there are {self._count}"
        if self._steps._same_data.differs_from(saved["identity"]["probes"]):
            return "it had other data"
        return ""

    @contextlib.contextmanager
    def _outlasting_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        earlier = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_stopping", True))
        job.current().outlasts_sigterm = True
        try:
            yield
        finally:
            job.current().outlasts_sigterm = False
            signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)


def _from_rank_0(comm: Communicator, state: Mapping[str, Any], keeps: bool) -> dict[str, Any]:
    """An entry at a time, so that a rank which has them all holds little more."""
    found = {}
    for key in comm.broadcast(_NAME, list(state)):
        with comm.agree(_NAME):
            own = entries.stored_of(state[key], True) if comm.rank == 0 else None
        stored = comm.broadcast(_NAME, own)
        if keeps:
            found[key] = stored
    return found
