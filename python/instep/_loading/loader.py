"""A data loader for training whose global batches do not depend on the number of ranks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from instep._job.lookup import Group, communicator_of
from instep._loading import sampling
from instep._loading.batches import GlobalBatches
from instep._loading.passes import Passes
from instep._loading.position import Pass
from instep._loading.shares import EvenShares, KeyShares
from instep._ops import fillers
from instep._ops.fillers import Weight
from instep._support import checks
from instep._torch.objects import checksum

_LEFT_OUT = (
    "collate_fn has left out samples, or returned fewer rows than it got, so this weight would be "
    "wrong. Use loader.mean(loss_sum, count) in its place"
)


class Loader(Passes[EvenShares]):
    """A data loader for training, whose global batches are the same on any number of ranks.

    It yields `(batch, weight)`: this rank's part of each global batch, and a factor. Multiply a
    mean of per-sample losses by `weight`, and DDP's average is one process's gradient. All ranks
    take the same number of steps; one whose part is empty gets two samples with the weight 0. A
    sample's random draws depend only on `seed`, the epoch and its place in it.

    Making one is collective. Iterating it is local, until the loop makes a collective call: the
    ranks then compare their passes, once.

    Args:
        dataset: A map-style dataset or an IterableDataset, the same on all ranks.
        global_batch_size: The samples of one step, over all ranks.
        shuffle: Whether each epoch has another order, which depends on `seed` and the epoch.
        seed: Decides the order and all random draws. By default it is drawn from torch's generator,
            as a DataLoader's is; rank 0's counts, and a loaded state brings its own.
        drop_last: Whether to leave out a last global batch that is short.
        sampler: Instead of `shuffle`, the global order: a list of indices or a torch Sampler. That
            is drawn once an epoch, with the global generators seeded alike on all ranks.
        batch_sampler: Instead of the order and `global_batch_size`, the global batches, of any
            sizes. It is drawn as `sampler` is.
        keys: `keys[i]` is any hashable value; samples with equal keys stay on one rank. The
            batches then depend on the number of ranks.
        group: A torch process group; by default all ranks.
        **data_loader_args: For torch's DataLoader, such as `num_workers` and `collate_fn`.

    Attributes:
        dataset, global_batch_size: As given. So are DataLoader's, such as `num_workers`.

    Raises:
        TypeError, ValueError: An argument is wrong. The other ranks get instep.RemoteError.
        instep.MismatchError: The ranks differ in their data, settings, sampler or keys.

    Notes:
        - A stream is read whole by every rank, in at most one worker, so decode in `collate_fn`. A
          resume reads up to its position again. Its `set_epoch` is called if it has one, and
          `len()` needs its length.
        - The two samples of an empty part are fillers, from the same global batch. Calls that take
          `ids` drop them as repeats, except with `keys`. A row gather without `ids` or a `combine`
          that may count them is a ValueError.
        - A short batch goes to fewer ranks, so that none gets the single sample that BatchNorm1d
          refuses. That needs more than two samples a rank in a full batch, and no `keys`.
        - If `collate_fn` leaves out a sample, using `weight` on several ranks is a ValueError that
          names `mean`.
        - Before each sample, the global generators are seeded, and so are those that the dataset,
          its transforms and `collate_fn` hold, MONAI's and Albumentations' among them. That takes
          about 20 µs, and is left out for datasets that only store, such as tensors and lists.
          `collate_fn` goes on from the last sample's draws.
        - One rank may peek with `next(iter(loader))`, but not keep an iterator of its own across
          collective calls.
        - The ranks' data are compared by a sample of the dataset's attributes, and if those differ,
          by eight samples. A difference in a few samples, or only in the files' content, can pass.
        - A shuffled order takes 8 bytes a sample on each rank.
        - `accelerator.prepare` returns it as it is, so move its batches to the device yourself.
          Accelerate's `prepare_data_loader` and `skip_first_batches`, and Fabric's
          `setup_dataloaders`, end in a TypeError. A sampler that is itself a shard is a ValueError,
          unless all ranks of the group pass the same one.
    """

    __module__ = "instep"  # The name that pickles use.
    _name = "Loader"

    def __init__(
        self,
        dataset: Any,
        *,
        global_batch_size: int | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        sampler: Any = None,
        batch_sampler: Any = None,
        keys: Any = None,
        group: Group = None,
        **data_loader_args: Any,
    ) -> None:
        self._keys = keys
        order = global_batch_size, shuffle, seed, drop_last, sampler, batch_sampler
        self._set_up(dataset, *order, group, data_loader_args)

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        """One pass, from the epoch's start or a loaded position.

        Raises:
            ValueError: A loaded position does not fit the dataset's length or the sampler's order.
            instep.MismatchError: The ranks differ in their epoch, step, order or data.
        """
        for earlier, step in enumerate(self._pass()):
            if isinstance(step.batches, Exception):
                raise step.batches
            current, (content, unreadable, is_short) = step.of, step.batches[0]
            current.counted = step.number + 1
            flaw = _LEFT_OUT if (unreadable or is_short) and step.deal.size > 1 else None
            current.weight = Weight(step.deal.weight(step.span), current.note_training, flaw)
            with contextlib.ExitStack() as stack:
                stack.callback(fillers.end_pass)
                if not earlier:
                    stack.enter_context(register_optimizer_step_post_hook(current.note_training))
                yield content, current.weight

    def mean(
        self, loss_sum: Tensor, count: float | Tensor, *, weight: float | None = None
    ) -> Tensor:
        """This rank's `loss_sum` over all ranks' `count`, scaled for DDP's average. Collective.

        Use it in place of the step's weight, for a loss that is no mean over samples.

        Args:
            loss_sum: The sum of this rank's losses in this step.
            count: What that sum is over, such as its tokens or class weights: one number.
            weight: That of the step, in a loop that reads ahead; by default the latest step's.

        Returns:
            The loss to call backward() on. It is 0 in a step of weight 0, or if all counts are 0.

        Raises:
            TypeError, ValueError: An argument is wrong. The other ranks get instep.RemoteError.
        """
        comm = communicator_of(self._group)
        self._latest.note_training()
        totals = torch.zeros(2, dtype=torch.float64, device="cpu")
        with comm.agree("Loader.mean"):
            checks.instance("loss_sum", loss_sum, Tensor, "a tensor")
            weight = self._latest.weight if weight is None else weight
            counts = (weight if isinstance(weight, Weight) else checks.number("weight", weight)) > 0
            learned = isinstance(count, Tensor) and count.requires_grad
            if counts:
                totals[0] = checks.amount("count", count)
                totals[1] = loss_sum.detach().sum().item() if learned else 0.0
        comm.core.all_reduce(totals, "sum", "Loader.mean()")
        total_count, total_loss = totals.tolist()
        if not counts or total_count == 0:  # Not times zero, which would keep a NaN.
            return torch.where(torch.zeros_like(loss_sum, dtype=torch.bool), loss_sum, 0.0)
        if learned and isinstance(count, Tensor):  # The quotient rule; the value stays.
            loss_sum = loss_sum - (count - count.detach()) * (total_loss / total_count)
        return loss_sum.mul(comm.size / total_count)

    def _check_own_arguments(self) -> dict[str, Any]:
        if self._keys is None:
            return {}
        if self._is_stream() or self.global_batch_size is None:
            raise ValueError("keys would rearrange the batches of a stream or a batch_sampler")
        return {"keys": checksum(sampling.key_numbers(self._keys, len(self.dataset)))}

    def _deal(self, current: Pass, whole: GlobalBatches | None, rank: int, size: int) -> EvenShares:
        full = whole.largest() if whole else self.global_batch_size or 0
        if self._keys is None or whole is None:
            return EvenShares(rank, size, full)
        if not current.segments or current.segments[-1][1] != size:
            current.segments.append((current.yielded, size))
        keys = sampling.key_numbers(self._keys, len(self.dataset))
        in_order = keys if isinstance(whole.order, range) else keys[whole.order]
        return KeyShares(rank, size, full, in_order, current.segments)
