"""One loss over all ranks' embeddings, with one process's gradients."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import PackedSequence

from instep._comm.communicator import Communicator
from instep._comm.progress import Progress
from instep._comm.row_plan import RowPlan, check_expect, require_alike
from instep._job.lookup import Group, communicator_of
from instep._step.encoding import Encoding
from instep._step.gradients import NewGradients, backward, sum_over_ranks
from instep._step.snapshots import SavedBuffers, buffers_of, load_buffers
from instep._support import checks
from instep._torch.pytree import tree_map_only

_NAME = "global_step"


def global_step(
    encoder: nn.Module,
    batches: Iterable[Any] | None,
    head_loss: Callable[[Tensor], Any] | None,
    *,
    head: nn.Module | None = None,
    root: int = 0,
    recompute: bool = True,
    expect: int | None = None,
    progress: bool = False,
    group: Group = None,
) -> Any:
    """Backpropagates one loss over all ranks' embeddings. Collective.

    On every rank, `.grad` of `encoder` and `head` grows by what one process would have computed,
    and their buffers become the root's. Under torch.no_grad() it only evaluates.

    Args:
        encoder: A module, plain or in DDP, with the same weights on every rank. `encoder(inputs)`
            returns a tensor with a row for each id.
        batches: This rank's `(ids, inputs)` pairs, read once, or None. A repeated id counts once.
        head_loss: Runs on `root`, on all rows in id order, and returns a scalar tensor or
            `(scalar, extras)`.
        head: The module that `head_loss` uses, passed on every rank. Without it, its gradients and
            buffers stay on `root`.
        root: The rank of `group` that computes the loss.
        recompute: Holds one batch's activations at a time, at the price of a second forward pass.
        expect: N demands exactly the ids 0 to N - 1.
        progress: Whether to count the encoded batches on a terminal.
        group: A torch process group; by default all ranks.

    Returns:
        The loss as a float, or `(loss, extras)` with tensors detached and on the CPU.

    Raises:
        TypeError, ValueError: An argument, a batch or the loss is bad; or, on every rank, there
            are no rows or `expect` is not met.
        RemoteError: Another rank had such an error or too little memory, or its code raised.
            `.grad` and the buffers are as before, and the group stays usable.
        MismatchError: The ranks differ in an argument, or in a parameter's name, shape, dtype or
            `requires_grad`.
    """
    comm = communicator_of(group)
    with comm.agree(_NAME, recompute=bool(recompute), grad=torch.is_grad_enabled()) as call:
        call.terms["root"] = root = comm.check_root(root)
        call.terms["expect"] = expect = check_expect(expect)
        if comm.rank == root:
            checks.function("head_loss", head_loss)
        model = _as_one_model(encoder, head)
        outline = _outline(model)
        initial = SavedBuffers(model)
    _require_same_model(comm, outline)

    parameters = [each for each in model.parameters() if each.requires_grad]
    with NewGradients() as gradients, _without_ddp(model), _restored_on_failure(initial):
        gradients.watch(parameters)
        encoding = Encoding(model, gradients, recompute)
        with Progress(comm, _NAME, None, progress) as bar, comm.agree(_NAME) as encoded:
            share = encoding.forward(() if batches is None else batches, bar.advance)
            encoded.flag = encoding.requires_grad
        plan = RowPlan(comm, _NAME, share, root, expect, model.devices())
        if not plan.has_rows:
            raise ValueError(f"{_NAME}() got no rows: every rank's batches are empty")
        junction = _Junction(plan.gather(share.rows), encoded.flag)

        with comm.agree(_NAME) as scored:
            result = None
            if comm.rank == root and head_loss is not None:
                result = _run_head(head_loss, junction, gradients)
            scored.flag = junction.gradient is not None
        result = comm.broadcast(_NAME, result, root)
        if scored.flag:
            own_gradient = plan.pass_back(junction.gradient)
            del junction
            with comm.agree(_NAME):
                encoding.backward(own_gradient, initial)
        sum_over_ranks(comm, _NAME, group, parameters)
        _share_buffers(comm, model, root)
    return result


class _Model(nn.Module):
    """Lists a parameter once, even if the encoder and the head share it."""

    def __init__(self, encoder: nn.Module, head: nn.Module | None) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, inputs: Any) -> Any:
        return self.encoder(inputs)

    def devices(self) -> list[torch.device]:
        """Where the embeddings may lie, the likeliest first."""
        last_first = reversed([*self.encoder.parameters()])
        return [each.device for each in (*last_first, *self.parameters())]


def _as_one_model(encoder: Any, head: Any) -> _Model:
    checks.instance("encoder", encoder, nn.Module, "a torch.nn.Module")
    if head is not None:
        checks.instance("head", head, nn.Module, "a torch.nn.Module")
    return _Model(encoder, head)


def _outline(model: _Model) -> dict[str, str]:
    outline = {"head": "None" if model.head is None else "given"}
    for name, each in model.named_parameters():
        kind = f"{str(each.dtype).removeprefix('torch.')}{list(each.shape)}"
        outline[name] = kind if each.requires_grad else f"frozen {kind}"
    return outline


def _require_same_model(comm: Communicator, outline: dict[str, str]) -> None:
    """The order counts too, since gradients are summed by position."""
    if comm.differing(_NAME, outline):
        lines = comm.all_gather(_NAME, [f"{name} is {kind}" for name, kind in outline.items()])
        for row in itertools.zip_longest(*lines, fillvalue="there is no further parameter"):
            require_alike(comm, _NAME, dict(enumerate(row)))


@contextlib.contextmanager
def _restored_on_failure(buffers: SavedBuffers) -> Iterator[None]:
    try:
        yield
    except BaseException:
        buffers.restore()
        raise


def _forward_locally(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids:
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        # A PackedSequence moves itself, and keeps its batch_sizes on the CPU.
        args, kwargs = tree_map_only(
            (Tensor, PackedSequence),
            lambda each: each.to(device),
            (args, kwargs),
            is_leaf=lambda each: isinstance(each, PackedSequence),
        )
    return wrapper.module(*args, **kwargs)


@contextlib.contextmanager
def _without_ddp(model: nn.Module) -> Iterator[None]:
    """Even under no_sync, a DDP wrapper's forward pass may communicate; so it is bypassed."""
    wrappers = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
    earlier = [vars(wrapper).get("forward") for wrapper in wrappers]
    for wrapper in wrappers:
        vars(wrapper)["forward"] = functools.partial(_forward_locally, wrapper)
    try:
        yield
    finally:
        for wrapper, forward in zip(wrappers, earlier, strict=True):
            del vars(wrapper)["forward"]
            if forward is not None:
                vars(wrapper)["forward"] = forward


