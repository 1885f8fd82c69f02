"""The steps of a run in rounds."""

import contextlib
import functools
import math
import random
from collections.abc import Generator
from typing import Any, NamedTuple

from torch import Tensor

from instep import _core
from instep._comm.communicator import Communicator
from instep._comm.progress import Progress
from instep._support.rng import derive_seed, seeded
from instep._support.warn import warn
from instep.federated._checkpoint import Checkpoint
from instep.federated._client import Client, Outcome, Train, Trainer, Turn, mean_metrics
from instep.federated._divergence import Divergence
from instep.federated._files import STATE
from instep.federated._remote import Remote
from instep.federated._replica import Replica
from instep.federated._roster import Roster
from instep.federated._rounds.aggregation import PrivateMean, RobustMean, WeightedMean
from instep.federated._rounds.plan import Plan
from instep.federated._rounds.privacy import draw
from instep.federated._rounds.robust import Krum, Median, TrimmedMean
from instep.federated._rounds.round import Round, VeiledRound, uncovered
from instep.federated._rounds.scaffold import Scaffold, VariateSum
from instep.federated._rounds.turns import NAME, AtSites, OnRanks

Outcomes = dict[int, Outcome]


class _Trained(NamedTuple):
    outcomes: Outcomes
    states: dict[int, bytes]
    """This rank's new ones that wait for the round to succeed."""
    reports: dict[int, Any]
    """Rank 0 has all."""


