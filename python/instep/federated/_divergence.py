"""Keeps a client whose training diverges from being left out unnoticed."""

from instep._support.warn import warn
from instep.federated._client import Outcome

_MOST_IN_A_ROW = 3


class Divergence:
    """One bad turn may be chance. A model that never gets a client's data is a wrong result."""

    def __init__(self, *, is_tolerated: bool, warns: bool = True, names: bool = True) -> None:
        self._is_tolerated, self._warns, self._names = is_tolerated, warns, names
        self._streaks: dict[int, int] = {}

    def note(self, client: int, outcome: Outcome) -> None:
        if not outcome.rejected:
            if outcome.weight > 0:
                self._streaks.pop(client, None)
            return
        streak = self._streaks[client] = self._streaks.get(client, 0) + 1
        who = f"client {client}" if self._names else "a client"
        if streak >= _MOST_IN_A_ROW and not self._is_tolerated:
            raise ValueError(
                f"{who} has left NaN or infinity in the model in {streak} turns in a row; check "
                "its data and learning rate, or pass keep_going=True to go on without it"
            )
        if streak == 1 and self._warns and self._names:
            warn(f"{who} left NaN or infinity in the model, so that turn is left out")