class _Junction:
    """Where the head's graph begins. The embeddings are no leaf, so a head may change them."""

    def __init__(self, embeddings: Tensor, requires_grad: bool) -> None:
        self._embeddings = [embeddings]
        self._anchor = torch.empty(0, requires_grad=requires_grad)
        self.gradient: Tensor | None = None

    def take_embeddings(self) -> Any:
        return _Join.apply(self._anchor, self)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, junction: _Junction) -> Tensor:
        ctx.junction = junction
        return junction._embeddings.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        earlier = ctx.junction.gradient
        ctx.junction.gradient = gradient.to_dense() if earlier is None else earlier + gradient
        return None, None


def _run_head(head_loss: Callable[[Tensor], Any], junction: _Junction, new: NewGradients) -> Any:
    result = head_loss(junction.take_embeddings())
    has_extras = isinstance(result, (tuple, list)) and len(result) == 2
    loss = result[0] if has_extras else result
    if not isinstance(loss, Tensor):
        raise TypeError(
            f"head_loss must return a scalar tensor or (scalar, extras), not {type(loss).__name__}"
        )
    if loss.numel() != 1 or loss.is_complex():
        raise ValueError(
            f"head_loss must return a real scalar, not {loss.dtype} of shape {list(loss.shape)}"
        )
    if torch.is_grad_enabled():
        if not loss.requires_grad:
            raise ValueError(
                "the loss depends on nothing that requires grad. If that is meant, as in an "
                f"evaluation, call {_NAME}() under torch.no_grad()"
            )
        new.watch([loss])  # A head that was not passed as `head` must not change on failure either.
        backward([loss])
    value = float(loss.item())
    return (value, result[1]) if has_extras else value


def _share_buffers(comm: Communicator, model: nn.Module, root: int) -> None:
    buffers = comm.broadcast(_NAME, buffers_of(model), root)
    with comm.agree(_NAME):
        if comm.rank != root:
            load_buffers(model, buffers)
