"""The global random generators: torch's on the CPU and on devices, NumPy's and Python's."""

import contextlib
import hashlib
import random
import sys
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import torch


def derive_seed(*parts: int | str) -> int:
    """32 bits, which every generator accepts. Stored runs depend on these values."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "little")


def _numpy_random() -> Any:
    """None without NumPy. NumPy loads this module on first use, which may be yet to come."""
    return getattr(sys.modules.get("numpy"), "random", None)


class RandomState:
    """Where the generators stand now; of the devices' generators, only those of `devices`."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self._cpu = torch.get_rng_state()
        self._devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type != "cpu"
        }
        version, words, spare = random.getstate()
        self._python = version, array("I", words), spare  # A tenth of the tuple's size.
        numpy_random = _numpy_random()
        self._numpy = numpy_random and numpy_random.get_state(legacy=False)

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        version, words, spare = self._python
        random.setstate((version, tuple(words), spare))
        if self._numpy:
            _numpy_random().set_state(self._numpy)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds all generators, with 32 bits, for the block. Afterwards they go on where they were."""
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    before = RandomState(generator.device for generator in on_gpus)
    try:
        for generator in (torch.default_generator, *on_gpus):
            generator.manual_seed(seed)
        random.seed(seed)
        if numpy_random := _numpy_random():
            numpy_random.seed(seed)
        yield
    finally:
        before.restore()
