"""Chooses the samples to label next. Scores and embeddings stay on the rank that made them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from instep import _core
from instep._comm.communicator import Communicator
from instep._comm.top_k import select_top
from instep._data.sampling import even_share
from instep._predict.predict import predict_share
from instep._support import checks

Strategy = str | Callable[[Any], Any]

NAMES = ("random", "least_confidence", "margin", "entropy", "bald", "coreset", "badge")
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
    candidates: Tensor
    labelled: Tensor
    count: int
    seed: int
    round: int

    def at_random(self) -> list[int]:
        with self.comm.agree(self.name):
            ids = self._share(self.candidates)
            scores = torch.empty_like(ids, dtype=torch.float64)
            _core.score_randomly(self.seed, self.round, ids, scores)
        return select_top(self.comm, self.name, scores, ids, self.count)[1].tolist()

    def by(self, strategy: Strategy, predict_fn: Any, options: dict[str, Any]) -> list[int]:
        if strategy == "random":
            return self.at_random()
        with self.comm.agree(self.name):
            checks.function("predict_fn", predict_fn)
            if refused := sorted(options.keys() & {"root", "group"}):
                raise TypeError(f"query takes no {refused[0]}: it runs on all ranks of its Loop")

        def rows_of(ids: Tensor, convert: Callable[[Any, int], Tensor]) -> _Rows:
            with self.comm.agree(self.name):
                rows = _Rows(self._share(ids), convert)
            arguments = {"batch_size": BATCH_SIZE, **options}
            predict_share(self.comm, self.name, predict_fn, self.pool, ids, rows.add, **arguments)
            return rows

        if strategy == "coreset":
            return self._coreset(
                rows_of(self.candidates, _embeddings), rows_of(self.labelled, _embeddings)
            )
        if strategy == "badge":
            factors = _GradientFactors()
            return self._badge(rows_of(self.candidates, factors), factors)
        return self._highest(rows_of(self.candidates, _scorer(strategy)), strategy)

    def _highest(self, rows: "_Rows", strategy: Strategy) -> list[int]:
        cause = "" if callable(strategy) else ": its logits hold NaN or inf"
        self._check([rows], Tensor.isnan, "the score of sample {} is NaN" + cause)
        scores, ids = select_top(self.comm, self.name, rows.values.flatten(), rows.ids, self.count)
        if strategy == "bald" and scores[0] == 0 and self.comm.rank == 0:
            warnings.warn(
                "all passes gave the same logits, so bald picks the lowest ids. Is dropout off? "
                "query(..., eval=False) leaves the model's mode as it is",
                stacklevel=6,
            )
        return ids.tolist()

    def _coreset(self, rows: "_Rows", centres: "_Rows") -> list[int]:
        self._check([rows, centres], _is_not_finite, "the embedding of sample {} holds NaN or inf")
        return _core.pick_coreset(
            self.comm.core, rows.ids, rows.values, centres.values, self.count, f"{self.name}()"
        )

    def _badge(self, rows: "_Rows", factors: "_GradientFactors") -> list[int]:
        complaint = "the logits or the embedding of sample {} hold NaN or inf"
        self._check([rows], _is_not_finite, complaint)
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

    def _share(self, ids: Tensor) -> Tensor:
        return even_share(ids, self.comm.rank, self.comm.size)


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


def _scorer(strategy: Strategy) -> Callable[[Any, int], Tensor]:
    def score(output: Any, count: int) -> Tensor:
        if callable(strategy):
            scores = _batch(strategy(output), count, "the strategy's scores", torch.float64)
            if scores.numel() != count:
                raise ValueError(
                    f"the strategy must return one score for each sample, but returned shape "
                    f"{list(scores.shape)} for a batch of {count}"
                )
        else:
            scores = torch.empty(count, dtype=torch.float64, device="cpu")
            _core.score_uncertainty(strategy, _logits(output, count, strategy), scores)
        return scores.view(count, 1)

    return score


class _GradientFactors:
    """Makes badge's rows: the gradient by the logits, and then the embedding."""

    def __init__(self) -> None:
        self.classes: set[int] = set()

    def __call__(self, output: Any, count: int) -> Tensor:
        embeddings, logits = _embeddings(output, count), _logits(output, count, "badge")
        gradients = torch.empty_like(logits, dtype=torch.float32)
        _core.logit_gradients(logits, gradients)
        self.classes.add(logits.shape[1])
        return torch.cat([gradients, embeddings], dim=1)


def _logits(output: Any, count: int, strategy: str) -> Tensor:
    output = output[0] if isinstance(output, tuple) and output else output
    logits = _batch(output, count, "predict_fn's logits", torch.float64)
    axes = ("samples", "passes", "classes") if strategy == "bald" else ("samples", "classes")
    if logits.ndim != len(axes) or min(logits.shape[1:]) < 2:
        is_binary = logits.numel() == count
        raise ValueError(
            f"{strategy} needs logits of shape ({', '.join(axes)}), with at least two "
            f"{' and two '.join(axes[1:])}, but predict_fn returned {list(logits.shape)}"
            + ("; put a column of zeros beside a binary classifier's logit" if is_binary else "")
        )
    return logits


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
