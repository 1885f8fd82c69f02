"""Chooses the samples to label next. Scores and embeddings stay on the rank that made them."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from instep import _core
from instep._comm.communicator import Communicator
from instep._loading.sampling import even_share
from instep._ops.top_k import select_top
from instep._predict.predict import predict_share, share_of
from instep._support import checks, rng
from instep._support.warn import warn
from instep.active import _copies, _herding, _outputs, _tasks

Strategy = str | Callable[[Any], Any]

_NEED_EMBEDDINGS = ("coreset", "badge", "herding")

NAMES = ("random", "least_confidence", "margin", "entropy", "bald", "variance", *_NEED_EMBEDDINGS)
BATCH_SIZE = 256


def name_of(strategy: Strategy) -> str:
    if callable(strategy):
        return "a function"
    if not isinstance(strategy, str):
        raise TypeError(f"strategy must be a name or a function, not {type(strategy).__name__}")
    if strategy not in NAMES:
        raise ValueError(f"strategy is {strategy!r}; use a function or one of {', '.join(NAMES)}")
    return strategy


@dataclass
class Selection:
    """One round's choice of `count` of the `candidates`. Its methods are collective."""

    comm: Communicator
    name: str
    pool: Any
    task: str
    candidates: Tensor
    labelled: list[int]
    answered: Mapping[Any, int]
    """On rank 0, how many answered samples have each digest."""
    count: int
    seed: int
    round: int
    has_passes: bool = False
    are_probabilities: bool = False
    """What `by` has learnt of `predict_fn`'s outputs."""

    def at_random(self) -> list[int]:
        with self.comm.agree(self.name):
            ids = even_share(self.candidates, self.comm.rank, self.comm.size)
            scores = torch.empty_like(ids, dtype=torch.float64)
            _core.score_randomly(self.seed, self.round, ids, scores)
        return select_top(self.comm, self.name, scores, ids, self.count)[1].tolist()

    def narrow(self, count: int) -> None:
        """Keeps a draw of `count` candidates."""
        if count < len(self.candidates):
            drawn = sorted(replace(self, count=count).at_random())
            self.candidates = self.candidates.new_tensor(drawn)

    def by(self, strategy: Strategy, predict_fn: Any, options: dict[str, Any]) -> list[int]:
        with self.comm.agree(self.name):
            checks.function("predict_fn", predict_fn)
            if refused := sorted(options.keys() & {"root", "group"}):
                raise TypeError(f"query takes no {refused[0]}: it runs on all ranks of its Loop")
            if strategy == "badge" and self.task != "classification":
                raise ValueError(f'badge is for "classification"; coreset also suits "{self.task}"')

        def rows_of(ids: Tensor, convert: Callable[[Any, int], Tensor]) -> _Rows:
            with self.comm.agree(self.name):
                size = checks.integer("batch_size", options.get("batch_size", BATCH_SIZE), 1)
                rows = _Rows(share_of(ids, self.comm.rank, self.comm.size, size), convert)
            self._predict(predict_fn, ids, rows.add, options, strategy)
            return rows

        if strategy == "coreset":
            labelled, convert = self.candidates.new_tensor(self.labelled), _outputs.embeddings
            return self._coreset(rows_of(self.candidates, convert), rows_of(labelled, convert))
        if strategy == "badge":
            factors = _GradientFactors()
            return self._badge(rows_of(self.candidates, factors), factors)
        if callable(strategy):
            rows = rows_of(self.candidates, _own_scores(strategy))
            self._check([rows], Tensor.isnan, "the score of sample {} is NaN")
            return self._highest(rows)
        scorer = _Uncertainty(self.task, strategy)
        rows = rows_of(self.candidates, scorer)
        are_telling = self._are_scores_telling(rows, scorer)
        if strategy == "herding":
            return self._by_herding(
                rows, are_telling, lambda ids: rows_of(ids, _outputs.embeddings)
            )
        if not are_telling and self.comm.rank == 0:
            warn("the model is equally uncertain of all samples, so this query is a random draw")
        return self._highest(rows) if are_telling else self.at_random()

    def guesses(
        self, ids: list[int], classes: list[str] | None, predict_fn: Any, options: dict[str, Any]
    ) -> list[Any]:
        """On rank 0, what the model takes the samples for. Outputs that are no logits give None."""
        found: list[Any] = []

        def add(ids: Tensor, output: Any) -> None:
            try:
                parts = list(_outputs.logits(output, len(ids)))
            except (TypeError, ValueError):
                found.extend([None] * len(ids))
                return
            for part in parts:
                passes = part if self.has_passes else part[:, None]
                found.extend(_tasks.guesses(self.task, passes, classes, self.are_probabilities))

        with rng.kept():  # The script's own draws do not depend on who labels.
            quiet = {**options, "progress": False}
            self._predict(predict_fn, self.candidates.new_tensor(ids), add, quiet, "margin")
        return list(itertools.chain(*(self.comm.gather(self.name, found) or ())))

    def _predict(
        self,
        fn: Any,
        ids: Tensor,
        consume: Callable[[Tensor, Any], None],
        options: dict[str, Any],
        strategy: Strategy,
    ) -> None:
        def run(batch: Any) -> Any:
            output = _outputs.called(fn, batch)
            if callable(strategy):
                return output
            return _outputs.plain(output, batch, self.task, embeds=strategy in _NEED_EMBEDDINGS)

        arguments = {"batch_size": BATCH_SIZE, **options}
        if arguments.get("model") is None and isinstance(fn, nn.Module):
            arguments["model"] = fn
        predict_share(self.comm, self.name, run, self.pool, ids, consume, **arguments)

    def _are_scores_telling(self, rows: "_Rows", scorer: "_Uncertainty") -> bool:
        """Leaves each row with its score."""
        self.has_passes = scorer.has_passes
        self._vote_on_probabilities(scorer.are_probabilities)
        if len(rows.ids):
            rows.values = rows.values[:, [int(self.are_probabilities)]]
        self._check(
            [rows], Tensor.isnan, "the score of sample {} is NaN: its logits hold NaN or inf"
        )
        ends = {float(each) for each in rows.values.aminmax()} if len(rows.ids) else set()
        found = self.comm.all_gather(self.name, (scorer.do_passes_differ, ends))
        if self.has_passes and not any(differ for differ, _ in found):
            raise ValueError(
                f"all passes gave the same outputs, so {scorer.measure} cannot choose. Is dropout "
                "off? query(..., eval=False) leaves the model's mode as it is"
            )
        scores = set().union(*(ends for _, ends in found))
        return len(scores) > 1 or len(self.candidates) <= self.count

    def _vote_on_probabilities(self, are_here: bool) -> None:
        with self.comm.agree(self.name) as dissent:
            dissent.flag = not are_here
        self.are_probabilities = not dissent.flag
        if self.are_probabilities and self.comm.rank == 0:
            warn("all outputs of predict_fn look like probabilities, and are scored as such")

    def _highest(self, rows: "_Rows") -> list[int]:
        """Rank 0 looks at the best samples, and at more of them while it finds copies."""
        references = replace(self, count=_copies.REFERENCES).at_random()
        distinct, seen, result = None, 0, None
        while result is None:
            most = max(2 * self.count, 4 * seen)
            ids = select_top(self.comm, self.name, rows.values.flatten(), rows.ids, most)[1]
            with self.comm.agree(self.name):
                if self.comm.rank == 0:
                    distinct = distinct or _copies.Distinct(
                        self.pool, self.count, references, self.answered
                    )
                    if distinct.offer(ids[seen:].tolist()) or len(ids) < most:
                        result = distinct.ids()
            seen, result = most, self.comm.broadcast(self.name, result)
        return result

    def _by_herding(
        self, scores: "_Rows", are_telling: bool, embed: Callable[[Tensor], "_Rows"]
    ) -> list[int]:
        """Only a draw of the most uncertain samples is embedded, and rank 0 compares those."""
        parts, band = math.ceil(self.count / _herding.PICKS), self.candidates
        own = scores.values.flatten()
        if are_telling and self.labelled:  # Before any label, typical samples come first.
            band = select_top(self.comm, self.name, own, scores.ids, parts * _herding.UNCERTAIN)[1]
        # Not the round's own draw, which has chosen the candidates.
        draw = replace(self, candidates=band, count=parts * _herding.COMPARED, seed=self.seed ^ 1)
        ids = band.new_tensor(draw.at_random())
        rows, centres = embed(ids), embed(band.new_tensor(self.labelled))
        self._check([rows, centres], _is_not_finite, "the embedding of sample {} holds NaN or inf")
        is_drawn = torch.isin(scores.ids, ids)
        shares = rows.values, centres.values, scores.ids[is_drawn], own[is_drawn].double()
        gathered, picks = self.comm.gather(self.name, shares), None
        with self.comm.agree(self.name):
            if gathered:
                points, labelled, scored, weights = map(torch.cat, zip(*gathered, strict=True))
                weights = weights[torch.searchsorted(scored, ids)] + (not are_telling)
                picks = ids[_herding.pick(points, weights, labelled, self.count)].tolist()
        return list(self.comm.broadcast(self.name, picks))

    def _coreset(self, rows: "_Rows", centres: "_Rows") -> list[int]:
        self._check([rows, centres], _is_not_finite, "the embedding of sample {} holds NaN or inf")
        return _core.pick_coreset(
            self.comm.core, rows.ids, rows.values, centres.values, self.count, f"{self.name}()"
        )

    def _badge(self, rows: "_Rows", factors: "_GradientFactors") -> list[int]:
        complaint = "the logits or the embedding of sample {} hold NaN or inf"
        self._vote_on_probabilities(factors.are_probabilities)
        classes = _one_of(self.comm.all_gather(self.name, factors.classes), "logits")
        with self.comm.agree(self.name):
            for part in rows.values[:, :classes].split(BATCH_SIZE) if len(rows.ids) else ():
                logits = _tasks.as_logits(part.double(), from_probabilities=self.are_probabilities)
                _core.logit_gradients(logits, gradients := part.new_empty(part.shape))
                part.copy_(gradients)
        self._check([rows], _is_not_finite, complaint)
        draws = self.seed, self.round
        return _core.pick_badge(
            self.comm.core, rows.ids, rows.values, classes, self.count, *draws, f"{self.name}()"
        )

    def _check(
        self, parts: list["_Rows"], is_bad: Callable[[Tensor], Tensor], complaint: str
    ) -> None:
        """Raises on every rank for the lowest bad id. Gives empty parts the others' width."""
        with self.comm.agree(self.name):
            bad = [id for part in parts for id in part.first_where(is_bad)]
        widths = {part.values.shape[1] for part in parts if len(part.ids)}
        found = self.comm.all_gather(self.name, (bad, widths))
        if bad := [id for ids, _ in found for id in ids]:
            raise ValueError(complaint.format(min(bad)))
        width = _one_of([widths for _, widths in found], "outputs")
        for part in parts:
            part.values = part.values.view(len(part.ids), width)


