"""The global random generators: torch's on the CPU and on devices, NumPy's and Python's."""

import contextlib
import hashlib
import random
import sys
from array import array
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal

import torch

Kind = Literal["gpu", "numpy", "python"]


def derive_seed(*parts: int | str) -> int:
    """32 bits, which every generator accepts. Stored runs depend on these values."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "little")


def _numpy_random() -> Any:
    """None without NumPy. NumPy loads this module on first use, which may be yet to come."""
    return getattr(sys.modules.get("numpy"), "random", None)


class RandomState:
    """Where the generators stand now; of the devices' generators, only those of `devices`."""

    def __init__(
        self, devices: Iterable[torch.device] = (), *, without: Collection[Kind] = ()
    ) -> None:
        self._cpu = torch.get_rng_state()
        self._devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type != "cpu"
        }
        self._python = self._numpy = None
        if "python" not in without:
            version, words, spare = random.getstate()
            self._python = version, array("I", words), spare  # A tenth of the tuple's size.
        if "numpy" not in without and (numpy_random := _numpy_random()):
            self._numpy = numpy_random.get_state(legacy=False)

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        if self._python:
            version, words, spare = self._python
            random.setstate((version, tuple(words), spare))
        if self._numpy:
            _numpy_random().set_state(self._numpy)


@contextlib.contextmanager
def seeded(seed: int, *, without: Collection[Kind] = ()) -> Iterator[None]:
    """Seeds the generators, with 32 bits, for the block. Afterwards they go on where they were.

    Those in `without` run on untouched: released calls leave them to the program's own seed.
    """
    has_gpus = "gpu" not in without and torch.cuda.is_initialized()
    on_gpus = torch.cuda.default_generators if has_gpus else ()
    before = RandomState((generator.device for generator in on_gpus), without=without)
    try:
        for generator in (torch.default_generator, *on_gpus):
            generator.manual_seed(seed)
        if "python" not in without:
            random.seed(seed)
        if "numpy" not in without and (numpy_random := _numpy_random()):
            numpy_random.seed(seed)
        yield
    finally:
        before.restore()
