"""What a training script sees of one round."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Dataset

from instep._support import checks
from instep.active._answers import Part

if TYPE_CHECKING:
    from instep.active._loop import Loop


class Labelled(Dataset[tuple[Any, Any]]):
    """The labelled samples of a pool, as `(input, label)` in order of id. Local."""

    def __init__(self, pool: Any, part: Part, task: str) -> None:
        self._pool, self._ids, self._labels = pool, part.ids, part.labels
        self._is_regression = task == "regression"

    @property
    def ids(self) -> list[int]:
        return list(self._ids)

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        label = self._labels[index]
        if self._is_regression and isinstance(label, float):
            label = torch.tensor(label, device="cpu")  # Python's floats would collate to float64.
        return self._pool[self._ids[index]], label


class Round:
    """All that is labelled so far. Train on `dataset`, then call `query` or `ask`, once.

    Attributes:
        number: From 0.
        ids: All labelled ids outside the validation set, sorted.
        labels: Their labels, as a list.
        dataset: `dataset[j]` is `(pool[ids[j]], labels[j])`; a regression's float as a tensor.
        validation: Like `dataset`, of the validation set; its `ids` are the samples'.
        skipped: The ids that the oracle has skipped, sorted.
        is_last: The budget is spent or the pool is used up. `query` and `ask` then do nothing.
    """

    def __init__(self, loop: "Loop") -> None:
        self._loop = loop
        self.number = max(loop._queries - 1, 0)
        self.is_last = loop._room() <= 0
        answers = loop._answers
        self.ids, self.labels = list(answers.training.ids), list(answers.training.labels)
        self.skipped = list(answers.skipped)
        self.dataset = Labelled(loop._pool, answers.training, loop._task)
        self.validation = Labelled(loop._pool, answers.validation, loop._task)

    def log(self, /, **numbers: Any) -> None:
        """Journals this round's results, which the page draws against the number of labels. Local.

        Only rank 0's call counts. A round that is repeated after a restart replaces its numbers.

        Args:
            **numbers: Such as `accuracy=0.8`; a tensor of one element will do. NaN and infinity
                leave a gap.

        Raises:
            TypeError: A value is no number.
            OSError: On rank 0, the journal cannot be written.
        """
        values = {name: checks.real(name, value) for name, value in numbers.items()}
        finite = {name: each if math.isfinite(each) else None for name, each in values.items()}
        self._loop._log({"round": self.number, "labels": len(self.dataset), "log": finite})

    def query(self, predict_fn: Callable[[Any], Any] | None = None, **options: Any) -> None:
        """Scores the unlabelled pool, and has the best samples labelled. Collective.

        It returns when the oracle has answered, unless the loop has `wait=False`. After an error it
        may be called again.

        Args:
            predict_fn: Maps a batch of the pool to logits, or to `(logits, embeddings)` for
                "coreset", "badge" and "herding". The strategy "random" needs none. Logits of many
                sizes come as a list, and a transformers model or its output will do.
            **options: Those of `instep.predict`, except `root` and `group`; `batch_size` is 256.

        Raises:
            ValueError: A score is NaN; all forward passes agree for "bald" or "variance"; or the
                oracle left out an id or gave an unasked one.
            RuntimeError: This round has made its query already.
            OSError: On rank 0, the journal cannot be written.
            instep.RemoteError: `predict_fn`, the oracle or the journal raised on another rank.

        Notes:
            - The same outputs give the same picks on any number of ranks, with ties to the lower
              id. A model's last bits can change with the batch, and so can picks that nearly tie.
            - A logit of -inf rules out its class. Outputs that all look like probabilities are
              scored as such, with a warning. If all samples are equally uncertain, the picks are
              random, with a warning.
            - Of samples that are equal or nearly so, the best is asked for. The others, and exact
              copies of answered samples, come only when nothing else is left.
            - Of transformers' outputs, tokens are scored with `task="segmentation"`, without those
              that the batch's "attention_mask" rules out. The embedding is the mean of the last
              hidden state, which needs `output_hidden_states=True`.
            - Selection runs on the CPU, in float64. Embeddings stay on their rank, flattened, as
              float32; "coreset" also sends the labelled ones to all, and needs no logits. "badge"
              never forms its gradients, and keeps classes + width values a sample.
            - "herding" draws 3,000 of the 8,000 samples of the smallest margin, for each 500 picks.
              It runs `predict_fn` again on those and on the labelled ones, and compares their
              embeddings on rank 0. Before any label it draws from the whole pool.
            - For an oracle that asks people, `predict_fn` runs once more on the picks, for a guess
              that is shown but never preselected. That needs a single number, or a logit for each
              class, also at each pixel of an image.
        """
        if not self.is_last:
            self._loop._advance("query", self.number, lambda: self._loop._best(predict_fn, options))

    def ask(self, ids: Iterable[int]) -> None:
        """Has your own selection labelled, in place of `query`. Collective.

        Args:
            ids: The same on all ranks. They may exceed `per_round`, and are cut where the budget
                ends.

        Raises:
            ValueError: There is no id, or one is outside the pool, labelled, skipped, or held
                for validation.
            instep.MismatchError: The ranks differ in `ids`.
            RuntimeError, OSError, instep.RemoteError: As for `query`.
        """
        if not self.is_last:
            self._loop._advance("ask", self.number, lambda: self._loop._own_selection(ids))
