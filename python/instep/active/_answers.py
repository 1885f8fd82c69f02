"""Each rank's copy of the labels that the journal holds."""

import bisect
from typing import Any

import torch

from instep.active._labels import Erased


class Answers:
    """Its lists are sorted by id. They are replaced and never changed, so rounds can share them."""

    def __init__(self, pool_size: int) -> None:
        self.ids: list[int] = []
        self.labels: list[Any] = []
        self.skipped: list[int] = []
        self.is_free = torch.ones(pool_size, dtype=torch.bool, device="cpu")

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
        skipped = [id for id, label in news.items() if label is None]
        if skipped or not self.is_free[list(news)].all():
            self.skipped = sorted([id for id in self.skipped if id not in news] + skipped)
        self.is_free[list(news)] = self.is_free.new_tensor([x is Erased for x in news.values()])
