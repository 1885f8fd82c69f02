"""The model that a prediction uses: alike on all ranks, and kept from communicating out of step."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from instep._comm.communicator import Communicator
from instep._model.buffers import copy_buffers_from
from instep._model.comparison import ROUNDING, require_same_values
from instep._model.ddp import without_ddp
from instep._predict.lockstep import lockstep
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
        self._fn, self._model, self._eval = fn, model, bool(eval)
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
        if self._model is not None and self._buffers:
            copy_buffers_from(comm, name, self._model, 0)

    @contextlib.contextmanager
    def predicting(self) -> Iterator[None]:
        """Eval mode and no gradients. DDP is silent, as ranks run different numbers of batches."""
        model = self._model if self._eval else None
        modes = {module: module.training for module in self._modules.values()}
        try:
            if model is not None:
                model.eval()
            with without_ddp(self._modules.values()), torch.no_grad(), rng.kept():
                yield
        finally:
            if model is not None:
                model.train(modes[model])  # An override of train() may have more to undo.
            for module, mode in modes.items():
                module.training = mode

    def run(self, seed: int, batch: Any) -> Any:
        """Within `predicting`."""
        rng.seed_all(seed)
        return self._fn(batch)

    def lockstep(self, comm: Communicator, name: str) -> contextlib.AbstractContextManager[None]:
        """Around runs of a sharded model, of which all ranks make the same number."""
        return lockstep(comm, name, self.sharded)
