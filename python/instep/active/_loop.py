"""The rounds of an active-learning run, and its budget."""

import contextlib
import hashlib
import itertools
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset

from instep._job.lookup import Group, communicator_of
from instep._support import checks
from instep.active import _labels, _strategies
from instep.active._journal import Journal
from instep.active._oracle import Oracle, consult, some
from instep.active._strategies import Selection, Strategy

T = TypeVar("T")


class Labelled(Dataset[tuple[Any, Any]]):
    """The labelled samples of a pool, as `(input, label)` in order of id. Local."""

    def __init__(self, pool: Any, ids: list[int], labels: list[Any]) -> None:
        self._pool, self._ids, self._labels = pool, tuple(ids), tuple(labels)

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self._pool[self._ids[index]], self._labels[index]


class Round:
    """All that is labelled so far. Train on `dataset`, then call `query` or `ask`, once.

    Attributes:
        number: From 0.
        ids: All labelled ids, sorted.
        labels: Their labels, as a list.
        dataset: `dataset[j]` is `(pool[ids[j]], labels[j])`.
        skipped: The ids that the oracle has skipped, sorted.
        is_last: The budget is spent or the pool is used up. `query` and `ask` then do nothing.
    """

    def __init__(self, loop: "Loop") -> None:
        self._loop = loop
        self.number = loop._queries - 1
        self.ids = sorted(loop._labelled())
        self.labels = [loop._answers[id] for id in self.ids]
        self.dataset = Labelled(loop._pool, self.ids, self.labels)
        self.skipped = sorted(id for id, label in loop._answers.items() if label is None)
        self.is_last = loop._room() <= 0

    def query(self, predict_fn: Callable[[Any], Any] | None = None, **options: Any) -> None:
        """Scores the unlabelled pool, and has the best samples labelled. Collective.

        It returns when the oracle has answered. After an error it may be called again.

        Args:
            predict_fn: Maps a batch of the pool to logits, or to `(logits, embeddings)` for
                "coreset" and "badge". The strategy "random" needs none.
            **options: Those of `instep.predict`, except `root` and `group`; `batch_size` is 256.

        Raises:
            ValueError: A score is NaN, or the oracle left out an id or gave an unasked one.
            RuntimeError: This round has made its query already.
            OSError: On rank 0, the journal cannot be written.
            instep.RemoteError: `predict_fn`, the oracle or the journal raised on another rank.
        """
        loop = self._loop

        def select() -> list[int]:
            count = min(loop._per_round, loop._room())
            return loop._selection("query", count).by(loop._strategy, predict_fn, options)

        if not self.is_last:
            loop._advance("query", self.number, select)

    def ask(self, ids: Iterable[int]) -> None:
        """Has your own selection labelled, in place of `query`. Collective.

        Args:
            ids: The same on all ranks. They may exceed `per_round`, and are cut where the budget
                ends.

        Raises:
            ValueError: There is no id, or one is outside the pool, labelled or skipped.
            instep.MismatchError: The ranks differ in `ids`.
            RuntimeError, OSError, instep.RemoteError: As for `query`.
        """
        if not self.is_last:
            self._loop._advance("ask", self.number, lambda: self._loop._own_selection(ids))


