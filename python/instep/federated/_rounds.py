"""Federated learning in step."""

import contextlib
import dataclasses
import math
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from instep import _core
from instep._comm.communicator import Communicator
from instep._comm.progress import Progress
from instep._comm.shared import Pool
from instep._job.lookup import Group, communicator_of
from instep._support import checks
from instep._support.rng import Kind, derive_seed, seeded
from instep.federated._checkpoint import Checkpoint
from instep.federated._client import Client, Train, Trainer
from instep.federated._state import independent_state
from instep.federated._strategies import FedAvg, Strategy

_NAME = "rounds"
_LONGEST_SHARED = 4 << 20
_LABEL = f"{_NAME}()"
_UNSEEDED: tuple[Kind, ...] = ("numpy", "python")  # `train` has client.seed for those.


@dataclasses.dataclass(frozen=True)
class Round:
    """A finished round, as `rounds` yields it; the same on all ranks.

    Attributes:
        number: From 0.
        clients: The ids of all that were chosen, sorted.
        rejected: Those of them that were left out for NaN or infinity.
        weight: The sum of the others' weights.
    """

    number: int
    clients: list[int]
    rejected: list[int]
    weight: float


class _Outcome(NamedTuple):
    weight: float
    rejected: bool


def rounds(
    model: nn.Module,
    train: Train,
    *,
    rounds: int,
    clients: int | None = None,
    strategy: Strategy | None = None,
    fraction: float = 1.0,
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    group: Group = None,
) -> Iterator[Round]:
    """Federated learning in rounds. The call, and each step of its iterator, are collective.

    In each round the chosen clients train the global model, and the strategy makes the next one
    from their weighted mean. Nothing is trained until you iterate.

    Args:
        model: Of the same architecture on all ranks; rank 0's values start the run. At each yield
            it is the new global model, and after an error the last one.
        train: `train(model, client)` trains on the data of `client.id`, with an optimiser that it
            makes itself, and returns the client's weight, such as its number of samples.
        rounds: How many in all, those in the checkpoint included.
        clients: How many to simulate; any rank may then run any client. None makes each rank one.
        strategy: A `Strategy`; by default `FedAvg()`.
        fraction: The share of the clients that a round chooses; it takes at least one.
        seed: Decides the choice of clients, and torch's generators inside `train`.
        checkpoint: A folder in which rank 0 saves each round, and from which the same call resumes.
        progress: Whether to show a progress bar on a terminal.
        group: A torch process group; by default all ranks.

    Returns:
        An iterator of a `Round` for each round that is still to do.

    Raises:
        TypeError, ValueError: An argument is wrong, or a round has no usable update.
        ValueError: On rank 0, the checkpoint is damaged, or of another run or a newer instep.
        OSError: On rank 0, the checkpoint cannot be read or written; the last one stays.
        instep.Error: On rank 0, another job uses the checkpoint.
        instep.RemoteError: Another rank raised one of those, or its `train` raised.
        instep.MismatchError: The ranks differ in their arguments or models.
    """
    comm = communicator_of(group)
    with comm.agree(_NAME) as call:
        count = checks.integer("rounds", rounds, 0)
        run = _Run(comm, model, train, clients, strategy, fraction, seed)
        folder = None if checkpoint is None else checks.folder("checkpoint", checkpoint)
        call.terms.update(
            run.settings,
            rounds=count,
            simulated=run.simulated,
            strategy=run.strategy,
            checkpoint=checkpoint is not None,
        )
    try:
        first = run.start(folder, count)
    except BaseException:
        run.close()
        raise
    return run.play(range(first, count), progress)