class _Rows:
    """A row for each of this rank's ids, filled in place as the batches come."""

    def __init__(self, ids: Tensor, convert: Callable[[Any, int], Tensor]) -> None:
        self.ids = ids
        self.values = torch.empty(0, 0, dtype=torch.float32, device="cpu")
        self._convert = convert
        self._filled = 0

    def add(self, ids: Tensor, output: Any) -> None:
        rows = self._convert(output, len(ids))
        if not self._filled:
            self.values = rows.new_empty(len(self.ids), rows.shape[1])
        _one_of([{rows.shape[1], self.values.shape[1]}], "outputs")
        self.values[self._filled : self._filled + len(ids)] = rows
        self._filled += len(ids)

    def first_where(self, is_bad: Callable[[Tensor], Tensor]) -> list[int]:
        """The first id, if any, whose row's least or greatest value is bad."""
        if not len(self.ids):
            return []
        least, greatest = self.values.aminmax(dim=1)  # Needs no mask as large as the rows.
        return self.ids[is_bad(least) | is_bad(greatest)][:1].tolist()


def _is_not_finite(values: Tensor) -> Tensor:
    return ~values.isfinite()


def _one_of(widths: list[set[int]], what: str) -> int:
    first, *others = sorted(set().union(*widths))
    if others:
        raise ValueError(
            f"predict_fn's {what} have {first} values for some samples and {others[0]} for others"
        )
    return first


