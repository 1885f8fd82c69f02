"""Federated learning in which each client reports at its own time."""

import contextlib
import dataclasses
import pickle
import warnings
from collections.abc import Generator, Iterator
from typing import Any

from torch import nn

from instep import _core
from instep._comm.communicator import Communicator
from instep._comm.progress import Progress
from instep._job.lookup import Group, communicator_of
from instep._support import checks, runtime
from instep._support.errors import Error, PeerLostError
from instep._support.rng import derive_seed
from instep.federated._client import Client, Train, Trainer
from instep.federated._state import independent_state

_NAME = "asynchronous"
_LABEL = f"{_NAME}()"
_LARGEST_DEFAULT_BUFFER = 10  # The FedBuff paper's choice.
_LARGEST_EXPONENT = 10  # Far larger ones would make a stale update's weight underflow.


@dataclasses.dataclass(frozen=True)
class FedAsync:
    """A strategy for `asynchronous` that mixes in each model as it comes (Xie et al., 2019).

    Making one is local, and raises TypeError or ValueError for a bad argument.

    Attributes:
        alpha: The share of a fresh model in the mix; above 0 and at most 1.
        exponent: A stale model's share is alpha / (1 + staleness)^exponent; from 0 to 10.
    """

    alpha: float = 0.3
    exponent: float = 0.5

    def __post_init__(self) -> None:
        checks.number("alpha", self.alpha, positive=True, most=1)
        checks.number("exponent", self.exponent, most=_LARGEST_EXPONENT)


@dataclasses.dataclass(frozen=True)
class FedBuff:
    """A strategy for `asynchronous` that applies the mean of several changes (Nguyen et al., 2022).

    Making one is local, and raises TypeError or ValueError for a bad argument.

    Attributes:
        buffer: How many changes make one step. By default the number of ranks, but at most 10.
        lr: The factor of their mean; above 0.
        exponent: A change counts weight / (1 + staleness)^exponent; from 0 to 10.
    """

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
    """One update of this rank, as `asynchronous` yields it.

    Attributes:
        number: Its place among all ranks' updates, from 0. None if it did not count.
        staleness: How often the global model changed while this client trained.
        rejected: Whether it was left out for NaN or infinity.
        lost: The ranks that have died so far.
    """

    number: int | None
    staleness: int
    rejected: bool
    lost: list[int]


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
        """Ends the run on all ranks, as leaving the loop does, and waits for them."""
        self._steps.close()

    @property
    def lost(self) -> list[int]:
        """The ranks that have died; after the loop, the same list on all others. Local."""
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
    """Federated learning in which no rank waits for another's training. Collective.

    Each rank is a client, and rank 0 also holds the global model, which starts as its own. Every
    rank loops over the result. The run survives the death of any rank but 0.

    Args:
        model: This rank's model, not wrapped in DDP. After the loop it is the same on all ranks.
        train: `train(model, client)` trains the newest global model on the client's data, and
            returns its weight. It makes no collective calls.
        updates: The run ends after this many updates of all ranks together.
        strategy: `FedAsync()` or, by default, `FedBuff()`.
        progress: Whether to show a bar on a terminal.
        group: A torch process group; by default all ranks.

    Returns:
        An iterator with an `Update` for each of this rank's updates; `model` is then the newest
        global model. Its `lost` lists the ranks that have died.

    Raises:
        TypeError, ValueError: An argument is bad; or, on every rank, no client's update is usable.
        RemoteError: Another rank had a bad argument or too little memory, or its `train` raised.
            The group stays usable.
        MismatchError: The ranks differ in `updates`, `strategy` or their models' tensors.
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
            channel, ending_tag = _core.RunChannel(comm.core, comm.new_tag()), comm.new_tag()
            with comm.agree(_NAME):
                self.state.read(self.current)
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
            try:
                self.state.write(self.current)
            except Exception as error:
                self.error = error
                return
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
            self.comm.core.send(pickle.dumps(failure), 0, tag, _LABEL)
            self.lost, failures, starved = self._receive(0, tag)
            self.comm.core.receive(self.current, 0, tag, _LABEL)
        with contextlib.suppress(*([ValueError, TypeError] if self.error else [])):
            self.state.write(self.current)  # A failed `train` may have changed the architecture.
        if self.error is not None:
            raise self.error
        if failures:
            raise _core.remote_error(_LABEL, sorted(failures), failures[min(failures)])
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
        ending = pickle.dumps((self.lost, failures, starved))
        for rank in set(reports) - {0}:
            with contextlib.suppress(PeerLostError):
                comm.core.send(ending, rank, tag, _LABEL)
                comm.core.send(self.current, rank, tag, _LABEL)
        return failures, starved

    def _receive(self, source: int, tag: int) -> Any:
        message = bytearray(self.comm.core.incoming_bytes(source, tag, _LABEL))
        self.comm.core.receive(message, source, tag, _LABEL)
        return pickle.loads(message)
