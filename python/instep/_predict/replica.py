"""The model that a prediction uses: alike on all ranks, and kept from communicating out of step."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from instep._comm.communicator import Communicator
from instep._model.comparison import ROUNDING, require_same_values
from instep._support import checks, rng
from instep._torch import objects


def drawn_seed(comm: Communicator, generator: torch.Generator | None = None) -> int:
    """For the count of an agreement, which makes it rank 0's.

    Drawn, so that the program's own seed decides, and so that each call has other draws.
    """
    generator = generator or torch.default_generator
    drawn = torch.randint(1 << 32, (), generator=generator, device=generator.device)
    return 0 if comm.rank else int(drawn)


class Replica:
    """Making one is local, and checks the arguments. The ranks must agree on its `terms`."""

    def __init__(self, fn: Any, model: nn.Module | None, eval: bool) -> None:
        checks.function("fn", fn)
        if model is None and isinstance(fn, nn.Module):
            model = fn
        if model is not None:
            checks.instance("model", model, nn.Module, "a torch.nn.Module")
        self._model, self._eval = model, bool(eval)
        self._modules = {} if model is None else dict(model.named_modules())
        self._buffers = {} if model is None else dict(model.named_buffers())
        self.sharded = {key: each for key, each in self._modules.items() if objects.is_fsdp(each)}
        self.terms = {
            "model": model is not None,
            "eval": self._eval,
            "buffers": len(self._buffers),
            "buffer_names": zlib.crc32(" ".join(self._buffers).encode()),
        }

    def align(self, comm: Communicator, name: str) -> None:
        """Collective. Compares the weights, and takes rank 0's buffers."""
        if self._model is not None and not self.sharded:
            require_same_values(comm, name, self._model.named_parameters(), ROUNDING)
        if self._buffers and comm.size > 1:
            leading = comm.broadcast(name, self._buffers)
            with comm.agree(name), torch.no_grad():
                for key, buffer in self._buffers.items() if comm.rank else ():
                    _adopt(buffer, leading[key].to(buffer.device))

    @contextlib.contextmanager
    def predicting(self) -> Iterator[None]:
        """Eval mode and no gradients. DDP is silent, as ranks run different numbers of batches."""
        model = self._model if self._eval else None
        saved = [(module, "training", module.training) for module in self._modules.values()]
        for module in self._modules.values():
            if isinstance(module, DistributedDataParallel):
                for flag in ("require_forward_param_sync", "require_backward_grad_sync"):
                    saved.append((module, flag, getattr(module, flag)))
                    setattr(module, flag, False)
        try:
            if model is not None:
                model.eval()
            with torch.no_grad(), rng.kept():
                yield
        finally:
            if model is not None:
                model.train(saved[0][2])  # An override of train() may have more to undo.
            for module, flag, value in saved:
                setattr(module, flag, value)


def _adopt(buffer: Tensor, value: Tensor) -> None:
    if (value.shape, value.dtype) != (buffer.shape, buffer.dtype):
        buffer.data = value
    elif buffer.layout != torch.strided or not torch.equal(buffer, value):
        buffer.copy_(value)  # Only if needed: a graph may have saved this buffer.