def _own_scores(strategy: Callable[[Any], Any]) -> Callable[[Any, int], Tensor]:
    def score(output: Any, count: int) -> Tensor:
        scores = _outputs.tensor(strategy(output), count, "the strategy's scores", torch.float64)
        if scores.numel() != count:
            raise ValueError(
                f"the strategy must return one score for each sample, but returned shape "
                f"{list(scores.shape)} for a batch of {count}"
            )
        return scores.view(count, 1)

    return score


class _Uncertainty:
    """Scores outputs as logits and, as long as all might be that, also as probabilities."""

    def __init__(self, task: str, strategy: str) -> None:
        self._task, self._strategy = task, strategy
        self.measure = measure = "margin" if strategy == "herding" else strategy
        self.has_passes, self.do_passes_differ = measure in ("bald", "variance"), False
        self.are_probabilities = measure != "variance"

    def __call__(self, output: Any, count: int) -> Tensor:
        return torch.cat([self._scores(part) for part in _outputs.logits(output, count)])

    def _scores(self, output: Tensor) -> Tensor:
        values = _tasks.by_position(self._task, self._strategy, output)
        self.are_probabilities = self.are_probabilities and _tasks.are_probabilities(values)
        if self.has_passes and not self.do_passes_differ:  # Rounding is no difference.
            self.do_passes_differ = not torch.allclose(values, values[:, :, :1], 1e-6, 0)
        scores = torch.zeros(2, len(values), dtype=torch.float64, device="cpu")
        if self.measure == "variance":
            _core.score_uncertainty(self.measure, values.contiguous(), scores[0])
            return scores.T
        for kind in range(1 + self.are_probabilities):
            logits = _tasks.as_logits(values, from_probabilities=bool(kind))
            _core.score_uncertainty(self.measure, logits, scores[kind])
        return scores.T


class _GradientFactors:
    """Makes badge's rows: the logits, which become their gradient, and then the embedding."""

    def __init__(self) -> None:
        self.classes: set[int] = set()
        self.are_probabilities = True

    def __call__(self, output: Any, count: int) -> Tensor:
        embeddings = _outputs.embeddings(output, count)
        given = _outputs.tensor(output[0], count, "predict_fn's logits", torch.float32)
        logits = _tasks.by_position("classification", "badge", torch.atleast_1d(given))[:, 0, 0]
        self.are_probabilities = self.are_probabilities and _tasks.are_probabilities(logits)
        self.classes.add(logits.shape[1])
        return torch.cat([logits, embeddings], dim=1)
