"""A data loader for training whose global batches do not depend on the number of ranks."""

import dataclasses
import math
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from instep._data import loader_state, sampling
from instep._data.batches import SamplerOrder, Steps, checksum, spread_keys
from instep._job.lookup import Group, communicator_of, position
from instep._support import checks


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
    """A data loader for training, whose global batches are the same on any number of ranks.

    It yields `(batch, weight)`: this rank's part of each global batch, and a factor. Multiply a
    mean of per-sample losses by `weight`, and DDP's average is one process's gradient. All ranks
    take the same number of steps; one whose part is empty gets two samples with the weight 0.

    Making one is collective; iterating it is local.

    Args:
        dataset: A map-style dataset, of the same length on all ranks.
        global_batch_size: The samples of one step, over all ranks.
        shuffle: Whether each epoch has another order, which depends on `seed` and the epoch.
        seed: The same on all ranks.
        drop_last: Whether to leave out a last global batch that is short.
        sampler: Instead of `shuffle`, the global order: a list of indices or a torch Sampler. That
            is drawn once an epoch, with torch's and Python's generators seeded alike on all ranks.
        keys: `keys[i]` is any hashable value; samples with equal keys stay on one rank. The
            batches then depend on the number of ranks.
        group: A torch process group; by default all ranks.
        **data_loader_args: For torch's DataLoader, such as `num_workers` and `collate_fn`.

    Attributes:
        dataset, global_batch_size: As given.

    Raises:
        TypeError, ValueError: An argument is wrong. The other ranks get instep.RemoteError.
        instep.MismatchError: The ranks differ in length, settings, sampler or keys.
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
            self.global_batch_size = checks.integer("global_batch_size", global_batch_size, 1)
            self._seed = checks.integer("seed", seed)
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
        """Makes the next pass that of `epoch`, an integer from 0 on. Local.

        Naming the present epoch keeps a loaded position. Without this call, the epoch advances
        whenever a pass is exhausted.
        """
        if (epoch := checks.integer("epoch", epoch, 0)) != self._epoch:
            self._begin(epoch)

    def __len__(self) -> int:
        """The steps of a whole pass, which are the same on all ranks. Local."""
        return self._count_steps(len(self.dataset if self._sampler is None else self._order()))

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        """One pass, from the epoch's start or a loaded position. Local.

        Raises:
            ValueError: A loaded position does not fit the dataset's length or the sampler's order.
        """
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

        Use it in place of the step's weight, for a loss that is no mean over samples.

        Args:
            loss_sum: The sum of this rank's losses in this step.
            count: What that sum is over, such as its tokens or class weights: one number.

        Returns:
            The loss to call backward() on. It is 0 in a step of weight 0, or if all counts are 0.

        Raises:
            TypeError, ValueError: An argument is wrong. The other ranks get instep.RemoteError.
        """
        comm = communicator_of(self._group)
        counts = self._latest.weight > 0
        totals = torch.zeros(2, dtype=torch.float64, device="cpu")
        with comm.agree("Loader.mean"):
            checks.instance("loss_sum", loss_sum, Tensor, "a tensor")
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
        """The epoch and the batches that it has yielded, as a dict for torch.save. Local.

        It is alike on all ranks, and carries a checksum, so it cannot be edited.
        """
        latest = self._latest
        generator = self._sampler.generator_state(self._epoch) if self._sampler else None
        return loader_state.LoaderState(
            self._settings(), self._epoch, latest.yielded, latest.order, latest.legs, generator
        ).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on where `state` was taken, on any number of ranks. Local.

        Args:
            state: What `state_dict` returned.

        Raises:
            ValueError: `state` is damaged or of a newer instep; or it has another `seed` or
                `shuffle`, or in mid-pass any other setting. The loader is then unchanged.
        """
        saved = loader_state.from_dict(state)
        for name, value in self._settings().items():
            was = saved.settings.get(name)
            if was != value and (saved.batches or name in ("seed", "shuffle")):
                raise ValueError(f"the state was saved with {name}={was}, but here it is {value}")
        if self._sampler:
            try:
                self._sampler.restore(saved.generator)
            except RuntimeError as error:
                raise ValueError(f"the Loader state's generator is damaged: {error}") from None
        self._epoch = saved.epoch
        self._start = self._latest = _Pass(saved.batches, saved.legs, saved.order)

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
        if start.yielded > (steps := self._count_steps(len(order))):
            raise ValueError(
                f"the Loader state is damaged: it is at batch {start.yielded} of a pass of {steps}"
            )
        if self._keys is not None:
            if not current.legs or current.legs[-1][1] != size:
                current.legs.append((start.yielded, size))
            keys = sampling.key_numbers(self._keys, len(self.dataset))
            order, ranks = spread_keys(order, keys, self.global_batch_size, current.legs)
        return Steps(order, ranks, self.global_batch_size, rank, size), current


def _checked_count(count: Any) -> float:
    if hasattr(count, "__float__") and math.prod(getattr(count, "shape", ())) == 1:
        count = float(count.detach() if isinstance(count, Tensor) else count)  # True counts as 1.
    return checks.number("count", count)
