from torch import Tensor

from instep._core import Group

__all__ = ["RowPlan", "select_best"]

class RowPlan:
    count: int
    def __init__(
        self,
        group: Group,
        rows: int,
        ids: Tensor | None,
        root: int | None,
        expect: int | None,
        label: str,
        /,
    ) -> None: ...
    def own_places(self, places: Tensor, /) -> None: ...
    def gather(self, own: Tensor, whole: Tensor, width: int, /) -> None: ...
    def pass_back(self, whole: Tensor, own: Tensor, width: int, /) -> None: ...

def select_best(scores: Tensor, ids: Tensor, best_scores: Tensor, best_ids: Tensor, /) -> int: ...
