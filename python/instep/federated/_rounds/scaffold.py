"""SCAFFOLD: control variates against client drift."""

import collections
import math
from typing import Any

import torch
from torch import Tensor, nn

from instep import _core
from instep._comm.communicator import Communicator
from instep._support import checks
from instep.federated._remote import MOST_WEIGHT
from instep.federated._replica import Replica
from instep.federated._strategies import Correction, Strategy, beside

Controls = dict[int, Tensor]
"""By the parameter's index. One that is missing, as a frozen one is, stands for zeros."""


def _zeros_for(parameter: Tensor, device: torch.device | str) -> Tensor:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return torch.zeros(parameter.shape, dtype=dtype, device=device)


def _add(total: Controls, controls: Controls, factor: float) -> Controls:
    for index, control in controls.items():
        total[index] = total[index].add_(control * factor) if index in total else control * factor
    return total


def _in_units(weight: float, unit: float) -> float:
    return weight / unit if unit else 1.0


class _Drift(Correction):
    """The paper's (x - y) / (K * lr) - c + c_i is the mean of the K uncorrected gradients.

    Taking that mean needs no learning rate, and stays right with momentum or Adam.
    """

    def __init__(
        self, server: Controls, unit: float, handed_over: tuple[Controls, float] | None
    ) -> None:
        self._server, self._unit, self._handed_over = server, unit, handed_over
        self._own: Controls = {}
        self._own_weight = 0.0
        self._sums: Controls = {}
        self._shifts: Controls = {}
        self._steps: collections.Counter[int] = collections.Counter()

    def _resume(self, kept: Any) -> None:
        self._own, self._own_weight = self._handed_over or kept or ({}, 0.0)

    def correct(self, index: int, parameter: Tensor, gradient: Tensor) -> None:
        if index not in self._sums:
            self._sums[index] = _zeros_for(parameter, parameter.device)
            self._shifts[index] = shift = _zeros_for(parameter, parameter.device)
            for controls, sign in ((self._server, 1), (self._own, -1)):
                if index in controls:
                    shift.add_(controls[index].to(shift.device), alpha=sign)
        beside(parameter, self._sums, index).add_(gradient)
        self._steps[index] += 1
        gradient.add_(beside(parameter, self._shifts, index))

    def _keep(self, weight: float) -> tuple[Controls, float]:
        weight = _in_units(weight, self._unit)
        new = {index: total.div_(self._steps[index]).cpu() for index, total in self._sums.items()}
        self._change = _add(_add({}, new, weight), self._own, -self._own_weight)
        return new, weight

    def report(self) -> tuple[Controls, float]:
        """The change of the client's weighted variate, and its former weight."""
        return self._change, self._own_weight


class VariateSum:
    """Adds up the reports' tensors where they arise, so that no rank holds a whole round's."""

    def __init__(self, comm: Communicator, replica: Replica) -> None:
        self._comm = comm
        shared = set(replica.shared.names)
        self._zeros = {
            index: _zeros_for(each, "cpu")
            for index, (name, each) in enumerate(replica.model.named_parameters())
            if name in shared
        }
        length = replica.shared.parameter_length
        room = torch.empty(2 * length, dtype=torch.float64, device="cpu")
        self._sum, self._result = _core.ReproducibleSum(room), room[:length]
        self.reset = self._sum.reset

    def add(self, report: tuple[Controls, float]) -> float:
        """Returns the rest of the report."""
        change, former_weight = report
        self._sum.add([change.get(index, zeros) for index, zeros in self._zeros.items()], 1)
        return former_weight

    def finish(self) -> Controls:
        """Collective. The sum is rank 0's."""
        self._sum.finish(self._comm.core)
        total = {index: torch.empty_like(zeros) for index, zeros in self._zeros.items()}
        _core.write_flat(self._result, list(total.values()))
        return total


class Scaffold(Strategy):
    """Control variates against client drift (Karimireddy et al., 2020, option II).

    Each local gradient gains the server's variate minus the client's. The server's is the clients'
    weighted mean. A client's has the size of the trained parameters, and lies beside its `state`.
    `train` needs no change if it uses a torch optimiser; see `Client.correct_gradients`.

    Args:
        lr: The server's learning rate, above 0: x += lr * change.

    Raises:
        TypeError, ValueError: An argument is no number, or out of its range.

    Notes:
        - A client's variate is the mean of its uncorrected gradients, which stays valid with
          momentum or Adam. A client that has not trained yet counts as zero, with the mean weight.
        - `SCAFFOLD` is an alias.
    """

    _round_change: Controls
    """The `VariateSum` of this round, which is set before `collect`."""

    def __init__(self, lr: float = 1.0) -> None:
        self.lr = checks.number("lr", lr, positive=True)

    def instructions(self, client: int) -> Any:
        state = self.state
        return state.get("server", {}), state.get("unit", 1.0), state.get("former", {}).get(client)

    def correction(self, parameters: list[Tensor], instructions: Any) -> Correction:
        return _Drift(*instructions)

    def collect(self, reports: dict[int, Any], clients: int) -> None:
        state, unit = self.state, self.state.get("unit", 1.0)
        weights = [_in_units(each, unit) for each in self._round_weights.values()]
        if not unit:
            state["unit"] = math.fsum(self._round_weights.values()) / len(weights)
        count, weight = state.get("count", 0), state.get("weight", 0.0)
        before = weight * clients / max(count, 1)  # Who has not trained yet is an average client.
        count += sum(former == 0 for former in reports.values())
        weight = math.fsum([weight, *weights, *(-each for each in reports.values())])
        after = weight * clients / max(count, 1)
        server = _add(
            _add({}, state.get("server", {}), before / after), self._round_change, 1 / after
        )
        state.update(server=server, count=count, weight=weight)
        for client in reports:
            state.get("former", {}).pop(client, None)

    def update(self, parameters: Tensor, mean: Tensor) -> Tensor:
        return mean.lerp_(parameters, 1 - self.lr)

    def _load(self, state: dict[str, Any]) -> None:
        """Up to format version 2 the server had each variate; a client takes it in its next turn.

        Version 1 has no weights, so they are all 1 for one more round. That round's mean weight is
        the `unit` of all later ones, so that a client counts as average until its own is known.
        """
        if "clients" in state:
            weights = state.get("weights") or dict.fromkeys(state["clients"], 1.0)
            state = {
                "server": _by_index(state["server"]),
                "former": {id: (_by_index(c), weights[id]) for id, c in state["clients"].items()},
                "count": len(weights),
                "weight": math.fsum(weights.values()),
                "unit": float("weights" in state),
            }
        super()._load(state)

    def _accepts(self, report: Any, model: nn.Module) -> bool:
        match report:
            case (dict(change), float(former)) if 0 <= former <= MOST_WEIGHT:
                wanted = {i: _zeros_for(each, "meta") for i, each in enumerate(model.parameters())}
                return all(
                    index in wanted
                    and isinstance(each, Tensor)
                    and (each.shape, each.dtype) == (wanted[index].shape, wanted[index].dtype)
                    and bool(each.isfinite().all())
                    for index, each in change.items()
                )
        return False


def _by_index(controls: list[Tensor | None]) -> Controls:
    return {index: each for index, each in enumerate(controls) if each is not None}
