"""Client-level differential privacy: its settings, its randomness and its budget."""

import dataclasses
import functools
import hashlib
import importlib.util
import os

import torch
from torch import Tensor

from instep._support import checks

_DRAW_RANGE = 1 << 53
_NOISE_CHUNK = 1 << 20


@dataclasses.dataclass(frozen=True)
class Privacy:
    """Client-level differential privacy for `rounds` (McMahan et al., 2018).

    Each client is drawn with the probability `fraction`, and all count alike. The sum of their
    clipped changes gets Gaussian noise, and is divided by the expected number of clients.

    Making one is local. It raises TypeError or ValueError for a bad argument, and ImportError
    without the extra `instep[privacy]`.

    Attributes:
        clip: The largest Euclidean norm of a client's change; above 0.
        noise: The noise's standard deviation is noise * clip. With 0, epsilon is infinite.
        delta: That of the (epsilon, delta) guarantee; between 0 and 1.
        seed: Makes draws and noise repeat, for experiments: whoever knows it can remove the noise.
            By default they come from the system's entropy.
        accountant: "rdp", or "pld" for a tighter epsilon that takes longer to compute.
        reveal: Whether a `Round` shows what gets no noise, and so is not covered: its `clients`,
            `rejected`, `failed`, `weight`, `metrics` and `evaluate`. If not, each is a ValueError.

    Notes:
        - A round may draw nobody, and gets noise even so. A client with weight 0, NaN or an error
          adds nothing. SCAFFOLD, the robust means and any strategy with its own `collect` are a
          ValueError.
        - A client's change to a shared buffer or a frozen parameter is a ValueError.
        - Epsilon is that for adding or removing one client, and counts the rounds in a checkpoint
          too. Resuming with other settings, or without privacy, is a ValueError.
        - The `seed` of `rounds` plays no part in draws or noise. This one is not stored. Its noise
          depends on the round's number too, so a resumed run gets new noise, but two runs with one
          seed share theirs.
    """

    clip: float
    noise: float
    delta: float
    seed: int | None = dataclasses.field(default=None, repr=False)
    accountant: str = "rdp"
    reveal: bool = False

    def __post_init__(self) -> None:
        plain = {
            "clip": checks.number("clip", self.clip, positive=True),
            "noise": checks.number("noise", self.noise),
            "delta": checks.decay("delta", checks.number("delta", self.delta, positive=True)),
            "seed": None if self.seed is None else checks.integer("seed", self.seed),
            "accountant": checks.choice("accountant", self.accountant, ("rdp", "pld")),
            "reveal": checks.instance("reveal", self.reveal, bool, "True or False"),
        }
        vars(self).update(plain)
        if importlib.util.find_spec("dp_accounting") is None:
            raise ImportError("Privacy needs dp-accounting: pip install 'instep[privacy]'")


def _random_words(privacy: Privacy, count: int, *purpose: int | str) -> Tensor:
    """torch's generator will not do: its seeds have 32 bits, and its stream can be predicted."""
    size = count * torch.int64.itemsize
    if privacy.seed is None:
        random = os.urandom(size)
    else:
        random = hashlib.shake_128(repr((privacy.seed, *purpose)).encode()).digest(size)
    return torch.frombuffer(bytearray(random), dtype=torch.int64)


def draw(privacy: Privacy, round: int, clients: int, fraction: float) -> list[int]:
    numbers = _random_words(privacy, clients, round, "draw") & _DRAW_RANGE - 1
    return (numbers < int(fraction * _DRAW_RANGE)).nonzero().flatten().tolist()


def add_noise(privacy: Privacy, round: int, vector: Tensor) -> None:
    for index, first in enumerate(range(0, len(vector), _NOISE_CHUNK)):
        part = vector[first : first + _NOISE_CHUNK]
        # Uniform between -1/2 and 1/2. Each tail comes from the numbers near 0, which a float64
        # holds exactly, so that both reach 9 standard deviations.
        uniform = (
            _random_words(privacy, len(part), round, "noise", index).double() + 0.5
        ) / 2.0**64
        normal = torch.special.ndtri(uniform.abs()).copysign_(uniform)
        part.add_(normal, alpha=privacy.noise * privacy.clip)


@functools.lru_cache(16)
def epsilon(accountant: str, noise: float, delta: float, fraction: float, rounds: int) -> float:
    import dp_accounting as dp

    ledger = dp.rdp.RdpAccountant() if accountant == "rdp" else dp.pld.PLDAccountant()
    ledger.compose(dp.PoissonSampledDpEvent(fraction, dp.GaussianDpEvent(noise)), rounds)
    return float(ledger.get_epsilon(delta))
