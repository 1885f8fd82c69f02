"""Chooses the samples to label next. Scores and embeddings stay on the rank that made them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from instep import _core
from instep._comm.communicator import Communicator
from instep._loading.sampling import even_share
from instep._ops.top_k import select_top
from instep._predict.predict import predict_share, share_of
from instep._support import checks, rng
from instep._support.warn import warn
from instep.active import _tasks

Strategy = str | Callable[[Any], Any]

NAMES = ("random", "least_confidence", "margin", "entropy", "bald", "variance", "coreset", "badge")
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
            self._predict(predict_fn, ids, rows.add, options)
            return rows

        if strategy == "coreset":
            labelled = self.candidates.new_tensor(self.labelled)
            return self._coreset(
                rows_of(self.candidates, _embeddings), rows_of(labelled, _embeddings)
            )
        if strategy == "badge":
            factors = _GradientFactors()
            return self._badge(rows_of(self.candidates, factors), factors)
        if callable(strategy):
            return self._highest(rows_of(self.candidates, _own_scores(strategy)), "")[1].tolist()
        scorer = _Uncertainty(self.task, strategy)
        return self._most_uncertain(rows_of(self.candidates, scorer), scorer)

    def guesses(
        self, ids: list[int], classes: list[str] | None, predict_fn: Any, options: dict[str, Any]
    ) -> list[Any]:
        """On rank 0, what the model takes the samples for. Outputs that are no logits give None."""
        found: list[Any] = []

        def add(ids: Tensor, output: Any) -> None:
            values = _first(output)
            if not (
                isinstance(values, Tensor) and values.numel() and values.shape[:1] == ids.shape
            ):
                found.extend([None] * len(ids))
                return
            passes = values.reshape(len(ids), values.shape[1] if self.has_passes else 1, -1)
            found.extend(_tasks.guesses(self.task, passes, classes, self.are_probabilities))

        with rng.kept():  # The script's own draws do not depend on who labels.
            quiet = {**options, "progress": False}
            self._predict(predict_fn, self.candidates.new_tensor(ids), add, quiet)
        return list(itertools.chain(*(self.comm.gather(self.name, found) or ())))

    def _predict(
        self, fn: Any, ids: Tensor, consume: Callable[[Tensor, Any], None], options: dict[str, Any]
    ) -> None:
        arguments = {"batch_size": BATCH_SIZE, **options}
        predict_share(self.comm, self.name, fn, self.pool, ids, consume, **arguments)

    def _most_uncertain(self, rows: "_Rows", scorer: "_Uncertainty") -> list[int]:
        self.has_passes = scorer.measure in ("bald", "variance")
        self._vote_on_probabilities(scorer.are_probabilities, "they are scored as such")
        if len(rows.ids):
            rows.values = rows.values[:, [int(self.are_probabilities)]]
        scores, ids = self._highest(rows, ": its logits hold NaN or inf")
        if self.has_passes and scores[0] == 0 and self.comm.rank == 0:
            warn(
                f"all passes gave the same outputs, so {scorer.measure} picks the lowest ids. Is "
                "dropout off? query(..., eval=False) leaves the model's mode as it is"
            )
        return ids.tolist()

    def _vote_on_probabilities(self, are_here: bool, consequence: str) -> None:
        with self.comm.agree(self.name) as dissent:
            dissent.flag = not are_here
        self.are_probabilities = not dissent.flag
        if self.are_probabilities and self.comm.rank == 0:
            warn(f"all outputs of predict_fn look like probabilities, not logits; {consequence}")

    def _highest(self, rows: "_Rows", cause_of_nan: str) -> tuple[Tensor, Tensor]:
        self._check([rows], Tensor.isnan, "the score of sample {} is NaN" + cause_of_nan)
        return select_top(self.comm, self.name, rows.values.flatten(), rows.ids, self.count)

    def _coreset(self, rows: "_Rows", centres: "_Rows") -> list[int]:
        self._check([rows, centres], _is_not_finite, "the embedding of sample {} holds NaN or inf")
        return _core.pick_coreset(
            self.comm.core, rows.ids, rows.values, centres.values, self.count, f"{self.name}()"
        )

    def _badge(self, rows: "_Rows", factors: "_GradientFactors") -> list[int]:
        complaint = "the logits or the embedding of sample {} hold NaN or inf"
        self._check([rows], _is_not_finite, complaint)
        self._vote_on_probabilities(factors.are_probabilities, "badge needs their logarithms")
        classes = _one_of(self.comm.all_gather(self.name, factors.classes), "logits")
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
        scores = _batch(strategy(output), count, "the strategy's scores", torch.float64)
        if scores.numel() != count:
            raise ValueError(
                f"the strategy must return one score for each sample, but returned shape "
                f"{list(scores.shape)} for a batch of {count}"
            )
        return scores.view(count, 1)

    return score


class _Uncertainty:
    """Scores outputs as logits and, as long as all might be that, also as probabilities."""

    def __init__(self, task: str, measure: str) -> None:
        self._task, self.measure = task, measure
        self.are_probabilities = measure != "variance"

    def __call__(self, output: Any, count: int) -> Tensor:
        values = _by_position(output, count, self._task, self.measure)
        self.are_probabilities = self.are_probabilities and _tasks.are_probabilities(values)
        scores = torch.zeros(2, count, dtype=torch.float64, device="cpu")
        if self.measure == "variance":
            _core.score_uncertainty(self.measure, values.contiguous(), scores[0])
            return scores.T
        for kind in range(1 + self.are_probabilities):
            logits = _tasks.as_logits(values, from_probabilities=bool(kind))
            _core.score_uncertainty(self.measure, logits, scores[kind])
        return scores.T


class _GradientFactors:
    """Makes badge's rows: the gradient by the logits, and then the embedding."""

    def __init__(self) -> None:
        self.classes: set[int] = set()
        self.are_probabilities = True

    def __call__(self, output: Any, count: int) -> Tensor:
        embeddings = _embeddings(output, count)
        logits = _by_position(output, count, "classification", "badge").reshape(count, -1)
        self.are_probabilities = self.are_probabilities and _tasks.are_probabilities(logits)
        gradients = torch.empty_like(logits, dtype=torch.float32)
        _core.logit_gradients(logits, gradients)
        self.classes.add(logits.shape[1])
        return torch.cat([gradients, embeddings], dim=1)


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) and output else output