class Runner:
    """Making one is local; the rest is collective, except `close`."""

    def __init__(
        self, comm: Communicator, replica: Replica, train: Train | Remote, plan: Plan
    ) -> None:
        self._comm, self._replica, self._plan = comm, replica, plan
        self._roster = Roster(comm, NAME, plan.simulated)
        self._turns: OnRanks | AtSites
        if isinstance(train, Remote):
            train._start(NAME, replica, plan.strategy, plan.clients, plan.keep_going)
            self._turns = AtSites(self._roster, train)
        else:
            trainer = Trainer(comm, replica, train, plan.strategy, plan.keep_going)
            self._turns = OnRanks(comm, self._roster, trainer)
        self._divergence = Divergence(
            is_tolerated=plan.keep_going or plan.is_robust,
            warns=comm.rank == 0,
            names=not plan.is_veiled,
        )
        self._checkpoint: Checkpoint | None = None
        self._unloaded: list[int] = []
        """The clients whose states are still only in the checkpoint."""
        self.latest: int | None = None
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
                    plan.strategy._load(saved["strategy"])
                    clients = checkpoint.clients.clients(STATE)
                    resumed = saved["rounds"], list(saved["frozen"]), clients
        first, frozen, self._unloaded = comm.broadcast(NAME, resumed)
        self._replica.start(comm, NAME, frozen)
        self.latest = first - 1 if first else None
        if first == plan.rounds:
            self.close()
        else:
            self._load_states()
        return int(first)

    def _load_states(self) -> None:
        if self._unloaded:
            self._roster.load(self._unloaded, self._checkpoint)
            self._unloaded = []

    def close(self) -> None:
        """Frees the sums' memory, and the checkpoint's folder for other jobs."""
        vars(self).pop("_mean", None)
        self._variates: VariateSum | None = None
        if self._checkpoint:
            self._checkpoint.close()

    def play(self, first: int, progress: bool) -> Generator[Round, None, None]:
        numbers, plan = range(first, self._plan.rounds), self._plan
        total = None if plan.privacy else len(numbers) * plan.per_round
        with contextlib.closing(self), Progress(self._comm, NAME, total, progress) as bar:
            with self._comm.agree(NAME):
                self._make_sums()
            for number in numbers:
                finished = self._round(number, bar)
                if number == numbers[-1]:  # The caller may never ask for more.
                    self.close()
                yield finished

    def _make_sums(self) -> None:
        self._mean, self._variates = self._new_mean(), None
        if isinstance(self._plan.strategy, Scaffold):
            self._variates = VariateSum(self._comm, self._replica)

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
        self.latest = None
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
        for id, outcome in outcomes.items():
            self._divergence.note(id, outcome)
        holders = {id: each.rank for id, each in outcomes.items() if each.has_new_state}
        self._roster.commit(states, holders)
        if self._plan.folder:
            self._roster.save(holders, self._checkpoint)
        if self._variates and isinstance(self._plan.strategy, Scaffold):
            self._plan.strategy._round_change = self._variates.finish()
        self._advance(number, self._mean.finish(number, weights), weights, reports)
        self.latest = number
        return (VeiledRound(number) if self._plan.is_veiled else finished)._bind(
            functools.partial(self.evaluate, number), self._plan.epsilon_after(number + 1)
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

    def _train_clients(self, number: int, chosen: list[int], bar: Progress | None) -> _Trained:
        comm, plan, given = self._comm, self._plan, {}
        outcomes, states, reports = _Trained({}, {}, {})
        # Only a frozen parameter can make a round start again, from the old states.
        new_states = states if self._replica.frozen.originals else self._roster.stored

        def client_of(id: int) -> Client:
            return Client(id, number, derive_seed(plan.seed, number, id))

        def note(id: int, turn: Turn) -> None:
            outcomes[id] = turn.outcome
            if turn.outcome.has_new_state:
                new_states[id] = turn.stored
            if turn.report is not None and not plan.privacy:
                reports[id] = self._variates.add(turn.report) if self._variates else turn.report
            if bar:
                bar.advance()

        with comm.agree(NAME, round=number) as instructing:
            if comm.rank == 0:
                asked = ((client, plan.strategy.instructions(client)) for client in chosen)
                given = {client: each for client, each in asked if each is not None}
            instructing.flag = bool(given)
            self._mean.reset(len(chosen))
            if self._variates:
                self._variates.reset(len(chosen))
        mean, instructions = self._mean, given if instructing.flag else None
        self._turns.train(chosen, client_of, instructions, mean.add, note, evenly=mean.holds_models)
        everyone = comm.all_gather(NAME, (outcomes, bool(reports)))
        if any(has_reports for _, has_reports in everyone):
            reports = _merged(comm.gather(NAME, reports) or [])
        return _Trained(_merged([theirs for theirs, _ in everyone]), states, reports)

    def _thaw(self, outcomes: Outcomes) -> bool:
        """Shares the frozen parameters that usable clients have changed; False if none."""
        if not (names := {name for each in outcomes.values() for name in each.touched}):
            return False
        if self._plan.privacy:  # To share it from now on would show that some client changed it.
            raise ValueError(
                f"train changes the frozen {min(names)!r}, which privacy cannot cover. Let it "
                "require a gradient from the start, or list it in local"
            )
        with self._comm.agree(NAME):
            self._replica.thaw(names)
            self._make_sums()
            shared = self._replica.shared
            _widen(self._plan.strategy.state, shared.mask(without=names)[: shared.parameter_length])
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
        if self._comm.rank == 0 and not self._plan.is_veiled:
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
        self._replica.add_remainders(mean, self._replica.remainders)
        shared.write(mean)
        self._replica.remainders = self._replica.remainders_of(mean)
        if (index := _core.find_diverged(shared.readable(), current)) is not None:
            raise ValueError(
                f"{strategy} put NaN or infinity into {shared.names[index]!r} in round {number}. "
                "The model is unchanged."
            )

    def evaluate(self, number: int | None, fn: Train | None, each: bool) -> dict[Any, Any]:
        comm, plan = self._comm, self._plan
        with comm.agree("evaluate", round=number, each=bool(each)):
            if plan.is_veiled:
                raise uncovered("evaluate()")
            if number is None:
                raise ValueError("there is no finished round to evaluate")
            if number != self.latest:
                raise ValueError(f"round {number} cannot be evaluated once the next has started")

        def client_of(id: int) -> Client:
            return Client(id, number, derive_seed(plan.seed, number, id, "evaluate"))

        self._load_states()
        own = self._turns.evaluate(range(plan.clients), client_of, fn)
        outcomes = _merged(comm.all_gather("evaluate", own))
        failed = {id: outcome.failure for id, outcome in outcomes.items() if outcome.failure}
        if failed and comm.rank == 0:
            warn(f"evaluate() went on after {_failures(failed)}")
        if each:
            return {id: outcome.metrics for id, outcome in outcomes.items() if id not in failed}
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
