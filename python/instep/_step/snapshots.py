"""What a forward pass reads and changes besides its inputs: random generators and buffers."""

import random
import sys
from array import array
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn


class RandomState:
    """Of torch's generators for the CPU and `devices`, Python's, and NumPy's global one."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._cpu = torch.get_rng_state()
        self._devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type != "cpu"
        }
        version, words, spare = random.getstate()
        self._python = version, array("I", words), spare  # A tenth of the tuple's size.
        numpy_random = sys.modules.get("numpy.random")
        self._numpy = numpy_random and numpy_random.get_state(legacy=False)

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        version, words, spare = self._python
        random.setstate((version, tuple(words), spare))
        if self._numpy:
            sys.modules["numpy.random"].set_state(self._numpy)


def buffers_of(model: nn.Module) -> list[dict[str, Tensor | None]]:
    """By module, and with those that are None: a forward pass may assign a buffer anew."""
    return [dict(module._buffers) for module in model.modules()]


@torch.no_grad()
def load_buffers(model: nn.Module, values: Sequence[dict[str, Tensor | None]]) -> None:
    """In place where the shapes allow it, since others may hold the same tensors."""
    for module, buffers in zip(model.modules(), values, strict=True):
        for name, value in buffers.items():
            own = module._buffers.get(name)
            if value is None:
                module._buffers[name] = None
            elif own is None:
                module._buffers[name] = value.to(next(model.parameters(), value).device)
            elif (own.shape, own.dtype, own.layout) != (value.shape, value.dtype, torch.strided):
                module._buffers[name] = value.to(own.device, copy=True)
            elif not torch.equal(own, value := value.to(own.device)):
                own.copy_(value)


class SavedBuffers:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tensors = buffers_of(model)
        self._values = [
            {name: None if own is None else own.detach().clone() for name, own in buffers.items()}
            for buffers in self._tensors
        ]

    def restore(self) -> None:
        for module, tensors in zip(self._model.modules(), self._tensors, strict=True):
            module._buffers.update(tensors)
        load_buffers(self._model, self._values)
