"""The global random generators: torch's on the CPU and on devices, NumPy's and Python's."""

import contextlib
import hashlib
import random
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal

import torch

Kind = Literal["gpu", "numpy"]

_WORD = (1 << 32) - 1
_GOLDEN = 0x9E3779B9  # 2^32 over the golden ratio, whose multiples spread most evenly.


def derive_seed(*parts: int | str) -> int:
    """32 bits, which every generator accepts. Stored runs depend on these values."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "little")


class Seeds:
    """A seed for each place in each epoch. Resumed runs depend on these values.

    torch's generator takes 32 bits, so hashes would repeat within an epoch of 100,000 samples.
    These do not before some 2^31 samples in all, since the epochs start far apart.
    """

    def __init__(self, seed: int, purpose: str, first_place: int = 0) -> None:
        self._first = derive_seed(seed, purpose) + first_place

    def at(self, epoch: int, place: int) -> int:
        bits = (self._first + epoch * _GOLDEN + place) & _WORD
        for _ in range(2):  # A permutation, which makes neighbours unlike.
            bits = ((bits ^ bits >> 16) * _GOLDEN) & _WORD
        return bits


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
        self._python = random.getstate()
        self._numpy = None
        if "numpy" not in without and (numpy_random := _numpy_random()):
            state = numpy_random.get_state(legacy=False)
            self._numpy = {**state, "state": _listed(state["state"])}  # Quicker to restore, too.

    def as_plain(self) -> dict[str, Any]:
        """In tensors, numbers and strings. The devices go by their order."""
        version, words, spare = self._python
        return {
            "cpu": self._cpu,
            "devices": [*self._devices.values()],
            "python": (version, list(words), spare),
            "numpy": self._numpy,
        }

    @staticmethod
    def of_plain(plain: dict[str, Any], devices: Iterable[torch.device]) -> "RandomState":
        state = RandomState()
        state._cpu, state._python = plain["cpu"], plain["python"]
        state._devices = dict(zip(devices, plain["devices"], strict=False))
        state._numpy = state._numpy and plain["numpy"]
        return state

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        version, words, spare = self._python
        random.setstate((version, tuple(words), spare))
        if self._numpy and _numpy_random():
            _numpy_random().set_state(self._numpy)


def _listed(values: dict[str, Any]) -> dict[str, Any]:
    return {key: each.tolist() if hasattr(each, "tolist") else each for key, each in values.items()}


def _gpu_generators(without: Collection[Kind] = ()) -> tuple[torch.Generator, ...]:
    has_gpus = "gpu" not in without and torch.cuda.is_initialized()
    return torch.cuda.default_generators if has_gpus else ()


def torch_generators() -> tuple[torch.Generator, ...]:
    return torch.default_generator, *_gpu_generators()


def seed_all(
    seed: int, devices: Iterable[torch.device] = (), *, without: Collection[Kind] = ()
) -> None:
    """With 32 bits. GPUs are always among the `devices`."""
    for generator in (torch.default_generator, *_gpu_generators(without)):
        generator.manual_seed(seed)
    for kind in {device.type for device in devices} - {"cpu", "cuda"}:
        torch.get_device_module(kind).manual_seed_all(seed)
    random.seed(seed)
    if "numpy" not in without and (numpy_random := _numpy_random()):
        numpy_random.seed(seed ^ _GOLDEN)  # With torch's seed it would draw torch's numbers.


@contextlib.contextmanager
def kept(devices: Iterable[torch.device] = (), *, without: Collection[Kind] = ()) -> Iterator[None]:
    """After the block the generators go on where they were."""
    on_gpus = (generator.device for generator in _gpu_generators(without))
    before = RandomState({*devices, *on_gpus}, without=without)
    try:
        yield
    finally:
        before.restore()


@contextlib.contextmanager
def seeded(seed: int, *, without: Collection[Kind] = ()) -> Iterator[None]:
    """Seeds the generators, with 32 bits, for the block.

    Those in `without` run on untouched.
    """
    with kept(without=without):
        seed_all(seed, without=without)
        yield
