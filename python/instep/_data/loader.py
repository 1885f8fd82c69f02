"""A data loader for training whose global batches do not depend on the number of ranks."""

import dataclasses
import math
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from instep._data import sampling
from instep._data.batches import SamplerOrder, Steps, checksum, spread_keys
from instep._job.lookup import Group, communicator_of, position

STATE_VERSION = 1


@dataclasses.dataclass
class _Pass:
    """How far one iteration has come."""

    yielded: int
    legs: list[tuple[int, int]]
    """With keys: each batch from which the pass ran on another number of ranks, and that number."""
    order: int | None = None
    """The checksum of the pass's order, once it is known."""
    weight: float = 1.0
    running: bool = False


class _Batches:
    """The DataLoader's batch sampler. It outlives a pass, as persistent workers do."""

    steps: Steps
    numbers: range

    def __iter__(self) -> Iterator[list[int]]:
        steps = self.steps
        return (steps.at(number).indices for number in self.numbers)


class Loader:
    """Yields `(batch, weight)`: this rank's part of each global batch, and its loss's weight.

    Making one is collective; iterating it is local. Other keyword arguments go to DataLoader.
    """

    _start: _Pass
    """Where every iteration of this epoch begins, so that a peek uses nothing up."""
    _latest: _Pass

    def __init__(
        self,
        dataset: Any,
        *,
        global_batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        sampler: Any = None,
        keys: Any = None,
        group: Group = None,
        **data_loader_args: Any,
    ) -> None:
        self.dataset = dataset
        self._group, self._keys = group, keys
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._batches = _Batches()
        self._begin(0)
        with communicator_of(group).agree("Loader") as call:
            length = sampling.length_of(dataset)
            self.global_batch_size = sampling.integer(global_batch_size, "global_batch_size", 1)
            self._seed = sampling.integer(seed, "seed")
            if shuffle and sampler is not None:
                raise ValueError("pass either shuffle=True or a sampler, not both")
            self._sampler = None if sampler is None else SamplerOrder(sampler, self._seed)
            self._arguments = sampling.loader_arguments("Loader", data_loader_args, ["batch_size"])
            self._make_data_loader()
            call.terms.update(length=length, **self._settings())
            if sampler is not None:
                call.terms["sampler"] = checksum(self._order())
            if keys is not None:
                call.terms["keys"] = checksum(sampling.key_numbers(keys, length))

    @property
    def epoch(self) -> int:
        """The number of the pass that is under way or comes next."""
        return self._epoch

    @property
    def sampler(self) -> types.SimpleNamespace:
        """For `loader.sampler.set_epoch(n)`. Lightning calls that, and never exhausts a pass."""
        return types.SimpleNamespace(set_epoch=self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that of `epoch`. Naming the present one keeps a loaded position."""
        if (epoch := sampling.integer(epoch, "epoch", 0)) != self._epoch:
            self._begin(epoch)

    def __len__(self) -> int:
        return self._count_steps(len(self.dataset if self._sampler is None else self._order()))

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        epoch, start, outer = self._epoch, self._start, self._latest
        steps, current = self._plan()
        numbers = range(start.yielded, self._count_steps(len(steps.order)))
        # Persistent workers hold the dataset as it was, and serve one pass at a time.
        if self._loaded_length != len(self.dataset) or outer.running:
            self._make_data_loader()
        self._batches.steps, self._batches.numbers = steps, numbers
        try:
            for number, batch in zip(numbers, self._data_loader, strict=True):
                current.yielded, current.weight = number + 1, steps.at(number).weight
                if self._start is start:
                    self._latest = current
                yield batch, current.weight
        finally:
            current.running = False
            if self._latest is current and outer.running and current.yielded == start.yielded + 1:
                self._latest = outer  # This was a peek from inside another pass.
        if self._start is start:
            self._begin(epoch + 1)

    def mean(self, loss_sum: Tensor, count: float | Tensor) -> Tensor:
        """This rank's `loss_sum` over all ranks' `count`, scaled for DDP's average. Collective.

        Use it in place of the step's weight. It is zero if no rank counted anything.
        """
        comm = communicator_of(self._group)
        counts = self._latest.weight > 0
        totals = torch.zeros(2, dtype=torch.float64, device="cpu")
        with comm.agree("Loader.mean"):
            if not isinstance(loss_sum, Tensor):
                raise TypeError(f"loss_sum must be a tensor, not {type(loss_sum).__name__}")
            learned = isinstance(count, Tensor) and count.requires_grad
            if counts:
                totals[0] = _checked_count(count)
                totals[1] = loss_sum.detach().sum().item() if learned else 0.0
        comm.core.all_reduce(totals, "sum", "Loader.mean()")
        total_count, total_loss = totals.tolist()
        if not counts or total_count == 0:  # Not times zero, which would keep a NaN.
            return torch.where(torch.zeros_like(loss_sum, dtype=torch.bool), loss_sum, 0.0)
        if learned and isinstance(count, Tensor):  # The quotient rule; the value stays.
            loss_sum = loss_sum - (count - count.detach()) * (total_loss / total_count)
        return loss_sum.mul(comm.size / total_count)

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the batches that it has yielded. Local, and alike on all ranks."""
        return {
            "version": STATE_VERSION,
            "settings": self._settings(),
            "epoch": self._epoch,
            "batches": self._latest.yielded,
            "order": self._latest.order,
            "legs": [list(leg) for leg in self._latest.legs],
            "generator": self._sampler and self._sampler.generator_state(self._epoch),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on where `state` was taken, on any number of ranks. Local."""
        if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
            raise ValueError("this is not the state_dict() of an instep.Loader")
        if state["version"] > STATE_VERSION:
            raise ValueError(
                f"the Loader state has version {state['version']}, but this instep reads only up "
                f"to {STATE_VERSION}; upgrade instep"
            )
        if missing := self.state_dict().keys() - state.keys():
            raise ValueError(f"the Loader state lacks {', '.join(sorted(missing))}")
        epoch = sampling.integer(state["epoch"], "the state's epoch", 0)
        batches = sampling.integer(state["batches"], "the state's batches", 0)
        for name, value in self._settings().items():
            saved = state["settings"].get(name)
            if saved != value and (batches or name in ("seed", "shuffle")):
                raise ValueError(f"the state was saved with {name}={saved}, but here it is {value}")
        if self._sampler:
            self._sampler.restore(state["generator"])
        self._begin(epoch)
        legs = [(first, size) for first, size in state["legs"]]
        self._start = self._latest = _Pass(batches, legs, state["order"])

    def _begin(self, epoch: int) -> None:
        self._epoch = epoch
        self._start = self._latest = _Pass(0, [])

    def _settings(self) -> dict[str, Any]:
        return {
            "global_batch_size": self.global_batch_size,
            "shuffle": self._shuffle,
            "seed": self._seed,
            "drop_last": self._drop_last,
            "keys": self._keys is not None,
        }

    def _make_data_loader(self) -> None:
        self._loaded_length = len(self.dataset)
        self._data_loader = DataLoader(self.dataset, batch_sampler=self._batches, **self._arguments)

    def _count_steps(self, samples: int) -> int:
        whole, rest = divmod(samples, self.global_batch_size)
        return whole + (rest > 0 and not self._drop_last)

    def _order(self) -> Tensor:
        if self._sampler is not None:
            return self._sampler.order(self._epoch, len(self.dataset))
        return sampling.order_of(len(self.dataset), self._shuffle, self._seed, self._epoch)

    def _plan(self) -> tuple[Steps, _Pass]:
        start, order, ranks = self._start, self._order(), None
        rank, size = position(self._group)
        current = _Pass(start.yielded, list(start.legs), checksum(order), running=True)
        if start.order not in (None, current.order):
            raise ValueError(
                f"cannot resume epoch {self._epoch} at batch {start.yielded}: the dataset's length "
                "or the sampler's order has changed since the state was saved"
            )
        if self._keys is not None:
            if not current.legs or current.legs[-1][1] != size:
                current.legs.append((start.yielded, size))
            keys = sampling.key_numbers(self._keys, len(self.dataset))
            order, ranks = spread_keys(order, keys, self.global_batch_size, current.legs)
        return Steps(order, ranks, self.global_batch_size, rank, size), current


def _checked_count(count: Any) -> float:
    if not hasattr(count, "__float__") or math.prod(getattr(count, "shape", ())) != 1:
        raise TypeError(f"count must be one number, not {count!r}")
    number = float(count.detach() if isinstance(count, Tensor) else count)
    if not 0 <= number < math.inf:
        raise ValueError(f"count must be finite and not negative, but is {number}")
    return number
