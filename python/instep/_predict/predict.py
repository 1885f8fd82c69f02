"""Runs a function over a dataset on all ranks, each sample once."""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from instep._comm.communicator import Communicator
from instep._comm.progress import Progress
from instep._comm.watch import Watch
from instep._data import fetching, sampling
from instep._data.same_data import SameData
from instep._data.same_model import ROUNDING, require_same_values
from instep._job.lookup import Group, communicator_of
from instep._predict import outputs
from instep._support import checks, rng
from instep._torch import objects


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

    Each call draws one seed from rank 0's generator. A sample's random draws depend on that and on
    its index; those of `fn`, on the batch's first index.

    Args:
        fn: Called on each batch, without gradients. It returns a tensor, an array, a list with an
            item per sample, or a dict or tuple of those. It makes no collective calls.
        dataset: A dataset with a length, the same on every rank.
        batch_size: The most samples in one call of `fn`.
        model: The module that `fn` calls; a module passed as `fn` is its own. It gets rank 0's
            buffers, and a DDP wrapper in it does not communicate.
        root: The rank of `group` that gets the outputs, or None for all.
        eval: Whether `model` runs in eval mode. Its mode is restored afterwards.
        progress: Whether to show a bar on a terminal.
        group: A torch process group; by default all ranks.
        **data_loader_args: For torch's DataLoader, such as `num_workers` or `collate_fn`.

    Returns:
        On `root` the outputs in dataset order, with the structure of `fn`'s, in CPU memory. None
        on the other ranks.

    Raises:
        TypeError, ValueError: An argument or an output is bad; or, on every rank, the outputs
            differ in dtype or trailing shape.
        RemoteError: Another rank had such an error or too little memory, or its `fn` or dataset
            raised. The ranks stop early, and the group stays usable.
        MismatchError: The ranks differ in their data, `root`, `eval`, or the model's weights.
    """
    comm = communicator_of(group)
    with comm.agree("predict") as call:
        call.terms["root"] = root = None if root is None else comm.check_root(root)
    batches: list[Any] = []
    first_with_layout: dict[str, int] = {}

    def keep(ids: Tensor, output: Any) -> None:
        batches.append(outputs.kept(output, len(ids)))
        first_with_layout.setdefault(outputs.layout(batches[-1]), int(ids[0]))

    data_loader_args.update(batch_size=batch_size, model=model, eval=eval)
    predict_share(comm, "predict", fn, dataset, None, keep, progress=progress, **data_loader_args)
    _require_one_layout(comm.all_gather("predict", first_with_layout))
    if comm.size > 1:
        # Shares are consecutive runs of the dataset, so rank order is dataset order.
        operation = "all_gather" if root is None else "gather"
        with comm.agree("predict"):
            batches = [outputs.joined(batches)] if batches else []
        batches = list(itertools.chain(*comm.move("predict", operation, root or 0, [batches])))
    with comm.agree("predict"):
        whole = outputs.joined(batches) if batches else torch.empty(0, device="cpu")
    return whole if root in (None, comm.rank) else None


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
        checks.function("fn", fn)
        if model is None and isinstance(fn, nn.Module):
            model = fn
        if model is not None:
            checks.instance("model", model, nn.Module, "a torch.nn.Module")
        length = sampling.length_of(dataset)
        if indices is None:
            indices = torch.arange(length, device="cpu")
        share = sampling.even_share(indices, comm.rank, comm.size)
        batch_size = checks.integer("batch_size", batch_size, 1)
        batches = share.split(batch_size) if len(share) else ()
        own = ["shuffle", "sampler", "drop_last"]
        arguments = sampling.loader_arguments(name, data_loader_args, own)
        fetcher = fetching.Fetcher(dataset, arguments.get("collate_fn"), seed=0)
        requests = ((0, [(listed, listed)]) for listed in map(Tensor.tolist, batches))
        loader = fetching.data_loader(fetcher, requests, arguments)
        # Drawn, so that the program's own seed decides, and so that each call has other draws.
        generator = arguments.get("generator") or torch.default_generator
        drawn = torch.randint(1 << 32, (), generator=generator, device=generator.device)
        call.count = 0 if comm.rank else int(drawn)
        buffers = {} if model is None else dict(model.named_buffers())
        names = zlib.crc32(" ".join(buffers).encode())
        call.terms.update(samples=len(indices), model=model is not None, eval=bool(eval))
        call.terms.update(buffers=len(buffers), buffer_names=names)
    fetcher.seeds, seeds = rng.Seeds(call.count, "samples"), rng.Seeds(call.count, "model")
    fetching.seed_workers(loader, arguments, call.count, comm.rank)
    SameData(dataset, arguments).require(comm, name)
    if model is not None and not any(map(objects.is_fsdp, model.modules())):
        require_same_values(comm, name, model.named_parameters(), ROUNDING)
    if buffers and comm.size > 1:
        _adopt_buffers(comm, name, buffers)
    watch = Watch(comm, name)
    with (
        Progress(comm, name, len(indices), progress) as bar,
        comm.agree(name),
        watch,
        _predicting(model, eval),
        torch.no_grad(),
        rng.kept(),
    ):
        for ids, (batch,) in zip(batches, loader, strict=True):
            if watch.another_failed():
                break
            rng.seed_all(seeds.at(0, int(ids[0])))
            consume(ids, fn(batch.content))
            bar.advance(len(ids))


def _adopt_buffers(comm: Communicator, name: str, buffers: dict[str, Tensor]) -> None:
    leading = comm.broadcast(name, buffers)
    with comm.agree(name), torch.no_grad():
        for key, buffer in buffers.items() if comm.rank else ():
            value = leading[key].to(buffer.device)
            if (value.shape, value.dtype) != (buffer.shape, buffer.dtype):
                buffer.data = value
            elif buffer.layout != torch.strided or not torch.equal(buffer, value):
                buffer.copy_(value)  # Only if needed: a graph may have saved this buffer.


@contextlib.contextmanager
def _predicting(model: nn.Module | None, eval: bool) -> Iterator[None]:
    """Eval mode, and no communication by DDP, whose ranks will run different numbers of batches."""
    modules = [] if model is None else list(model.modules())
    saved = [(module, "training", module.training) for module in modules]
    for module in modules:
        if isinstance(module, DistributedDataParallel):
            for flag in ("require_forward_param_sync", "require_backward_grad_sync"):
                saved.append((module, flag, getattr(module, flag)))
                setattr(module, flag, False)
    try:
        if model is not None and eval:
            model.eval()
        yield
    finally:
        if model is not None and eval:
            model.train(saved[0][2])  # An override of train() may have more to undo than the flag.
        for module, flag, value in saved:
            setattr(module, flag, value)


def _require_one_layout(found: list[dict[str, int]]) -> None:
    first_with_layout: dict[str, int] = {}
    for layout, index in itertools.chain(*(each.items() for each in found)):
        first_with_layout.setdefault(layout, index)
    if len(first_with_layout) > 1:
        (one, at_one), (other, at_other), *_ = first_with_layout.items()
        raise ValueError(
            f"fn's outputs cannot be joined: it returned {one} for sample {at_one}, but {other} "
            f"for sample {at_other}. Return outputs of differing shapes as a list."
        )
