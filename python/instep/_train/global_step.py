"""One loss over all ranks' embeddings, with one process's gradients."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from instep._comm.progress import Progress
from instep._job.lookup import Group, communicator_of
from instep._model import layout
from instep._model.buffers import SavedBuffers, copy_buffers_from
from instep._model.comparison import ROUNDING, require_same_values
from instep._model.ddp import without_ddp
from instep._ops.row_plan import check_expect
from instep._support import checks
from instep._train import gradients
from instep._train.encoding import NAME, Encoding
from instep._train.junction import Junction
from instep._train.step import Step
from instep._train.step_encoding import StepEncoding


def global_step(
    encoder: nn.Module,
    batches: Iterable[Any] | None,
    head_loss: Callable[[Any], Any] | None,
    *,
    head: nn.Module | None = None,
    root: int = 0,
    recompute: bool = True,
    expect: int | None = None,
    progress: bool = False,
    scaler: "torch.amp.GradScaler | None" = None,
    group: Group = None,
) -> Any:
    """Backpropagates one loss over all ranks' embeddings. Collective.

    On every rank, `.grad` of `encoder` and `head` grows by what one process would have computed,
    and their buffers become the root's. Under torch.no_grad() it only evaluates.

    Args:
        encoder: A module, plain or in DDP, with the same weights on every rank. `encoder(inputs)`
            returns a tensor with a row for each id, or a tuple or dict of such.
        batches: This rank's `(ids, inputs)` pairs, read once, or None. A repeated id counts once.
            With a step of `Steps`, the bits do not depend on the number of ranks.
        head_loss: Runs on `root`, on all rows in id order and in the encoder's structure, and
            returns a scalar tensor or `(scalar, extras)`.
        head: The module that `head_loss` uses, passed on every rank. Without it, its gradients and
            buffers stay on `root`.
        root: The rank of `group` that computes the loss.
        recompute: Holds one batch's activations at a time, at the price of a second forward pass.
        expect: N demands exactly the ids 0 to N - 1.
        progress: Whether to count the encoded batches on a terminal.
        scaler: A GradScaler, by whose scale the gradient is multiplied.
        group: A torch process group; by default the step's, or else all ranks.

    Returns:
        The loss as a float, or `(loss, extras)` with tensors detached and on the CPU.

    Raises:
        TypeError, ValueError: An argument, a batch or the loss is bad, or the model has FSDP or
            SyncBatchNorm; or, on every rank, there are no rows or `expect` is not met.
        RemoteError: Another rank had such an error or too little memory, or its code raised.
            `.grad` and the buffers are as before, and the group stays usable.
        MismatchError: The ranks differ in an argument, in a parameter's name, shape, dtype or
            `requires_grad`, or in the encoder's weights.

    Notes:
        - On a step, the encoder gets each micro-batch with the random draws and buffers of
          `step.backward`, `head_loss` is seeded too, and the rows are in the order of
          `step.ids.unique()`.
        - Recomputing repeats each batch's autocast, buffers and global generators, so dropout is
          exact. Embeddings that still differ by over 5% of their norm are a ValueError; use
          `recompute=False` then.
        - An iterator's input tensors are copied, since it may reuse their memory. A list's are not,
          so pass a list if batches share a large tensor.
        - Beside one batch's activations, a rank holds its inputs, embeddings and their gradient,
          and glibc may keep one more batch's worth. The root holds all embeddings, which travel
          through CPU memory.
        - Buffers are sent at every step, so keep a large constant in a plain attribute. Except on a
          step, BatchNorm's statistics come from the root's batches.
        - `head_loss` may use the encoder's parameters. Frozen and unused ones keep `.grad` None,
          sparse gradients stay sparse, and `grad_dtype` is kept.
        - A DDP wrapper is bypassed, with its communication hooks, and gradient hooks run for each
          batch. DTensors and layers that communicate are not supported.
    """
    step = batches if isinstance(batches, Step) else None
    with step._transaction() if step else contextlib.nullcontext():
        group = step._group if step and group is None else group
        comm = communicator_of(group)
        with comm.agree(NAME, recompute=bool(recompute), grad=torch.is_grad_enabled()) as call:
            call.terms["root"] = root = comm.check_root(root)
            call.terms["expect"] = expect = check_expect(expect)
            call.terms.update(step=step is not None, scaler=scaler is not None)
            if comm.rank == root:
                checks.function("head_loss", head_loss)
            if step and communicator_of(step._group) is not comm:
                raise ValueError("the step was dealt to the ranks of another group")
            model = _as_one_model(encoder, head)
            if step or comm.size > 1:
                layout.refuse_communicating(NAME, model)
            outline = {"head": "None" if head is None else "given"}
            outline.update(layout.outline_of(model, in_full=step is not None))
            parameters: list[Tensor] = [each for each in model.parameters() if each.requires_grad]
            scale = gradients.check_scaler(scaler, parameters)
            initial = SavedBuffers(model)
        layout.require_same_outline(comm, NAME, outline)
        # The head runs on the root alone, so its other replicas do not matter.
        if step:
            step._compare(comm, NAME, encoder, scaler)
        else:
            require_same_values(comm, NAME, encoder.named_parameters(), ROUNDING)

        with (
            gradients.NewGradients() as new,
            without_ddp(model.modules()),
            _restored_on_failure(initial),
        ):
            new.watch(parameters)
            encoding = (
                StepEncoding(model, new, recompute, step._share(comm), parameters, root)
                if step
                else Encoding(model, new, recompute)
            )
            with Progress(comm, NAME, None, progress) as bar, comm.agree(NAME):
                rows, ids = encoding.forward(() if batches is None else batches, bar.advance)
            junction = Junction(comm, encoding, rows, ids, root, expect, model.devices())
            encoding.settle_buffers()

            with comm.agree(NAME):
                result = None
                if comm.rank == root and head_loss is not None:
                    with encoding.around_head():
                        result = _run_head(head_loss(junction.take_embeddings()), scale, new)
            result = comm.broadcast(NAME, result, root)
            if own_gradients := junction.send_back():
                with comm.agree(NAME):
                    encoding.backward(own_gradients, initial)
            encoding.sum_gradients(comm, parameters)
            copy_buffers_from(comm, NAME, model, root)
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


@contextlib.contextmanager
def _restored_on_failure(buffers: SavedBuffers) -> Iterator[None]:
    try:
        yield
    except BaseException:
        buffers.restore()
        raise


def _run_head(result: Any, scale: Callable[[Tensor], Tensor], new: gradients.NewGradients) -> Any:
    has_extras = isinstance(result, (tuple, list)) and len(result) == 2
    wanted = "a scalar tensor or (scalar, extras)"
    loss = gradients.check_loss("head_loss", wanted, result[0] if has_extras else result)
    if torch.is_grad_enabled():
        if not loss.requires_grad:
            raise gradients.nothing_to_train(NAME)
        new.watch([loss])  # A head that was not passed as `head` must not change on failure either.
        gradients.backward([scale(loss)])
    value = float(loss.item())
    return (value, result[1]) if has_extras else value
