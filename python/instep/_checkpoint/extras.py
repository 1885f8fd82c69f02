"""What decides a run's next step, and no `state_dict` holds."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from instep._support.rng import RandomState


class Extras:
    """Of `state`'s entries: `.grad`, `requires_grad` and train modes; and the global generators."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state

    def state_dict(self) -> dict[str, Any]:
        leaves = self._leaves()
        return {
            "gradients": {name: each.grad for name, each in leaves.items()},
            "trains": {name: each.requires_grad for name, each in leaves.items()},
            "modes": {name: each.training for name, each in self._modules().items()},
            "draws": RandomState(self._devices()).as_plain(),
        }

    def like(self) -> dict[str, Any]:
        """Tensors that are sharded as those of `state_dict` are."""
        return {"gradients": self._leaves()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, leaf in self._leaves().items():
            gradient = saved["gradients"].get(name)
            leaf.requires_grad_(saved["trains"].get(name, leaf.requires_grad))
            leaf.grad = None if gradient is None else gradient.to(leaf.device, copy=True)
        for name, module in self._modules().items():
            module.training = saved["modes"].get(name, module.training)
        RandomState.of_plain(saved["draws"], self._devices()).restore()

    def _modules(self) -> dict[str, nn.Module]:
        models = ((key, each) for key, each in self._state.items() if isinstance(each, nn.Module))
        return {
            name: each
            for key, model in models
            for name, each in unwrapped(model).named_modules(prefix=key)
        }

    def _leaves(self) -> dict[str, Tensor]:
        named: dict[int, tuple[str, Tensor]] = {}
        for key, value in self._state.items():
            own: list[Any] = [value] if isinstance(value, Tensor) and value.requires_grad else []
            if isinstance(value, nn.Module):
                own = list(value.parameters())
            elif isinstance(value, torch.optim.Optimizer):
                own = [each for group in value.param_groups for each in group["params"]]
            for number, each in enumerate(own):
                named.setdefault(id(each), (f"{key}.{number}", each))
        return dict(named.values())

    def _devices(self) -> list[torch.device]:
        return [
            x
            for x in dict.fromkeys(each.device for each in self._leaves().values())
            if x.type != "cpu"
        ]


def unwrapped(module: nn.Module) -> nn.Module:
    """Without DDP's and torch.compile's wrappers."""
    inner = getattr(module, "_orig_mod", module)
    return (
        unwrapped(inner.module) if isinstance(inner, nn.parallel.DistributedDataParallel) else inner
    )
