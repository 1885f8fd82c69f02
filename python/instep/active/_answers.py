"""Each rank's copy of the labels that the journal holds."""

import bisect
from typing import Any

import torch

from instep.active._labels import Erased


class Part:
    """Its lists are sorted by id. They are replaced and never changed, so rounds can share them."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.labels: list[Any] = []

    def learn(self, news: dict[int, Any]) -> None:
        if not news:
            return
        ids: list[int] = []
        labels: list[Any] = []
        start = 0
        for id in sorted(news):  # What lies between the news is copied in slices, and not sorted.
            end = bisect.bisect_left(self.ids, id, start)
            ids += self.ids[start:end]
            labels += self.labels[start:end]
            start = end + (self.ids[end : end + 1] == [id])
            if news[id] is not None and news[id] is not Erased:
                ids.append(id)
                labels.append(news[id])
        ids += self.ids[start:]
        labels += self.labels[start:]
        self.ids, self.labels = ids, labels


class Answers:
    def __init__(self, pool_size: int) -> None:
        self.training, self.validation = Part(), Part()
        self.skipped: list[int] = []
        self.held: set[int] = set()
        """Drawn for validation, with a label or not."""
        self.is_free = torch.ones(pool_size, dtype=torch.bool, device="cpu")
        """Whether a query may have the sample."""

    @property
    def spent(self) -> int:
        return len(self.training.ids) + len(self.validation.ids)

    def unlabelled_held(self) -> list[int]:
        if len(self.held) == len(self.validation.ids):
            return []
        return sorted(self.held.difference(self.validation.ids, self.skipped))

    def hold(self, ids: list[int]) -> None:
        self.held = set(ids)
        self.is_free[ids] = False

    def learn(self, news: dict[int, Any]) -> None:
        if not news:
            return
        self.training.learn({id: label for id, label in news.items() if id not in self.held})
        self.validation.learn({id: label for id, label in news.items() if id in self.held})
        skipped = [id for id, label in news.items() if label is None]
        if skipped or not self.is_free[list(news)].all():
            self.skipped = sorted([id for id in self.skipped if id not in news] + skipped)
        are_free = [label is Erased and id not in self.held for id, label in news.items()]
        self.is_free[list(news)] = self.is_free.new_tensor(are_free)
