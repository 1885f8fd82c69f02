"""The steps of a run in rounds."""

import contextlib
import functools
import math
import random
from collections.abc import Generator
from typing import Any

from torch import Tensor

from instep import _core
from instep._comm.communicator import Communicator
from instep._comm.progress import Progress
from instep._support import checks
from instep._support.rng import derive_seed, seeded
from instep._support.warn import warn
from instep.federated._checkpoint import Checkpoint
from instep.federated._client import Client, Outcome, Train, Trainer, mean_metrics
from instep.federated._replica import Replica
from instep.federated._roster import Roster
from instep.federated._rounds.aggregation import PrivateMean, RobustMean, WeightedMean
from instep.federated._rounds.plan import Plan
from instep.federated._rounds.privacy import draw
from instep.federated._rounds.robust import Krum, Median, TrimmedMean
from instep.federated._rounds.round import Round

NAME = "rounds"
Outcomes = dict[int, Outcome]


class Runner:
    """Making one is local; the rest is collective, except `close`."""

    def __init__(self, comm: Communicator, replica: Replica, trainer: Trainer, plan: Plan) -> None:
        self._comm, self._replica, self._trainer, self._plan = comm, replica, trainer, plan
        self._roster = Roster(comm, NAME, plan.simulated)
        self._checkpoint: Checkpoint | None = None
        self._latest: int | None = None
        """The round whose result the model and the clients' states are."""

    def start(self) -> int:
        """Gives every rank the first global model, and returns the first round's number."""
        comm, plan = self._comm, self._plan
        self._replica.whole.require_same(comm, NAME)
        resumed: tuple[int, list[str] | None, list[int]] = 0, None, []
        with comm.agree(NAME):
            if plan.folder and comm.rank == 0:
                checkpoint = self._checkpoint = Checkpoint(plan.folder, NAME, self._replica)
                if saved := checkpoint.restore(plan.settings(), plan.strategy, plan.rounds):
                    plan.strategy.state.clear()
                    plan.strategy.state.update(saved["strategy"])
                    resumed = saved["rounds"], list(saved["frozen"]), list(saved["clients"])
        first, frozen, clients = comm.broadcast(NAME, resumed)
        self._replica.start(comm, NAME, frozen)
        if first == plan.rounds:
            self.close()
        else:
            self._roster.load(clients, self._checkpoint)
        return int(first)

    def close(self) -> None:
        """Frees the sums' memory, and the checkpoint's folder for other jobs."""
        vars(self).pop("_mean", None)
        if self._checkpoint:
            self._checkpoint.close()

    def play(self, first: int, progress: bool) -> Generator[Round, None, None]:
        numbers, plan = range(first, self._plan.rounds), self._plan
        total = None if plan.privacy else len(numbers) * plan.per_round
        with contextlib.closing(self), Progress(self._comm, NAME, total, progress) as bar:
            with self._comm.agree(NAME):
                self._mean = self._new_mean()
            for number in numbers:
                finished = self._round(number, bar)
                if number == numbers[-1]:  # The caller may never ask for more.
                    self.close()
                yield finished

    def _new_mean(self) -> WeightedMean:
        plan = self._plan
        if plan.privacy:
            return PrivateMean(
                self._comm, self._replica, plan.privacy, plan.fraction * plan.clients
            )
        if isinstance(plan.strategy, (Median, TrimmedMean, Krum)):
            return RobustMean(self._comm, self._replica, plan.strategy)
        return WeightedMean(self._comm, self._replica)

    def _round(self, number: int, bar: Progress) -> Round:
        self._latest = None
        chosen = self._choose(number)
        outcomes, states, reports = self._train_clients(number, chosen, bar)
        while self._thaw(outcomes):
            outcomes, states, reports = self._train_clients(number, chosen, None)
        weights = {id: each.weight for id, each in outcomes.items() if each.weight > 0}
        rejected = [id for id, each in outcomes.items() if each.rejected]
        failed = {id: each.failure for id, each in outcomes.items() if each.failure}
        metrics = mean_metrics(outcomes.values())
        finished = Round(number, chosen, rejected, math.fsum(weights.values()), metrics, failed)
        if chosen and not weights:
            self._report_no_update(finished)
        holders = {id: each.rank for id, each in outcomes.items() if each.has_new_state}
        self._roster.commit(states, holders)
        if self._plan.folder:
            self._roster.save(holders, self._checkpoint)
        self._advance(number, self._mean.finish(number, weights), weights, reports)
        self._latest = number
        return finished._bind(
            functools.partial(self._evaluate, number), self._plan.epsilon_after(number + 1)
        )

    def _choose(self, number: int) -> list[int]:
        comm, plan, chosen = self._comm, self._plan, []
        if not plan.privacy:
            chooser = random.Random(derive_seed(plan.seed, number, "choice"))
            return sorted(chooser.sample(range(plan.clients), plan.per_round))
        with comm.agree(NAME):
            if comm.rank == 0:
                chosen = draw(plan.privacy, number, plan.clients, plan.fraction)
        return list(comm.broadcast(NAME, chosen))

    def _place(self, number: int, chosen: list[int]) -> tuple[dict[int, int], dict[int, Any]]:
        """The ranks of the clients that need one in advance, and this rank's instructions."""
        comm, given = self._comm, {}
        with comm.agree(NAME, round=number) as call:
            if comm.rank == 0:
                asked = ((client, self._plan.strategy.instructions(client)) for client in chosen)
                given = {client: each for client, each in asked if each is not None}
            call.flag = bool(given)
        instructed = comm.broadcast(NAME, set(given)) if call.flag else set()
        places = self._roster.place(chosen, set(chosen) if self._mean.holds_models else instructed)
        if not instructed:
            return places, {}
        each_rank: list[dict[int, Any]] = [{} for _ in range(comm.size)] if given else []
        for client, instructions in given.items():
            each_rank[places[client]][client] = instructions
        return places, comm.move(NAME, "scatter", 0, each_rank)[0]

    def _train_clients(
        self, number: int, chosen: list[int], bar: Progress | None
    ) -> tuple[Outcomes, dict[int, bytes], dict[int, Any]]:
        """Returns all outcomes, this rank's clients' new states and, on rank 0, the reports."""
        comm = self._comm
        places, instructions = self._place(number, chosen)
        dealt = self._roster.deal(chosen, places)
        outcomes, states, reports = {}, {}, {}
        with comm.agree(NAME) as training, dealt as ids, self._replica.lent():
            self._mean.reset(len(chosen))
            for id in ids:
                turn = self._trainer.train(
                    Client(id, number, derive_seed(self._plan.seed, number, id)),
                    self._roster.stored.get(id, b""),
                    instructions.pop(id, None),
                    functools.partial(self._mean.add, id),
                )
                outcomes[id] = turn.outcome
                if turn.outcome.has_new_state:
                    states[id] = turn.stored
                if turn.report is not None and not self._plan.privacy:
                    reports[id] = turn.report
                if bar:
                    bar.advance()
            training.flag = bool(reports)
        if training.flag:
            reports = _merged(comm.gather(NAME, reports) or [])
        return _merged(comm.all_gather(NAME, outcomes)), states, reports

    def _thaw(self, outcomes: Outcomes) -> bool:
        """Shares the frozen parameters that usable clients have changed; False if none."""
        names = {name for each in outcomes.values() for name in each.touched}
        if names and self._plan.privacy and self._comm.rank == 0:
            warn(
                f"with privacy, what clients do to the frozen {min(names)!r} is discarded",
                once=True,
            )
        if not names or self._plan.privacy:
            return False
        with self._comm.agree(NAME):
            self._replica.thaw(names)
            self._mean = self._new_mean()
            _widen(self._plan.strategy.state, self._replica.shared.parameter_mask(without=names))
        return True

    def _report_no_update(self, round: Round) -> None:
        causes = [f"clients {round.rejected} had NaN or infinity"] if round.rejected else []
        causes += [_failures(round.failed)] if round.failed else []
        why = f"{', '.join(causes)}, and any others" if causes else "all"
        message = f"round {round.number} has no usable update: {why} returned the weight 0."
        message += (
            " The model gets only noise." if self._plan.privacy else " The model is unchanged."
        )
        if len(round.clients) == self._plan.clients and not self._plan.privacy:
            raise ValueError(message)
        if self._comm.rank == 0:
            warn(message)

    def _advance(
        self, number: int, mean: Tensor | None, weights: dict[int, float], reports: dict[int, Any]
    ) -> None:
        comm, replica = self._comm, self._replica
        with comm.agree(NAME):
            if comm.rank == 0:
                try:
                    if mean is not None:
                        self._update(number, mean, weights, reports)
                    if self._checkpoint:
                        self._checkpoint.save(number + 1, self._plan.strategy.state)
                except Exception:
                    replica.show_global()
                    raise
                replica.shared.read(replica.current)  # As rounded, which is what a checkpoint has.
        comm.core.broadcast(replica.current, 0, f"{NAME}()")
        if comm.rank != 0:
            replica.show_global()

    def _update(
        self, number: int, mean: Tensor, weights: dict[int, float], reports: dict[int, Any]
    ) -> None:
        shared, current, strategy = self._replica.shared, self._replica.current, self._plan.strategy
        length = shared.parameter_length
        with seeded(derive_seed(self._plan.seed, number, "server")):
            strategy._round_weights = weights
            strategy.collect(reports, self._plan.clients)
            new = strategy.update(current[:length], mean[:length])
        if not isinstance(new, Tensor) or new.shape != (length,):
            got = f"shape {list(new.shape)}" if isinstance(new, Tensor) else type(new).__name__
            raise TypeError(f"strategy.update must return a vector of {length} numbers, not {got}")
        mean[:length] = new.detach()
        shared.write(mean)
        if (index := _core.find_diverged(shared.readable(), current)) is not None:
            raise ValueError(
                f"{strategy} put NaN or infinity into {shared.names[index]!r} in round {number}. "
                "The model is unchanged."
            )

    def _evaluate(self, number: int, fn: Train) -> dict[str, float]:
        comm, everyone, outcomes = self._comm, range(self._plan.clients), {}
        with comm.agree("evaluate", round=number):
            checks.function("fn", fn)
            if number != self._latest:
                raise ValueError(f"round {number} cannot be evaluated once the next has started")
        dealt = self._roster.deal(everyone, self._roster.place(everyone))
        with comm.agree("evaluate"), dealt as ids, self._replica.lent():
            for id in ids:
                client = Client(id, number, derive_seed(self._plan.seed, number, id, "evaluate"))
                outcomes[id] = self._trainer.evaluate(fn, client, self._roster.stored.get(id, b""))
        outcomes = _merged(comm.all_gather("evaluate", outcomes))
        failed = {id: each.failure for id, each in outcomes.items() if each.failure}
        if failed and comm.rank == 0:
            warn(f"evaluate() went on after {_failures(failed)}")
        return mean_metrics(outcomes.values())


def _merged(parts: list[dict[int, Any]]) -> dict[int, Any]:
    """In the order of the ids, whichever rank had them."""
    return dict(sorted(item for part in parts for item in part.items()))


def _failures(failed: dict[int, str]) -> str:
    return f"clients {list(failed)} failed (the first with {next(iter(failed.values()))})"


def _widen(state: dict[str, Any], old: Tensor) -> None:
    """A strategy's vectors, such as momentum, gain zeros where the mask `old` is False."""
    for key, value in state.items():
        if isinstance(value, Tensor) and value.shape == (old.sum().item(),):
            state[key] = value.new_zeros(len(old)).masked_scatter_(old.to(value.device), value)