class Loop:
    """An active-learning run. Making one and iterating over it for its rounds are collective.

    In each round, train on `round.dataset`, then call `round.query(model)`. Every label is
    journalled, so the same call resumes a run, on any number of ranks.

    Args:
        pool: `pool[i]` is the input of the sample with id `i`. The same on all ranks.
        budget: The number of labels in all, `initial` included. A skipped sample costs none.
        per_round: The samples of one query.
        journal: A folder, made if missing. Rank 0 holds it until the loop is left or closed.
        oracle: `oracle(ids)` yields `(id, label)`, or returns them as a list or dict; the label
            None skips a sample. It runs on rank 0, and the others may pass None. See `CsvOracle`.
        strategy: "random", "least_confidence", "margin", "entropy", "bald", "coreset" or "badge";
            or a function from `predict_fn`'s result to a score per sample, highest first.
        seed: Random draws depend only on it, the round and the sample's id.
        initial: `{id: label}` for round 0. Without any, that has `per_round` random samples.
        group: A torch process group; by default all ranks.

    Raises:
        TypeError, ValueError: An argument is wrong.
        ValueError: On rank 0, the journal is damaged, or of another pool or a newer instep.
        OSError: On rank 0, the journal cannot be read or written.
        instep.Error: On rank 0, another job or Loop holds the journal.
        instep.RemoteError: Another rank raised one of those.
        instep.MismatchError: The ranks differ in their arguments.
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
    ) -> None:
        self._comm = communicator_of(group)
        self._pool, self._oracle, self._strategy = pool, oracle, strategy
        self._journal: Journal | None = None
        # Every rank's copy of what the journal holds.
        self._answers: dict[int, Any] = {}
        self._queries = 0
        self._is_query_open = False
        with self._comm.agree("Loop") as agreed:
            self._size = _size_of(pool)
            self._budget = checks.integer("budget", budget, 1)
            self._per_round = checks.integer("per_round", per_round, 1)
            self._seed = checks.integer("seed", seed)
            self._folder = checks.folder("journal", journal)
            self._initial = self._checked_initial({} if initial is None else initial)
            if oracle is not None or self._comm.rank == 0:
                checks.function("oracle", oracle)
            agreed.terms.update(
                pool_size=self._size,
                budget=self._budget,
                per_round=self._per_round,
                strategy=_strategies.name_of(strategy),
                seed=self._seed,
                initial=_fingerprint(sorted(self._initial.items())),
            )
        self._on_root("Loop", lambda _: None)  # Takes the journal, or refuses it, right away.

    def __iter__(self) -> Iterator[Round]:
        """Yields the rounds, from the last one that is fully labelled. Collective.

        To stop early, break on all ranks. Going on without `query` or `ask` is a RuntimeError.
        """
        try:
            self._answers = {}
            self._settle("Loop")
            if not self._queries:
                count = min(self._per_round, self._room())
                self._put("Loop", self._selection("Loop", count).at_random())
            while True:
                round = Round(self)
                number, is_last = round.number, round.is_last
                yield round
                if is_last:
                    break
                self._settle("Loop")  # The script may have caught an error of the oracle's.
                if self._queries == number + 1:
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

    def _labelled(self) -> list[int]:
        return [id for id, label in self._answers.items() if label is not None]

    def _room(self) -> int:
        """How many more labels the budget and the pool allow."""
        return min(self._budget - len(self._labelled()), self._size - len(self._answers))

    def _selection(self, name: str, count: int) -> Selection:
        is_free = torch.ones(self._size, dtype=torch.bool, device="cpu")
        is_free[list(self._answers)] = False
        return Selection(
            comm=self._comm,
            name=name,
            pool=self._pool,
            candidates=is_free.nonzero().flatten(),
            labelled=torch.tensor(sorted(self._labelled()), dtype=torch.int64, device="cpu"),
            count=count,
            seed=self._seed % (1 << 64),
            round=self._queries,
        )

    def _own_selection(self, ids: Iterable[int]) -> list[int]:
        with self._comm.agree("ask") as agreed:
            chosen = list(dict.fromkeys(self._checked_id(id, "ask") for id in ids))
            if not chosen:
                raise ValueError("ask needs at least one id; to stop early, leave the loop")
            if answered := [id for id in chosen if id in self._answers]:
                raise ValueError(f"samples {some(answered)} are already labelled or skipped")
            agreed.terms["ids"] = _fingerprint(chosen)
        return chosen[: self._room()]

    def _advance(self, name: str, number: int, select: Callable[[], list[int]]) -> None:
        """Gets the labels of the round after round `number`."""
        was_held, was_open = self._journal is not None, self._is_query_open
        try:
            self._settle(name)
            if self._queries == number + 1:
                self._put(name, select())
            elif not was_open or self._queries != number + 2:
                raise RuntimeError(
                    f"round {number} has made its query already; go on to the next round"
                )
        finally:
            if not was_held:
                self.close()

    def _put(self, name: str, ids: list[int]) -> None:
        self._on_root(name, lambda journal: journal.add_query(ids))
        self._settle(name)

    def _settle(self, name: str) -> None:
        """Has the oracle finish any open query, and brings every rank up to date."""

        def finish(journal: Journal) -> tuple[int, dict[int, Any]]:
            while True:
                spent = sum(label is not None for label in journal.answers.values())
                # A resumed run may have a smaller budget than the one that made the query.
                if not (ids := journal.unanswered()[: max(0, self._budget - spent)]):
                    break
                consult(self._oracle, ids, journal)
            news = dict(itertools.islice(journal.answers.items(), len(self._answers), None))
            return journal.rounds_begun(), news

        self._is_query_open = True
        self._queries, news = self._on_root(name, finish)
        self._is_query_open = False
        self._answers.update(news)

    def _on_root(self, name: str, action: Callable[[Journal], T]) -> T:
        result: Any = None
        with self._comm.agree(name):
            if self._comm.rank == 0:
                self._journal = self._journal or self._open_journal()
                result = action(self._journal)
        result = self._comm.broadcast(name, result)
        return result  # type: ignore[no-any-return]

    def _open_journal(self) -> Journal:
        with contextlib.ExitStack() as on_failure:
            journal = Journal(self._folder, self._size)
            on_failure.callback(journal.close)
            if self._initial and not journal.queries:
                journal.add_initial(self._initial)
            if changed := [id for id, label in self._initial.items() if not journal.has(id, label)]:
                raise ValueError(
                    f"initial differs from {journal.path} for samples {some(changed)}; pass what "
                    "the run began with, or nothing, or start a new run in another folder"
                )
            on_failure.pop_all()
        return journal

    def _checked_id(self, id: Any, where: str) -> int:
        index = checks.integer(f"an id in {where}", id)
        if not 0 <= index < self._size:
            raise ValueError(f"{where} has id {index}, but the pool's are 0 to {self._size - 1}")
        return index

    def _checked_initial(self, initial: Mapping[int, Any]) -> dict[int, Any]:
        if not isinstance(initial, Mapping):
            raise TypeError(f"initial must be a dict of id: label, not {type(initial).__name__}")
        labels = {self._checked_id(id, "initial"): label for id, label in initial.items()}
        if (count := sum(label is not None for label in labels.values())) > self._budget:
            raise ValueError(
                f"initial has {count} labels, but budget, which counts them, is {self._budget}"
            )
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
