"""The rounds of an active-learning run, and its budget."""

import contextlib
import hashlib
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from instep._comm.watch import Watch
from instep._job.lookup import Group, communicator_of
from instep._job.surviving import restart_after_a_loss
from instep._support import checks
from instep.active import _identity, _labels, _strategies, _tasks
from instep.active._answers import Answers
from instep.active._journal import Journal
from instep.active._oracle import Oracle, consult, person_behind
from instep.active._people import interrupted_by, some
from instep.active._resuming import resume
from instep.active._round import Round
from instep.active._strategies import Selection, Strategy

_VALIDATION_ROUND = (1 << 63) - 1

T = TypeVar("T")
Choice = tuple[list[int], list[Any]]
"""The ids of a query and, on rank 0, the model's guesses for them if there are any."""


class Loop:
    """An active-learning run. Making one and iterating over it for its rounds are collective.

    In each round, train on `round.dataset`, then call `round.query(model)`. Every label is
    journalled, so the same call resumes a run, on any number of ranks.

    Args:
        pool: `pool[i]` is the input of the sample with id `i`. The same on all ranks. Between runs
            it may grow or change its order; a label follows its sample.
        budget: The number of labels in all, `initial` included. A skipped sample costs none.
        per_round: The samples of one query.
        journal: A folder, made if missing. Rank 0 holds it until the loop is left or closed.
        oracle: `oracle(ids)` yields `(id, label)`, or returns them as a list or dict; the label
            None skips a sample. It runs on rank 0, and the others may pass None. See `CsvOracle`.
        strategy: "random", "least_confidence", "margin", "entropy", "bald", "variance",
            "coreset", "badge" or "herding"; or a function from `predict_fn`'s result to a score per
            sample, highest first.
        seed: Random draws depend only on it, the round and the sample's id.
        initial: `{id: label}` for round 0. Without any, that has `per_round` random samples.
        group: A torch process group; by default all ranks.
        task: "classification"; "regression", whose labels are floats; "multilabel", with a logit
            for each class; or "segmentation", with logits of shape `(samples, classes, *space)`.
        candidates: Each query scores only a seeded draw of this many unlabelled samples.
        wait: If False, a query that is not yet answered ends the loop; run the script again later.
        validation: So many random samples are labelled first, for `round.validation`. They count
            towards the budget, and are never trained on or queried. A skipped one is replaced.
        first: With "query", round 0 has no labels but `initial`, so that a model can choose the
            first ones.
        same_ids: For a resumed run whose labelled samples are found nowhere in the pool. True says
            that only their content has changed, as with a new transform; False, that they are gone.

    Attributes:
        curve: On rank 0, all that `round.log` has journalled, as `{name: [(labels, value), ...]}`.
        pending: The ids that still lack a label if `wait=False` has ended the loop; else empty.

    Raises:
        TypeError, ValueError: An argument is wrong.
        ValueError: On rank 0, the journal is damaged, or of another pool or a newer instep, or has
            labels of a class that the oracle lacks.
        OSError: On rank 0, the journal cannot be read or written.
        instep.Error: On rank 0, another job or Loop holds the journal.
        instep.RemoteError: Another rank raised one of those.
        instep.MismatchError: The ranks differ in their arguments.

    Notes:
        - A label is a number, string, tensor or array, or a list, tuple or dict of those. Tensors
          come back on the CPU, and integer or boolean scalars as Python's. Yield costly labels:
          each is on disk before the oracle goes on. Yielding an id again corrects it, and with
          `wait=False` the oracle may leave ids out.
        - "regression" takes "variance", "coreset", "random" or a function. "multilabel" and
          "segmentation" take all but "badge", and average over the classes or positions; there a
          single logit means yes against no.
        - On resuming, a smaller `budget` drops no label. Ids in `initial` must follow their
          samples, and a changed label there is a ValueError. To drop a class that has labels, label
          those samples anew, or rename it in the journal's last `classes` line.
        - A sample is known by what `pool[i]` returns under fixed seeds, so random transforms do no
          harm. A pool of indices cannot tell that its data have moved, and a sample that cannot be
          pickled keeps its id while the pool keeps its size.
        - The label of a sample that is found nowhere is set aside until it returns, with a warning.
          If most are missing, and the pool has not shrunk by as many, the run needs `same_ids`.
        - Rank 0 loads the samples that were asked for in its main process, again at every start,
          and searches a changed pool alone. So a dataset that opens a file on first use has it open
          when loader workers fork.
    """

    def __init__(
        self,
        pool: Any,
        *,
        budget: int,
        per_round: int,
        journal: str | os.PathLike[str],
        oracle: Oracle,
        strategy: Strategy = "margin",
        seed: int = 0,
        initial: Mapping[int, Any] | None = None,
        group: Group = None,
        task: str = "classification",
        candidates: int | None = None,
        wait: bool = True,
        validation: int = 0,
        first: str = "random",
        same_ids: bool | None = None,
    ) -> None:
        restart_after_a_loss()
        self._comm = communicator_of(group)
        self._pool, self._oracle, self._strategy = pool, oracle, strategy
        self._journal: Journal | None = None
        self.pending: list[int] = []
        self.curve: dict[str, list[tuple[int, float]]] = {}
        self._queries = 0
        self._is_start_implied = False
        self._is_query_open = False
        self._is_journal_new = True
        with self._comm.agree("Loop") as agreed:
            self._size = _size_of(pool)
            self._budget = checks.integer("budget", budget, 1)
            self._per_round = checks.integer("per_round", per_round, 1)
            self._seed = checks.integer("seed", seed)
            self._folder = checks.folder("journal", journal)
            self._task = checks.choice("task", task, _tasks.NAMES)
            self._wait = checks.instance("wait", wait, bool, "True or False")
            if candidates is not None:
                candidates = checks.integer("candidates", candidates, self._per_round)
            self._candidates = candidates
            self._initial = self._checked_initial({} if initial is None else initial)
            self._validation = self._checked_validation(validation)
            self._first = checks.choice("first", first, ("random", "query"))
            if same_ids is not None:
                checks.instance("same_ids", same_ids, bool, "True, False or None")
            self._same_ids = same_ids
            if oracle is not None or self._comm.rank == 0:
                checks.function("oracle", oracle)
            if person := person_behind(oracle):
                person._accept(task)
            self._classes = person.classes if person else None
            agreed.terms.update(
                pool_size=self._size,
                budget=self._budget,
                per_round=self._per_round,
                strategy=_strategies.name_of(strategy),
                seed=self._seed,
                initial=_fingerprint(sorted(self._initial.items())),
                task=task,
                candidates=candidates,
                wait=wait,
                validation=self._validation,
                first=first,
            )
            self._answers = Answers(self._size)
        shows_guesses = bool(person and person._guesses and (self._classes or task == "regression"))
        # This takes the journal, or refuses it, right away.
        self._shows_guesses, self._classes = self._on_root(
            "Loop", lambda _: (shows_guesses, self._classes)
        )

    def __iter__(self) -> Iterator[Round]:
        """Yields the rounds, from the last one that is fully labelled. Collective.

        To stop early, break on all ranks. Going on without `query` or `ask` is a RuntimeError.
        """
        try:
            self._settle("Loop")
            if not self._queries and not self.pending and self._room() > 0:
                self._put("Loop", self._selection("Loop").at_random(), [])
            while not self.pending:
                round = Round(self)
                number, is_last = round.number, round.is_last
                yield round
                if is_last or self.pending:
                    break
                had_room = self._room() > 0
                self._settle("Loop")  # The script may have caught an error of the oracle's.
                if self._queries == number + 1 and had_room and not self.pending:
                    raise RuntimeError(
                        f"round {number} ended without round.query() or round.ask(), so the next "
                        "would have nothing new; call one of them, or leave the loop with break"
                    )
        finally:
            self.close()
        self._comm.core.barrier("the end of a Loop")  # Now the journal is free, for every rank.

    def close(self) -> None:
        """Lets go of the journal, as leaving the loop does. Local."""
        if self._journal is not None:
            self._journal.close()
            self._journal = None

    def _room(self) -> int:
        """How many more labels the budget and the pool allow."""
        answers = self._answers
        taken = answers.spent + len(answers.skipped) + len(answers.unlabelled_held())
        return min(self._budget - answers.spent, self._size - taken)

    def _selection(self, name: str) -> Selection:
        return Selection(
            comm=self._comm,
            name=name,
            pool=self._pool,
            task=self._task,
            candidates=self._answers.is_free.nonzero().flatten(),
            labelled=self._answers.training.ids,
            answered=self._journal.history.answered if self._journal else {},
            count=min(self._per_round, self._room()),
            seed=self._seed % (1 << 64),
            round=self._queries,
        )

    def _best(self, predict_fn: Any, options: dict[str, Any]) -> Choice:
        selection = self._selection("query")
        if self._strategy == "random":
            return selection.at_random(), []
        if self._candidates is not None:
            selection.narrow(self._candidates)
        ids = selection.by(self._strategy, predict_fn, options)
        if not self._shows_guesses:
            return ids, []
        return ids, selection.guesses(ids, self._classes, predict_fn, options)

    def _own_selection(self, ids: Iterable[int]) -> Choice:
        with self._comm.agree("ask") as agreed:
            chosen = list(dict.fromkeys(self._checked_id(id, "ask") for id in ids))
            if not chosen:
                raise ValueError("ask needs at least one id; to stop early, leave the loop")
            if answered := [id for id in chosen if not self._answers.is_free[id]]:
                raise ValueError(f"samples {some(answered)} are already labelled, skipped or held")
            agreed.terms["ids"] = _fingerprint(chosen)
        return chosen[: self._room()], []

    def _advance(self, name: str, number: int, select: Callable[[], Choice]) -> None:
        """Gets the labels of the round after round `number`."""
        was_held, was_open = self._journal is not None, self._is_query_open
        try:
            self._settle(name)
            if self._queries == number + 1:
                if not self.pending and self._room() > 0:  # Or else a correction has changed that.
                    self._put(name, *select())
            elif not was_open or self._queries != number + 2:
                raise RuntimeError(
                    f"round {number} has made its query already; go on to the next round"
                )
        finally:
            if not was_held:
                self.close()

    def _put(self, name: str, ids: list[int], guesses: list[Any]) -> None:
        self._write_query(name, ids, {"guesses": guesses} if any(guesses) else {})
        self._settle(name)

    def _write_query(self, name: str, ids: list[int], more: dict[str, Any]) -> None:
        def add(journal: Journal) -> None:
            records = [{"query": ids, "digests": _identity.digests(self._pool, ids), **more}]
            if self._is_start_implied and "validation" not in more:
                records.insert(0, {"query": []})
            numbered = enumerate(records, len(journal.history.queries))
            journal.append([{"round": number, **record} for number, record in numbered])

        self._on_root(name, add)

    def _settle(self, name: str) -> None:
        """Has the oracle finish any open query, and fill the validation set."""
        self._consult(name)
        while not self.pending and (ids := self._for_validation(name)):
            self._write_query(name, ids, {"validation": True})
            self._consult(name)

    def _for_validation(self, name: str) -> list[int]:
        answers = self._answers
        count = min(self._validation - len(answers.validation.ids), self._budget - answers.spent)
        if count <= 0:
            return []
        ids = answers.unlabelled_held()[:count]
        # One order for all draws, so that the set does not depend on when they are made.
        draw = replace(self._selection(name), count=count - len(ids), round=_VALIDATION_ROUND)
        return ids + draw.at_random()

    def _consult(self, name: str) -> None:
        """Asks for what the last query lacks, and brings every rank up to date."""

        def finish(journal: Journal) -> tuple[list[int], int, bool, list[int], dict[int, Any]]:
            history = journal.history
            pending = consult(self._oracle, journal, self._task, self._budget, self._wait)
            news, history.news = history.news, {}
            is_new, self._is_journal_new = self._is_journal_new, False  # Then all is news.
            return pending, len(history.rounds_begun), is_new, history.held_ids(), news

        self._is_query_open = True
        self.pending, begun, is_all, held, news = self._on_root(name, finish, watched=True)
        # An empty round 0 is journalled with its query, so that `first` may change until then.
        self._is_start_implied = self._first == "query" and not begun
        self._queries = begun + self._is_start_implied
        self._is_query_open = bool(self.pending)
        if is_all:
            self._answers = Answers(self._size)
        self._answers.hold(held)
        self._answers.learn(news)

    def _log(self, record: dict[str, Any]) -> None:
        if self._comm.rank != 0:
            return
        was_held = self._journal is not None
        journal = self._journal = self._journal or self._open_journal()
        try:
            journal.append([record])
            self._show_curve(journal)
        finally:
            if not was_held:
                self.close()

    def _show_curve(self, journal: Journal) -> None:
        self.curve = journal.history.curves()
        if self.curve and (person := person_behind(self._oracle)):
            person._show_curve(self.curve)

    def _on_root(self, name: str, action: Callable[[Journal], T], *, watched: bool = False) -> T:
        """If it is `watched`, a lost rank ends the action's waiting, and the agreement names it."""
        result: Any = None
        watch = Watch(self._comm, name) if watched else None
        with self._comm.agree(name), contextlib.ExitStack() as stack:
            if watch:
                stack.enter_context(watch)
                stack.enter_context(interrupted_by(watch.another_failed))
            if self._comm.rank == 0:
                self._journal = self._journal or self._open_journal()
                result = action(self._journal)
        result = self._comm.broadcast(name, result)
        return result  # type: ignore[no-any-return]

    def _open_journal(self) -> Journal:
        with contextlib.ExitStack() as on_failure:
            journal = Journal(self._folder, self._size)
            on_failure.callback(journal.close)
            resume(journal, self._pool, self._classes, self._initial, self._task, self._same_ids)
            self._show_curve(journal)
            on_failure.pop_all()
        self._is_journal_new = True
        return journal

    def _checked_id(self, id: Any, where: str) -> int:
        index = checks.integer(f"an id in {where}", id)
        if not 0 <= index < self._size:
            raise ValueError(f"{where} has id {index}, but the pool's are 0 to {self._size - 1}")
        return index

    def _checked_validation(self, validation: int) -> int:
        count = checks.count("validation", validation)
        given = sum(label is not None for label in self._initial.values())
        if count and count + max(given, 1) > min(self._budget, self._size):
            raise ValueError(
                f"validation={count} leaves no room for {given or 'any'} labels to train on: it "
                f"counts towards the budget of {self._budget}, in a pool of {self._size}"
            )
        return count

    def _checked_initial(self, initial: Mapping[int, Any]) -> dict[int, Any]:
        if not isinstance(initial, Mapping):
            raise TypeError(f"initial must be a dict of id: label, not {type(initial).__name__}")
        labels = {self._checked_id(id, "initial"): label for id, label in initial.items()}
        if (count := sum(label is not None for label in labels.values())) > self._budget:
            raise ValueError(
                f"initial has {count} labels, but budget, which counts them, is {self._budget}"
            )
        labels = {id: _tasks.checked_label(self._task, id, label) for id, label in labels.items()}
        return {id: _labels.encode(id, label) for id, label in labels.items()}


def _size_of(pool: Any) -> int:
    if not hasattr(pool, "__len__") or not hasattr(pool, "__getitem__"):
        raise TypeError(f"pool must have len(pool) and pool[i]; a {type(pool).__name__} has not")
    if len(pool) == 0:
        raise ValueError("the pool is empty")
    return len(pool)


def _fingerprint(values: list[Any]) -> str:
    """Short enough for an error message, and different for different values."""
    digest = hashlib.sha256(repr(values).encode()).hexdigest()[:8]
    return f"{reprlib.repr(values)} #{digest}"
