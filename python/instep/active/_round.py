"""What a training script sees of one round."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Dataset

if TYPE_CHECKING:
    from instep.active._loop import Loop


class Labelled(Dataset[tuple[Any, Any]]):
    """The labelled samples of a pool, as `(input, label)` in order of id. Local."""

    def __init__(self, pool: Any, ids: list[int], labels: list[Any], task: str) -> None:
        self._pool, self._ids, self._labels = pool, ids, labels
        self._is_regression = task == "regression"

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
        ids: All labelled ids, sorted.
        labels: Their labels, as a list.
        dataset: `dataset[j]` is `(pool[ids[j]], labels[j])`; a regression's float as a tensor.
        skipped: The ids that the oracle has skipped, sorted.
        is_last: The budget is spent or the pool is used up. `query` and `ask` then do nothing.
    """

    def __init__(self, loop: "Loop") -> None:
        self._loop = loop
        self.number = loop._queries - 1
        self.is_last = loop._room() <= 0
        answers = loop._answers
        self.ids, self.labels = list(answers.ids), list(answers.labels)
        self.skipped = list(answers.skipped)
        self.dataset = Labelled(loop._pool, answers.ids, answers.labels, loop._task)

    def query(self, predict_fn: Callable[[Any], Any] | None = None, **options: Any) -> None:
        """Scores the unlabelled pool, and has the best samples labelled. Collective.

        It returns when the oracle has answered, unless the loop has `wait=False`. After an error it
        may be called again.

        Args:
            predict_fn: Maps a batch of the pool to logits, or to `(logits, embeddings)` for
                "coreset" and "badge". The strategy "random" needs none.
            **options: Those of `instep.predict`, except `root` and `group`; `batch_size` is 256.

        Raises:
            ValueError: A score is NaN, or the oracle left out an id or gave an unasked one.
            RuntimeError: This round has made its query already.
            OSError: On rank 0, the journal cannot be written.
            instep.RemoteError: `predict_fn`, the oracle or the journal raised on another rank.

        Notes:
            - The same outputs give the same picks on any number of ranks, with ties to the lower
              id. A model's last bits can change with the batch, and so can picks that nearly tie.
            - A logit of -inf rules out its class. Outputs that all look like probabilities are
              scored as such, with a warning; "badge" only warns. "bald" and "variance" warn if all
              forward passes agree.
            - Selection runs on the CPU, in float64. Embeddings stay on their rank, flattened, as
              float32; "coreset" also sends the labelled ones to all, and needs no logits. "badge"
              never forms its gradients, and keeps classes + width values a sample.
            - For an oracle that asks people, `predict_fn` runs once more on the picks, for a guess
              that is shown but never preselected. That needs a single number, or a logit for each
              class.
        """
        if not self.is_last:
            self._loop._advance("query", self.number, lambda: self._loop._best(predict_fn, options))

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
