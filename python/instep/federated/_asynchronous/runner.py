"""Each rank's part of `asynchronous`."""

import abc
import contextlib
import dataclasses
import pickle
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from instep import _core
from instep._comm import runtime
from instep._comm.communicator import Communicator
from instep._comm.progress import Progress
from instep._support.errors import Error, PeerLostError
from instep._support.rng import derive_seed
from instep._support.warn import warn
from instep.federated._asynchronous.server import NAME, Server
from instep.federated._asynchronous.strategies import AsyncStrategy, FedBuff
from instep.federated._client import Turn
from instep.federated._divergence import Divergence
from instep.federated._replica import Replica
from instep.federated._roster import Roster

_LABEL = f"{NAME}()"
Keeper = _core.RunChannel | _core.ModelServer


@dataclasses.dataclass(frozen=True)
class Update:
    """One update of this rank, as `asynchronous` yields it.

    Attributes:
        number: Its place among all ranks' updates, from 0. None if it did not count.
        staleness: How often the global model changed while this client trained.
        rejected: Whether it was left out for NaN or infinity.
        lost: The ranks that have died so far, or the sites that are lost now.
        client: The id of the client that made it.
        metrics: Those that `train` returned.
        failure: Why it was left out, if `train` raised under `keep_going` or a reply was unfit.
    """

    number: int | None
    staleness: int
    rejected: bool
    lost: list[int]
    client: int = 0
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    failure: str | None = None


@dataclasses.dataclass(frozen=True)
class Settings:
    updates: int
    clients: int
    strategy: AsyncStrategy
    former: AsyncStrategy | None
    """What the same call meant in an earlier release."""
    seed: int
    at_sites: bool
    keep_going: bool
    folder: Path | None


class _Report(NamedTuple):
    """Why a rank has stopped training."""

    failure: str | None
    has_left: bool
    touched: list[str]


class _Ending(NamedTuple):
    lost: list[int]
    failures: dict[int, str]
    starved: bool
    thawed: set[str]
    """The frozen parameters with which the run goes on; none if it is over."""


