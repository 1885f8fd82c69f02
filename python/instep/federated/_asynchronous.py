"""Federated learning in which each client reports at its own time."""

import contextlib
import dataclasses
import warnings
from collections.abc import Generator, Iterator
from typing import Any

from torch import nn

from instep import _core
from instep._comm.communicator import Communicator, remote_error
from instep._comm.progress import Progress
from instep._job.lookup import Group, communicator_of
from instep._support import checks, runtime
from instep._support.errors import Error, PeerLostError
from instep.federated._client import Client, Train, Trainer, derive_seed
from instep.federated._state import independent_state

_NAME = "asynchronous"
_LARGEST_DEFAULT_BUFFER = 10  # The FedBuff paper's choice.
_LARGEST_EXPONENT = 10  # Far larger ones would make a stale update's weight underflow.


@dataclasses.dataclass(frozen=True)
class FedAsync:
    """Mixes in each model as it comes, with the share alpha / (1 + staleness)^exponent (Xie et
    al., 2019)."""

    alpha: float = 0.3
    exponent: float = 0.5

    def __post_init__(self) -> None:
        checks.number("alpha", self.alpha, positive=True, most=1)
        checks.number("exponent", self.exponent, most=_LARGEST_EXPONENT)


@dataclasses.dataclass(frozen=True)
class FedBuff:
    """Applies the mean of each `buffer` changes, weighted by weight / (1 + staleness)^exponent
    (Nguyen et al., 2022). By default `buffer` is the number of ranks, but at most 10."""

    buffer: int | None = None
    lr: float = 1.0
    exponent: float = 0.5

    def __post_init__(self) -> None:
        if self.buffer is not None:
            checks.integer("buffer", self.buffer, 1)
        checks.number("lr", self.lr, positive=True)
        checks.number("exponent", self.exponent, most=_LARGEST_EXPONENT)


@dataclasses.dataclass(frozen=True)
class Update:
    number: int | None
    """Its place among all ranks' updates, from 0. None if it did not count."""
    staleness: int
    """How often the global model changed while this client trained."""
    rejected: bool
    """Whether it was left out for NaN or infinity."""
    lost: list[int]
    """The ranks that have died so far."""


class Updates:
    """This rank's updates. Leaving a `for` loop over them ends the run, whoever else holds this."""

    def __init__(self, run: "_Run", progress: bool) -> None:
        self._run = run
        self._steps = run.play(progress)

    def __iter__(self) -> Iterator[Update]:
        yield from self._steps

    def __next__(self) -> Update:
        return next(self._steps)

    def close(self) -> None:
        self._steps.close()

    @property
    def lost(self) -> list[int]:
        """The ranks that have died; after the loop, the same list on all others."""
        return list(self._run.lost)


def asynchronous(
    model: nn.Module,
    train: Train,
    *,
    updates: int,
    strategy: FedAsync | FedBuff | None = None,
    progress: bool = True,
    group: Group = None,
) -> Updates:
    """Each rank runs `train(model, client)` again and again, and waits for no other's training.

    Yields after each of this rank's updates, with the newest global model. The run ends after
    `updates` of them in all, with the same model on every rank.
    """
    comm = communicator_of(group)
    with comm.agree(_NAME) as call:
        run = _Run(comm, model, train, updates, FedBuff() if strategy is None else strategy)
        call.terms.update(updates=run.updates, strategy=run.strategy)
    run.state.require_same(comm, _NAME)
    run.state.copy_from_root(comm, _NAME)
    return Updates(run, progress)


