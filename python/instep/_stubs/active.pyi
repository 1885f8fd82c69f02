from torch import Tensor

from instep._core import Group

def score_uncertainty(name: str, logits: Tensor, scores: Tensor, /) -> None: ...
def score_randomly(seed: int, round: int, ids: Tensor, scores: Tensor, /) -> None: ...
def logit_gradients(logits: Tensor, gradients: Tensor, /) -> None: ...
def pick_coreset(
    group: Group, ids: Tensor, rows: Tensor, centres: Tensor, count: int, label: str, /
) -> list[int]: ...
def pick_badge(
    group: Group,
    ids: Tensor,
    rows: Tensor,
    classes: int,
    count: int,
    seed: int,
    round: int,
    label: str,
    /,
) -> list[int]: ...