class _Run:
    def __init__(
        self,
        comm: Communicator,
        model: nn.Module,
        train: Train,
        clients: int | None,
        strategy: Strategy | None,
        fraction: float,
        seed: int,
    ) -> None:
        self.comm = comm
        self.state = independent_state(model)
        self.trainer = Trainer(model, train)
        self.simulated = clients is not None
        self.clients = comm.size if clients is None else checks.integer("clients", clients, 1)
        self.strategy = FedAvg() if strategy is None else strategy
        if not isinstance(self.strategy, Strategy):
            raise TypeError(f"strategy must be a Strategy such as FedAdam(), not {strategy!r}")
        fraction = checks.number("fraction", fraction, positive=True, most=1)
        self.per_round = max(1, round(fraction * self.clients))
        self.seed = checks.integer("seed", seed)
        self.settings = {
            "clients": self.clients,
            "fraction": fraction,
            "seed": self.seed,
            "strategy": type(self.strategy).__name__,
        }
        self.checkpoint: Checkpoint | None = None
        self.current, self.sum = self._new_vector(), self._new_vector()

    def start(self, folder: Path | None, rounds: int) -> int:
        """Gives every rank the first global model, and returns the first round's number."""
        comm, first = self.comm, 0
        self.state.require_same(comm, _NAME)
        with comm.agree(_NAME):
            if folder is not None and comm.rank == 0:
                self.checkpoint = Checkpoint(folder, self.state, self.strategy, self.settings)
                first = self.checkpoint.restore(rounds)
                if first == rounds:
                    self.close()
        self.state.copy_from_root(comm, _NAME)
        self.state.read(self.current)
        return int(comm.broadcast(_NAME, first))

    def close(self) -> None:
        """Frees the checkpoint's folder for other jobs."""
        if self.checkpoint:
            self.checkpoint.close()

    def play(self, numbers: range, progress: bool) -> Iterator[Round]:
        total = len(numbers) * self.per_round
        with contextlib.closing(self), Progress(self.comm, _NAME, total, progress) as bar:
            for number in numbers:
                finished = self._round(number, bar)
                if number == numbers[-1]:  # The caller may never ask for more.
                    self.close()
                yield finished

    def _round(self, number: int, bar: Progress) -> Round:
        chooser = random.Random(derive_seed(self.seed, number, "choice"))
        chosen = sorted(chooser.sample(range(self.clients), self.per_round))
        outcomes, reports = self._train_clients(number, chosen, bar)
        rejected = [client for client in chosen if outcomes[client].rejected]
        weight = math.fsum(each.weight for each in outcomes.values() if not each.rejected)
        if weight == 0:
            why = f"clients {rejected} had NaN or infinity, and any others" if rejected else "all"
            raise ValueError(
                f"round {number} has no usable update: {why} returned the weight 0. "
                "The model is unchanged."
            )
        self._aggregate(number, weight, reports)
        return Round(number, chosen, rejected, weight)

    def _train_clients(
        self, number: int, chosen: list[int], bar: Progress
    ) -> tuple[dict[int, _Outcome], dict[int, Any]]:
        """Leaves this rank's part in `sum`. Returns all outcomes and, on rank 0, the reports."""
        comm = self.comm
        instructions = self._instructions(number, chosen)
        queue = _core.WorkQueue(comm.core, len(chosen), 0, _LABEL) if self.simulated else None
        own = [comm.rank] if comm.rank in chosen else []
        outcomes: dict[int, _Outcome] = {}
        reports: dict[int, Any] = {}
        with comm.agree(_NAME) as training:
            self.sum.zero_()
            try:
                for client in (chosen[i] for i in iter(queue.next, None)) if queue else own:
                    outcomes[client] = self._train(number, client, instructions, reports)
                    bar.advance()
            except Exception:
                if queue:
                    queue.cancel()
                raise
            finally:
                self.state.write(self.current)  # What stays if the round fails.
            training.flag = bool(reports)
        for theirs in comm.all_gather(_NAME, outcomes):
            outcomes.update(theirs)
        if training.flag:
            for theirs in comm.gather(_NAME, reports) or []:
                reports.update(theirs)
        return outcomes, dict(sorted(reports.items()))

    def _instructions(self, number: int, chosen: list[int]) -> dict[int, Any]:
        comm, given = self.comm, {}
        with comm.agree(_NAME, round=number) as call:
            if comm.rank == 0:
                asked = ((client, self.strategy.instructions(client)) for client in chosen)
                given = {client: each for client, each in asked if each is not None}
            call.flag = bool(given)
        if not call.flag:
            return {}
        if self.simulated:
            return dict(comm.broadcast(_NAME, given))
        each_rank = [given.get(rank) for rank in range(comm.size)] if comm.rank == 0 else []
        return {comm.rank: comm.move(_NAME, "scatter", 0, each_rank)[0]}

    def _train(
        self, number: int, id: int, instructions: dict[int, Any], reports: dict[int, Any]
    ) -> _Outcome:
        client = Client(id, number, derive_seed(self.seed, number, id))
        self.state.write(self.current)
        parameters = self.state.tensors()[: self.state.parameter_count]
        with seeded(client.seed, without=_UNSEEDED):
            correction = self.strategy.correction(parameters, instructions.get(id))
            weight = self.trainer.run(client, parameters, correction)
        tensors = self.state.readable()
        if _core.find_diverged(tensors, self.current) is not None:
            return _Outcome(weight, rejected=True)
        _core.accumulate(tensors, weight, self.sum)
        if correction and weight > 0 and (report := correction.report()) is not None:
            reports[id] = report
        return _Outcome(weight, rejected=False)

    def _new_vector(self) -> Tensor:
        # The root maps every rank's shared sum whole, and each would count as its resident memory.
        if self.state.length > _LONGEST_SHARED:
            return self.state.empty()
        return Pool().empty(self.state.length, torch.float64, torch.device("cpu"))

    def _aggregate(self, number: int, weight: float, reports: dict[int, Any]) -> None:
        comm = self.comm
        _core.sum_on_root(comm.core, self.sum, _LABEL)
        with comm.agree(_NAME):
            if comm.rank == 0:
                try:
                    self._update(number, self.sum.div_(weight), reports)
                except Exception:
                    self.state.write(self.current)
                    raise
                self.state.read(self.current)  # As rounded, which is what a checkpoint has.
        comm.core.broadcast(self.current, 0, _LABEL)
        if comm.rank != 0:
            self.state.write(self.current)

    def _update(self, number: int, mean: Tensor, reports: dict[int, Any]) -> None:
        length = self.state.parameter_length
        with seeded(derive_seed(self.seed, number, "server"), without=_UNSEEDED):
            self.strategy.collect(reports, self.clients)
            new = self.strategy.update(self.current[:length], mean[:length])
        if not isinstance(new, Tensor) or new.shape != (length,):
            got = f"shape {list(new.shape)}" if isinstance(new, Tensor) else type(new).__name__
            raise TypeError(f"strategy.update must return a vector of {length} numbers, not {got}")
        mean[:length] = new.detach()
        self.state.write(mean)
        if (index := _core.find_diverged(self.state.readable(), self.current)) is not None:
            raise ValueError(
                f"{self.strategy} put NaN or infinity into {self.state.layout[index].name!r} in "
                f"round {number}. The model is unchanged."
            )
        if self.checkpoint:
            self.checkpoint.save(number + 1)
