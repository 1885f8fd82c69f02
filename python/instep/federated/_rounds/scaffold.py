"""SCAFFOLD: control variates against client drift."""

import collections
import math
from typing import Any

import torch
from torch import Tensor

from instep._support import checks
from instep._support.warn import warn
from instep.federated._strategies import Correction, Strategy, beside

Controls = list[Tensor | None]
"""One for each parameter. None, as for a frozen one, stands for zeros."""


class _Drift(Correction):
    """The paper's (x - y) / (K * lr) - c + c_i is the mean of the K uncorrected gradients.

    Taking that mean needs no learning rate, and stays right with momentum or Adam.
    """

    def __init__(self, count: int, server: Controls | None, own: Controls | None) -> None:
        self._server, self._own = server or [None] * count, own or [None] * count
        self._sums: dict[int, Tensor] = {}
        self._shifts: dict[int, Tensor] = {}
        self._steps: collections.Counter[int] = collections.Counter()

    def correct(self, index: int, parameter: Tensor, gradient: Tensor) -> None:
        if index not in self._sums:
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            self._sums[index] = torch.zeros_like(parameter, dtype=dtype)
            self._shifts[index] = shift = torch.zeros_like(parameter, dtype=dtype)
            for control, sign in ((self._server[index], 1), (self._own[index], -1)):
                if control is not None:
                    shift.add_(control.to(shift.device), alpha=sign)
        beside(parameter, self._sums, index).add_(gradient)
        self._steps[index] += 1
        gradient.add_(beside(parameter, self._shifts, index))

    def report(self) -> Controls:
        means = {index: total.div_(self._steps[index]).cpu() for index, total in self._sums.items()}
        return [means.get(index) for index in range(len(self._own))]


def _add(total: Controls, controls: Controls, factor: float) -> None:
    for index, control in enumerate(controls):
        if control is not None:
            earlier = total[index]
            total[index] = control * factor if earlier is None else earlier.add_(control * factor)


class Scaffold(Strategy):
    """Control variates against client drift (Karimireddy et al., 2020, option II).

    Each local gradient gains the server's variate minus the client's. The server's is the clients'
    weighted mean. Rank 0 keeps one, the size of the trained parameters, for each client. `train`
    needs no change if it uses a torch optimiser; see `Client.correct_gradients`.

    Args:
        lr: The server's learning rate, above 0: x += lr * change.

    Raises:
        TypeError, ValueError: An argument is no number, or out of its range.

    Notes:
        - A client's variate is the mean of its uncorrected gradients, which stays valid with
          momentum or Adam. A client that has not trained yet counts as zero, with the mean weight.
        - `SCAFFOLD` is an alias.
    """

    def __init__(self, lr: float = 1.0) -> None:
        self.lr = checks.number("lr", lr, positive=True)

    def instructions(self, client: int) -> tuple[Controls | None, Controls | None]:
        return self.state.get("server"), self.state.get("clients", {}).get(client)

    def correction(self, parameters: list[Tensor], instructions: Any) -> Correction:
        return _Drift(len(parameters), *instructions)

    def collect(self, reports: dict[int, Any], clients: int) -> None:
        state, weights = self.state, self._round_weights
        if not reports:
            return
        if "server" not in state:
            state.update(server=[None] * len(next(iter(reports.values()))), clients={}, weights={})
        if "weights" not in state:
            if len(set(weights.values())) > 1:
                warn(
                    "this checkpoint of format version 1 lacks the clients' weights, so Scaffold "
                    "goes on with an unweighted control variate; start afresh for a weighted one",
                    once=True,
                )
            weights = {}
        known = state.get("weights") or dict.fromkeys(state["clients"], 1.0)
        updated = known | {client: weights.get(client, 1.0) for client in reports}
        total = _total_weight(updated, clients)
        server: Controls = [None] * len(state["server"])
        _add(server, state["server"], _total_weight(known, clients) / total)
        for client, controls in reports.items():
            _add(server, state["clients"].get(client, []), -known.get(client, 0) / total)
            _add(server, controls, updated[client] / total)
            state["clients"][client] = controls
        state["server"] = server
        if "weights" in state:
            state["weights"] = updated

    def update(self, parameters: Tensor, mean: Tensor) -> Tensor:
        return mean.lerp_(parameters, 1 - self.lr)


def _total_weight(known: dict[int, float], clients: int) -> float:
    """A client that has not trained yet counts as an average one."""
    return math.fsum(known.values()) * clients / max(len(known), 1)
