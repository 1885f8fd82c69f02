"""Runs a function over a dataset on all ranks, each sample once."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from instep._comm.communicator import Communicator
from instep._comm.progress import Progress
from instep._comm.watch import Watch
from instep._job import surviving
from instep._job.lookup import Group, communicator_of
from instep._loading import fetching, sampling
from instep._loading.same_data import SameData
from instep._predict import outputs
from instep._predict.lists import Lists
from instep._predict.replica import Replica
from instep._support import checks, rng
from instep._torch import metadata, pytree

_NAME = "predict"


def predict(
    fn: Callable[[Any], Any],
    dataset: Any,
    *,
    batch_size: int,
    model: nn.Module | None = None,
    root: int | None = 0,
    eval: bool = True,
    progress: bool = True,
    group: Group = None,
    **data_loader_args: Any,
) -> Any:
    """Runs `fn` on each sample of a dataset once, spread over the ranks. Collective.

    The bits are the same on any number of ranks. Each call draws one seed from rank 0's generator.
    A sample's random draws depend on that and on its index; those of `fn`, on the batch's first
    index.

    Args:
        fn: Called on each batch, without gradients. It returns a tensor, an array, a list with an
            item per sample, or a dict, tuple or list of those. It makes no collective calls.
        dataset: A dataset with a length, the same on every rank.
        batch_size: The most samples in one call of `fn`.
        model: A module that `fn` calls; only needed if `fn` finds it in a roundabout way. All such
            modules get rank 0's buffers, and their DDP wrappers do not communicate. FSDP may have
            sharded them.
        root: The rank of `group` that gets the outputs, or None for all. Under `instep run` all
            get them, since a root could die with them.
        eval: Whether the modules that `fn` calls run in eval mode. Their modes are restored.
        progress: Whether to show a bar on a terminal.
        group: A torch process group; by default all ranks.
        **data_loader_args: For torch's DataLoader, such as `num_workers` or `collate_fn`.

    Returns:
        On `root` the outputs in dataset order, with the structure of `fn`'s, in CPU memory. None
        on the other ranks.

    Raises:
        TypeError, ValueError: An argument or an output is bad; or, on every rank, the outputs
            differ in dtype or trailing shape, or a list could be samples or heads.
        RemoteError: Another rank had such an error or too little memory, or its `fn` or dataset
            raised. The ranks stop early, and the group stays usable.
        MismatchError: The ranks differ in their data, `root`, `eval`, or the model's weights.

    Notes:
        - Each rank takes a consecutive run of whole batches. What `fn` changes in its modules'
          buffers and attributes is undone after each; a torchmetrics metric adds up on its rank.
        - Return ragged outputs as a list. An empty dataset gives an empty tensor. The root briefly
          holds all outputs twice.
        - A list is structure, such as a model's heads, if each item has a row for each sample and
          its length does not follow the batch's. One that could be either in all batches is a
          ValueError, except for one item in batches of 1. A tuple is always structure, unless it
          holds only strings.
        - MetaTensors keep each sample's metadata. If that cannot be told or collated, it is a
          ValueError. Other tensor subclasses with attributes become plain, except in a list.
        - With FSDP, a rank with fewer batches repeats the dataset's first and drops the output.
          `fn` must call the sharded modules in the same order on every rank.
    """
    data_loader_args.update(batch_size=batch_size, model=model, eval=eval, progress=progress)
    if not surviving.member():
        return _predict(fn, dataset, root, group, data_loader_args)
    if root is not None:
        checks.integer("root", root, 0)
    return surviving.recorded(lambda: _predict(fn, dataset, None, group, data_loader_args))


def _predict(fn: Any, dataset: Any, root: int | None, group: Group, options: dict[str, Any]) -> Any:
    comm = communicator_of(group)
    with comm.agree(_NAME) as call:
        call.terms["root"] = root = None if root is None else comm.check_root(root)
    kept: dict[int, Any] = {}  # Each batch's output, by its first index.
    lists = Lists()

    def keep(ids: Tensor, output: Any) -> None:
        lists.note(output, len(ids))
        kept[int(ids[0])] = outputs.own_copy(output)

    predict_share(comm, _NAME, fn, dataset, None, keep, **options)
    lists = Lists(comm.all_gather(_NAME, lists))
    lists.require_decided()
    return _gathered(comm, root, kept, lists.structure)


def _gathered(
    comm: Communicator, root: int | None, kept: dict[int, Any], structure: set[pytree.Path]
) -> Any:
    """Empties `kept`."""
    with comm.agree(_NAME):
        layouts = {outputs.layout(kept[index], structure): index for index in reversed(kept)}
    _require_one_layout(comm.all_gather(_NAME, layouts))
    with comm.agree(_NAME):
        batches = [outputs.joinable(kept.pop(index), structure) for index in list(kept)]
        if batches and comm.size > 1:
            batches = [outputs.joined(batches, structure)]
    if comm.size > 1:
        # Shares are consecutive runs of the dataset, so rank order is dataset order.
        operation = "all_gather" if root is None else "gather"
        batches = list(itertools.chain(*comm.move(_NAME, operation, root or 0, [batches])))
    with comm.agree(_NAME):
        whole = outputs.joined(batches, structure, whole=True) if batches else None
    if root not in (None, comm.rank):
        return None
    return whole if batches else torch.empty(0, device="cpu")


def predict_share(
    comm: Communicator,
    name: str,
    fn: Callable[[Any], Any],
    dataset: Any,
    indices: Tensor | None,
    consume: Callable[[Tensor, Any], object],
    /,
    *,
    batch_size: int,
    model: nn.Module | None = None,
    eval: bool = True,
    progress: bool = True,
    **data_loader_args: Any,
) -> None:
    """Calls `consume(ids, fn(batch))` for each batch of this rank's share of `indices`. Collective.

    `indices` is an int64 CPU tensor that is the same on all ranks, or None for the whole dataset;
    a share is a consecutive run of it, and may be empty. Outputs stay as `fn` returned them. An
    error in `consume` is shared like one in `fn`. `name` is the public call's.
    """
    with comm.agree(name) as call:
        replica = Replica(fn, model, eval)
        length = sampling.length_of(dataset)
        if indices is None:
            indices = torch.arange(length, device="cpu")
        batch_size = checks.integer("batch_size", batch_size, 1)
        batches = _batches_of(indices, comm.rank, comm.size, batch_size)
        counted = len(batches)
        if in_step := bool(replica.sharded) and comm.size > 1:
            # FSDP needs every rank for every batch. The first has the most.
            longest = len(_batches_of(indices, 0, comm.size, batch_size))
            batches = [*batches, *[indices[:batch_size]] * (longest - counted)]
            call.terms["batches"] = longest
        own = ["shuffle", "sampler", "drop_last"]
        arguments = sampling.loader_arguments(name, data_loader_args, own)
        fetcher = fetching.Fetcher(dataset, arguments.get("collate_fn") or metadata.collate, seed=0)
        requests = ((0, [(listed, listed)]) for listed in map(Tensor.tolist, batches))
        loader = fetching.data_loader(fetcher, requests, arguments)
        call.count = sampling.drawn_seed(comm, arguments.get("generator"))
        call.terms.update(samples=len(indices), **replica.terms)
    fetcher.seeds, seeds = rng.Seeds(call.count, "samples"), rng.Seeds(call.count, "model")
    fetching.seed_workers(loader, arguments, call.count, comm.rank)
    SameData(dataset, arguments).require(comm, name)
    replica.align(comm, name)
    watch = Watch(comm, name)
    with (
        Progress(comm, name, len(indices), progress) as bar,
        comm.agree(name),
        watch,
        replica.predicting(),
        replica.lockstep(comm, name) if in_step else contextlib.nullcontext(),
    ):
        for number, (ids, (batch,)) in enumerate(zip(batches, loader, strict=True)):
            if not in_step and watch.another_failed():
                break
            output = replica.run(seeds.at(0, int(ids[0])), batch.content)
            if number < counted:
                consume(ids, output)
                bar.advance(len(ids))
            del output


def share_of(indices: Tensor, rank: int, size: int, batch_size: int) -> Tensor:
    """A run of whole batches, which are cut alike on any number of ranks."""
    numbers = sampling.even_share(range(-(-len(indices) // batch_size)), rank, size)
    return indices[numbers.start * batch_size : numbers.stop * batch_size]


def _batches_of(indices: Tensor, rank: int, size: int, batch_size: int) -> Sequence[Tensor]:
    share = share_of(indices, rank, size, batch_size)
    return share.split(batch_size) if len(share) else ()


def _require_one_layout(found: list[dict[str, int]]) -> None:
    first_with_layout: dict[str, int] = {}
    for index, layout in sorted((at, key) for each in found for key, at in each.items()):
        first_with_layout.setdefault(layout, index)
    if len(first_with_layout) > 1:
        (one, at_one), (other, at_other), *_ = first_with_layout.items()
        raise ValueError(
            f"fn's outputs cannot be joined: it returned {one} for sample {at_one}, but {other} "
            f"for sample {at_other}. Return outputs of differing shapes as a list."
        )