class _Run:
    def __init__(
        self,
        comm: Communicator,
        model: nn.Module,
        train: Train,
        updates: int,
        strategy: FedAsync | FedBuff,
    ) -> None:
        if not isinstance(strategy, (FedAsync, FedBuff)):
            raise TypeError(f"strategy must be FedAsync() or FedBuff(), not {strategy!r}")
        self.comm = comm
        self.strategy = strategy
        self.updates = checks.integer("updates", updates, 0)
        self.state = independent_state(model)
        self.trainer = Trainer(model, train)
        self.current = self.state.empty()
        self.update = self.state.empty()
        self.lost: list[int] = []
        self.error: Exception | None = None

    def play(self, progress: bool) -> Generator[Update, None, None]:
        comm = self.comm
        with Progress(comm, _NAME, self.updates, progress) as bar:
            self.state.read(self.current)
            channel, ending_tag = _core.RunChannel(comm.core, comm.new_tag()), comm.new_tag()
            keeper = self._serve(channel) if comm.rank == 0 else channel
            try:
                yield from self._take_part(keeper, bar)
            except GeneratorExit:
                pass
            except KeyboardInterrupt:
                if comm.rank != 0:  # Or the others would go on, as they do after a death.
                    with contextlib.suppress(Error):
                        channel.leave()
                comm.abandon(f"was interrupted by KeyboardInterrupt in {_NAME}()")
                raise
            self._end(keeper, ending_tag)

    def _serve(self, channel: _core.RunChannel) -> _core.ModelServer:
        rule = self.strategy
        if isinstance(rule, FedAsync):
            buffer, rate = 0, rule.alpha
        else:
            buffer, rate = rule.buffer or min(self.comm.size, _LARGEST_DEFAULT_BUFFER), rule.lr
        length = self.state.parameter_length
        return _core.ModelServer(
            channel, self.current, buffer, rate, rule.exponent, length, self.updates
        )

    def _take_part(
        self, keeper: _core.RunChannel | _core.ModelServer, bar: Progress
    ) -> Iterator[Update]:
        version, turn, over = 0, 0, self.updates == 0
        while not over:
            try:
                weight, rejected = self._train(turn)
            except Exception as error:
                self.error = error
                return
            number, staleness, version, late, over, self.lost = keeper.submit(
                self.update, 0 if rejected else weight, version, self.current
            )
            if late:
                return
            turn += 1
            bar.advance(int(number >= 0))
            self.state.write(self.current)
            yield Update(number if number >= 0 else None, staleness, rejected, list(self.lost))

    def _train(self, turn: int) -> tuple[float, bool]:
        """Leaves in `update` what the strategy wants, and returns the weight and if it is bad."""
        state, rank = self.state, self.comm.rank
        state.write(self.current)
        state.read(self.current)  # As rounded, so that the change is the training's alone.
        parameters = state.tensors()[: state.parameter_count]
        weight = self.trainer.run(Client(rank, turn, derive_seed(_NAME, turn, rank)), parameters)
        tensors = state.readable()
        _core.read_flat(tensors, self.update)
        if isinstance(self.strategy, FedBuff):
            length = state.parameter_length
            # Only an infinite parameter that has stayed so gives NaN here and is not rejected.
            self.update[:length].sub_(self.current[:length]).nan_to_num_(0)
        return weight, _core.find_diverged(tensors, self.current) is not None

    def _end(self, keeper: _core.RunChannel | _core.ModelServer, tag: int) -> None:
        """By messages, which unlike collectives survive a rank's death."""
        failure = None if self.error is None else runtime.describe(self.error)
        if isinstance(keeper, _core.ModelServer):
            failures, starved = self._release_clients(keeper, failure, tag)
        else:
            keeper.leave()
            self.comm.send(_NAME, failure, 0, tag)
            self.lost, failures, starved = self._receive(0, tag)
            self.comm.core.receive(self.current, 0, tag, f"{_NAME}()")
        with contextlib.suppress(*([ValueError, TypeError] if self.error else [])):
            self.state.write(self.current)  # A failed `train` may have changed the architecture.
        if self.error is not None:
            raise self.error
        if failures:
            raise remote_error(_NAME, sorted(failures), failures[min(failures)])
        if starved:
            raise ValueError(
                "the run cannot go on: every client's latest update had the weight 0, or NaN or "
                "infinity. The model is the last good one."
            )
        if self.lost and self.comm.rank == 0:
            warnings.warn(f"{_NAME}() went on without the dead ranks {self.lost}", stacklevel=4)

    def _release_clients(
        self, server: _core.ModelServer, failure: str | None, tag: int
    ) -> tuple[dict[int, str], bool]:
        comm = self.comm
        lost, starved = server.finish(self.current)
        reports = {0: failure}
        for rank in set(range(1, comm.size)) - set(lost):
            with contextlib.suppress(PeerLostError):
                reports[rank] = self._receive(rank, tag)
        self.lost = [rank for rank in range(comm.size) if rank not in reports]
        failures = {rank: text for rank, text in reports.items() if text is not None}
        parts = []
        for rank in set(reports) - {0}:
            parts += comm.send(_NAME, (self.lost, failures, starved), rank, tag)
            parts.append(comm.core.send(self.current, rank, tag, f"{_NAME}()"))
        for part in parts:
            with contextlib.suppress(PeerLostError):
                part.wait()
        return failures, starved

    def _receive(self, source: int, tag: int) -> Any:
        received = self.comm.receive(_NAME, [source], tag)
        return received and received[1]