def _by_position(output: Any, count: int, task: str, strategy: str) -> Tensor:
    logits = _batch(_first(output), count, "predict_fn's logits", torch.float64)
    return _tasks.by_position(task, strategy, torch.atleast_1d(logits))


def _embeddings(output: Any, count: int) -> Tensor:
    if not isinstance(output, tuple) or len(output) != 2:
        raise TypeError(
            "coreset and badge need predict_fn to return the tuple (logits, embeddings), not a "
            + (f"tuple of {len(output)}" if isinstance(output, tuple) else type(output).__name__)
        )
    embeddings = _batch(output[1], count, "predict_fn's embeddings", torch.float32)
    if embeddings.numel() == 0:
        raise ValueError(f"predict_fn's embeddings are empty: {list(embeddings.shape)}")
    return embeddings.view(count, -1)


def _batch(value: Any, count: int, what: str, dtype: torch.dtype) -> Tensor:
    """`value` as a contiguous CPU tensor, which must have `count` rows."""
    try:
        if isinstance(value, list) and value and isinstance(value[0], Tensor):
            value = torch.stack(value)
        tensor = value if isinstance(value, Tensor) else torch.as_tensor(value, dtype=dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{what} must be a tensor, not {type(value).__name__}") from error
    if tensor.is_complex():
        raise TypeError(f"{what} must be real, not {tensor.dtype}")
    if tensor.shape[:1] != (count,) and not (count == 1 and tensor.ndim == 0):
        raise ValueError(f"{what} have shape {list(tensor.shape)} for a batch of {count} samples")
    return tensor.detach().cpu().to(dtype).resolve_neg().contiguous()
