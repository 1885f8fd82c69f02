"""How `rounds` turns the clients' mean into the next global model."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from instep._support import checks


class Correction:
    """What a strategy adds to one client's training in one round.

    Return a subclass from `Strategy.correction`. Its methods run on the client's rank, and make no
    collective call.
    """

    def correct(self, index: int, parameter: Tensor, gradient: Tensor) -> None:
        """Changes `gradient` in place, before each step of the client's optimiser.

        Args:
            index: The parameter's place in `model.parameters()`.
            parameter: Its present value.
            gradient: Its gradient; dense, and zeros if it had none.
        """

    def report(self) -> Any:
        """After training: any value that pickles, for `Strategy.collect`; or None for nothing."""
        return None

    def _resume(self, kept: Any) -> None:
        """Before training: gets what `_keep` returned in this client's last usable turn."""

    def _keep(self, weight: float) -> Any:
        """After a usable turn, before `report`: what the client stores for the strategy."""
        return None


class Strategy:
    """How `rounds` makes the next global model. By itself this is FedAvg; subclass it for others.

    All methods but `correction` run on rank 0 alone, and none makes a collective call. Public
    attributes that are numbers or strings are its settings, on which ranks must agree. It keeps
    state as an optimiser does, so make a new one for each run.
    """

    _round_weights: Mapping[int, float] = MappingProxyType({})
    """Of this round's usable clients, by id. They are set before `collect`."""

    @property
    def state(self) -> dict[str, Any]:
        """What a checkpoint keeps: tensors, numbers and strings, in lists and dicts."""
        state: dict[str, Any] = vars(self).setdefault("_state", {})
        return state

    def instructions(self, client: int) -> Any:
        """Any value that pickles, which `correction` gets for the id `client` in this round."""
        return None

    def correction(self, parameters: list[Tensor], instructions: Any) -> Correction | None:
        """Called on the rank where a client is about to train.

        Args:
            parameters: The model's own, which now hold the global values.
            instructions: What `instructions` returned for this client.

        Returns:
            What corrects this client's gradients, or None to leave them alone.
        """
        return None

    def collect(self, reports: dict[int, Any], clients: int) -> None:
        """Called in each round before `update`.

        Args:
            reports: `Correction.report()` of this round's usable clients, by id.
            clients: The number of all clients, chosen or not.
        """

    def update(self, parameters: Tensor, mean: Tensor) -> Tensor:
        """Returns the new global parameters.

        All three are float64 vectors, without buffers and without local or frozen parameters.

        Args:
            parameters: The old global parameters, which must stay as they are.
            mean: The clients' weighted mean. It may be overwritten and returned.
        """
        return mean

    def _load(self, state: dict[str, Any]) -> None:
        """Takes a checkpoint's."""
        self.state.clear()
        self.state.update(state)

    def _accepts(self, report: Any, model: nn.Module) -> bool:
        """Whether a site's report is one that `collect` can take."""
        return True

    def __repr__(self) -> str:
        settings = [f"{name}={value}" for name, value in settings_of(self).items()]
        return f"{type(self).__name__}({', '.join(settings)})"


def settings_of(strategy: object) -> dict[str, str]:
    return {
        name: repr(value)
        for name, value in vars(strategy).items()
        if not name.startswith("_") and isinstance(value, (int, float, str))
    }


class FedAvg(Strategy):
    """The next global model is the clients' weighted mean (McMahan et al., 2017)."""


def beside(parameter: Tensor, tensors: dict[int, Tensor], index: int) -> Tensor:
    """Follows the parameter, which `train` may have moved to another device."""
    tensors[index] = tensors[index].to(parameter.device)
    return tensors[index]


class _Proximal(Correction):
    def __init__(self, parameters: list[Tensor], mu: float) -> None:
        self._start = {
            index: each.detach().clone()
            for index, each in enumerate(parameters)
            if each.requires_grad
        }
        self._mu = mu

    def correct(self, index: int, parameter: Tensor, gradient: Tensor) -> None:
        if index not in self._start:  # `train` has unfrozen it.
            self._start[index] = parameter.detach().clone()
        gradient.add_(parameter - beside(parameter, self._start, index), alpha=self._mu)


class FedProx(Strategy):
    """Adds mu / 2 * |parameters - global|^2 to each client's loss (Li et al., 2020).

    `train` needs no change if it uses a torch optimiser; see `Client.correct_gradients`.

    Args:
        mu: The strength of that pull, from 0 on.

    Raises:
        TypeError, ValueError: An argument is no number, or out of its range.
    """

    def __init__(self, mu: float = 0.01) -> None:
        self.mu = checks.number("mu", mu)

    def correction(self, parameters: list[Tensor], instructions: Any) -> Correction:
        return _Proximal(parameters, self.mu)


class FedAvgM(Strategy):
    """Momentum on the mean change (Hsu et al., 2019): v = momentum * v + change; x += lr * v.

    Args:
        lr: The server's learning rate, above 0.
        momentum: From 0 to below 1.

    Raises:
        TypeError, ValueError: An argument is no number, or out of its range.
    """

    def __init__(self, lr: float = 1.0, momentum: float = 0.5) -> None:
        self.lr = checks.number("lr", lr, positive=True)
        self.momentum = checks.decay("momentum", momentum)

    def update(self, parameters: Tensor, mean: Tensor) -> Tensor:
        if not self.state:
            self.state["velocity"] = torch.zeros_like(mean)
        velocity = self.state["velocity"].mul_(self.momentum).add_(mean.sub_(parameters))
        return torch.add(parameters, velocity, alpha=self.lr, out=mean)


class FedAdam(Strategy):
    """Adam on the mean change, without bias correction (Reddi et al., 2021).

    With the change's moments m and v, x += lr * m / (sqrt(v) + tau).

    Args:
        lr: The server's learning rate, above 0.
        beta1: The decay of m, from 0 to below 1.
        beta2: The decay of v, from 0 to below 1.
        tau: Above 0; v starts at its square.

    Raises:
        TypeError, ValueError: An argument is no number, or out of its range.
    """

    def __init__(
        self, lr: float = 0.03, beta1: float = 0.9, beta2: float = 0.99, tau: float = 1e-3
    ) -> None:
        self.lr = checks.number("lr", lr, positive=True)
        self.beta1 = checks.decay("beta1", beta1)
        self.beta2 = checks.decay("beta2", beta2)
        self.tau = checks.number("tau", tau, positive=True)

    def update(self, parameters: Tensor, mean: Tensor) -> Tensor:
        if not self.state:
            self.state.update(m=torch.zeros_like(mean), v=torch.full_like(mean, self.tau**2))
        change = mean.sub_(parameters)
        m = self.state["m"].lerp_(change, 1 - self.beta1)
        v = self.state["v"].lerp_(change.square_(), 1 - self.beta2)
        scale = torch.sqrt(v, out=mean).add_(self.tau)
        return torch.addcdiv(parameters, m, scale, value=self.lr, out=mean)
