"""Strategies that a few bad clients cannot move far. They ignore the clients' weights."""

from instep._support import checks
from instep.federated._strategies import Strategy


class Median(Strategy):
    """The next global model is the clients' median in each coordinate (Yin et al., 2018).

    Notes:
        - Like `TrimmedMean` and `Krum`, it covers buffers too, and ignores weights other than 0. A
          subclass's `update` gets the statistic as `mean`.
        - With these three, each rank trains an equal share of the clients, and keeps their models
          until the round ends. The coordinates are then dealt among the ranks, so none holds all
          models.
    """

    def _cut(self, count: int) -> int:
        return (count - 1) // 2


class TrimmedMean(Strategy):
    """Each coordinate's mean without its lowest and highest values (Yin et al., 2018).

    Args:
        fraction: The share of the round's clients to drop at each end, rounded down; below 0.5.

    Raises:
        TypeError, ValueError: `fraction` is no number, or out of its range.
    """

    def __init__(self, fraction: float) -> None:
        self.fraction = checks.number("fraction", fraction)
        if self.fraction >= 0.5:
            raise ValueError(f"fraction must be below 0.5, not {self.fraction:g}")

    def _cut(self, count: int) -> int:
        return int(self.fraction * count)


class Krum(Strategy):
    """The model nearest to the others, or the mean of several such (Blanchard et al., 2017).

    Of n models, each is scored by its squared distances to its n - faulty - 2 nearest.

    Args:
        faulty: How many bad clients to withstand. A round must choose 2 * faulty + 3 or more.
        keep: How many of the best models to average; at most a round's clients less `faulty`.

    Raises:
        TypeError, ValueError: An argument is no integer, or out of its range.

    Notes:
        - A tie goes to the lower id. If failures leave too few clients in a round, it goes on
          without its guarantee.
    """

    def __init__(self, faulty: int, keep: int = 1) -> None:
        self.faulty = checks.integer("faulty", faulty, 0)
        self.keep = checks.integer("keep", keep, 1)

    def _require(self, per_round: int) -> None:
        if per_round < (least := max(2 * self.faulty + 3, self.faulty + self.keep)):
            raise ValueError(f"{self} needs {least} clients a round, but gets {per_round}")

    def _neighbours(self, count: int) -> int:
        """Failures may have left fewer models than `_require` asks for."""
        return min(max(1, count - self.faulty - 2), count - 1)