class Runner(abc.ABC):
    """A subclass says where the clients train."""

    def __init__(self, comm: Communicator, replica: Replica, settings: Settings) -> None:
        self._comm, self._replica, self._settings = comm, replica, settings
        self._divergence = Divergence(is_tolerated=settings.keep_going)
        self._roster = Roster(comm, NAME, simulated=True)
        self._server = None
        if comm.rank == 0:
            self._server = Server(replica, settings.strategy, settings.clients, settings.updates)
        self.lost: list[int] = []
        self._error: Exception | None = None
        self._has_left = False

    def start(self) -> int:
        """Collective. Gives every rank the first model, and returns how many updates are to do."""
        comm, server, settings, resumed = self._comm, self._server, self._settings, None
        self._replica.whole.require_same(comm, NAME)
        with comm.agree(NAME):
            if server:
                same: dict[str, object] = {
                    "clients": settings.clients,
                    "seed": settings.seed,
                    "sites": settings.at_sites or None,
                }
                kept = settings.folder and server.restore(settings.folder, same, settings.former)
                resumed = *(kept or (None, [])), server.count, server.turns
        frozen, clients, count, turns = comm.broadcast(NAME, resumed)
        self._replica.start(comm, NAME, frozen)
        self._roster.load(clients, server.checkpoint if server else None)
        own = range(comm.rank, settings.clients, comm.size) if count < settings.updates else ()
        self._waiting = sorted(self._place_in_line(id, turns[id]) for id in own)
        if count == settings.updates:
            self.close()
        return settings.updates - int(count)

    def close(self) -> None:
        if self._server:
            self._server.close()

    def _place_in_line(self, id: int, turn: int) -> tuple[int, int, int]:
        """A rank's clients take turns, in the order of their seeds."""
        return turn, derive_seed(NAME, (self._settings.seed << 64) + turn, id), id

    def play(self, total: int, progress: bool) -> Generator[Update, None, None]:
        comm = self._comm
        with contextlib.closing(self), Progress(comm, NAME, total, progress) as bar:
            while thawed := (yield from self._serve_and_train(bar)):
                with comm.agree(NAME):  # The vectors' length changes, so a new server starts.
                    self._replica.thaw(thawed)
                    if self._server:
                        self._server.widen(thawed)

    def _serve_and_train(self, bar: Progress) -> Generator[Update, None, set[str]]:
        comm = self._comm
        channel, ending_tag = _core.RunChannel(comm.core, comm.new_tag()), comm.new_tag()
        self._touched: list[str] = []
        with comm.agree(NAME):
            self._update = self._replica.shared.empty()
            keeper = self._server.serve(channel) if self._server else channel
        try:
            yield from self._take_part(keeper, bar)
        except GeneratorExit:
            self._has_left = True
        except KeyboardInterrupt:
            if comm.rank != 0:  # Or the others would go on, as they do after a death.
                with contextlib.suppress(Error):
                    channel.leave()
            comm.abandon(f"was interrupted by KeyboardInterrupt in {_LABEL}")
            raise
        return self._end(keeper, ending_tag)

    @abc.abstractmethod
    def _take_part(self, keeper: Keeper, bar: Progress) -> Iterator[Update]:
        """Until the run is over, or `_error` or `_touched` is set."""

    def _hand_out(self) -> dict[str, Tensor]:
        """Makes the model the newest, and `current` that as rounded. Returns the remainders."""
        replica = self._replica
        replica.show_global()
        remainders = replica.remainders_of(replica.current)
        replica.shared.read(replica.current)
        return remainders

    def _read_update(
        self, start: Tensor, remainders: dict[str, Tensor], tensors: list[Tensor], weight: float
    ) -> None:
        _core.read_flat(tensors, self._update)
        if isinstance(self._settings.strategy, FedBuff):
            length = self._replica.shared.parameter_length
            # Only an infinite parameter that has stayed so gives NaN here and is not rejected.
            self._update[:length].sub_(start[:length]).nan_to_num_(0)
        else:
            self._replica.add_remainders(self._update, remainders)

    def _submit(
        self, keeper: Keeper, id: int, turn: Turn, version: int, newest: Tensor
    ) -> tuple[Update | None, int, bool]:
        """Returns the update unless this rank has to stop, the version, and if the run is over."""
        outcome = turn.outcome
        with self._noting_error():
            self._divergence.note(id, outcome)
        self._touched = outcome.touched
        if self._error or self._touched:
            return None, version, True
        saved = turn.stored if self._settings.folder else b""
        number, staleness, version, late, over, lost = keeper.submit(
            self._update, outcome.weight, version, id, saved, newest
        )
        if late:
            return None, version, True
        self._roster.stored[id] = turn.stored
        self.lost = self.lost if self._settings.at_sites else lost
        place = number if number >= 0 else None
        facts = outcome.rejected, list(self.lost), id, outcome.metrics, outcome.failure
        return Update(place, staleness, *facts), version, over

    def _show(self, update: Update, bar: Progress) -> bool:
        """Before the update is yielded; False after an error."""
        bar.advance(int(update.number is not None))
        with self._noting_error():
            self._replica.show_global()
            if self._server:
                self._server.save_if_due()
        return self._error is None

    @contextlib.contextmanager
    def _noting_error(self) -> Iterator[None]:
        """The first error is raised once the others have been told."""
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    def _report(self) -> _Report:
        failure = None if self._error is None else runtime.describe(self._error)
        return _Report(failure, self._has_left, self._touched)

    def _end(self, keeper: Keeper, tag: int) -> set[str]:
        """By messages, which unlike collectives survive a rank's death."""
        core = self._comm.core
        if isinstance(keeper, _core.ModelServer):
            ending = self._release_ranks(keeper, tag)
        else:
            keeper.leave()
            core.send(pickle.dumps(self._report()), 0, tag, _LABEL)
            ending = self._receive(0, tag)
            core.receive(self._replica.current, 0, tag, _LABEL)
        self.lost = self.lost if self._settings.at_sites else ending.lost
        with self._noting_error():
            self._replica.show_global()
        if self._error is not None:
            raise self._error
        if failures := ending.failures:
            raise _core.remote_error(_LABEL, sorted(failures), failures[min(failures)])
        if ending.starved:
            raise ValueError(
                "the run cannot go on: every client's latest update had the weight 0, or NaN or "
                "infinity. The model is the last good one."
            )
        if self._server and not ending.thawed:
            self._server.warn_of_slow_clients(self._comm.size, ending.lost)
            if self.lost:
                who = "lost sites" if self._settings.at_sites else "dead ranks"
                warn(f"{_LABEL} went on without the {who} {self.lost}")
        return ending.thawed

    def _release_ranks(self, keeper: _core.ModelServer, tag: int) -> _Ending:
        comm, server = self._comm, self._server
        assert server
        lost, starved = keeper.finish(self._replica.current)
        with self._noting_error():
            server.record()
        reports = {0: self._report()}
        for rank in set(range(1, comm.size)) - set(lost):
            with contextlib.suppress(PeerLostError):
                reports[rank] = self._receive(rank, tag)
        thawed = {name for each in reports.values() for name in each.touched}
        if server.count == self._settings.updates or any(r.has_left for r in reports.values()):
            thawed.clear()
        lost = [rank for rank in range(comm.size) if rank not in reports]
        failures = {rank: each.failure for rank, each in reports.items() if each.failure}
        ending = _Ending(lost, failures, starved, thawed)
        for rank in set(reports) - {0}:
            with contextlib.suppress(PeerLostError):
                comm.core.send(pickle.dumps(ending), rank, tag, _LABEL)
                comm.core.send(self._replica.current, rank, tag, _LABEL)
        return ending

    def _receive(self, source: int, tag: int) -> Any:
        message = bytearray(self._comm.core.incoming_bytes(source, tag, _LABEL))
        self._comm.core.receive(message, source, tag, _LABEL)
        return pickle.loads(message)
