"""Where all ranks' embeddings meet, and the head's graph begins."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from instep._comm.mismatch import require_alike
from instep._ops.row_plan import OwnRows, RowPlan, staged
from instep._torch import pytree
from instep._torch.pytree import Path
from instep._train.encoder_passes import OnBatches, OnStep
from instep._train.encoding import NAME, Outputs, Rows


class Junction:
    """Making one is collective, and gathers the rows on `root`."""

    def __init__(
        self,
        passes: OnStep | OnBatches,
        everyone: Sequence[Outputs],
        root: int,
        expect: int | None,
        devices: Sequence[torch.device],
    ) -> None:
        comm, encoding = passes.work.share.comm, passes.encoding
        rows, ids = encoding.rows, encoding.ids
        given = {rank: list(each.offers) for rank, each in enumerate(everyone) if each.offers}
        if not given:
            raise ValueError(f"{NAME}() got no rows: every rank's batches are empty")
        require_alike(comm, NAME, {rank: _describe(paths) for rank, paths in given.items()})
        giver, paths = next(iter(given.items()))
        self._build: Any = encoding.build
        if root not in given:
            structure = self._build and self._build(dict.fromkeys(paths, 0))
            self._build = pytree.flatten(comm.broadcast(NAME, structure, giver))[1]
        self._plans: dict[Path, RowPlan] = {}
        for path in paths:
            own, offers = OwnRows(rows.get(path), ids), [x.offers.get(path) for x in everyone]
            dealt = passes.dealt(offers)
            self._plans[path] = RowPlan(comm, NAME, own, root, expect, devices, dealt)
        self._embeddings = {path: plan.gather(rows.get(path)) for path, plan in self._plans.items()}
        self._live = set().union(*(each.live for each in everyone))
        self._gradients: Rows = {}

    def take_embeddings(self) -> Any:
        """On the root. They are no leaves, so a head may change them."""
        anchors = {path: torch.empty(0, requires_grad=path in self._live) for path in self._plans}
        return self._build({path: _Join.apply(x, self, path) for path, x in anchors.items()})

    @property
    def reached(self) -> list[Path]:
        """On the root, the outputs that have a gradient."""
        return list(self._gradients)

    def send_back(self, reached: list[Path]) -> Rows:
        """Collective. The gradients of this rank's rows."""
        return {
            path: plan.send_back(self._gradients.pop(path, None))
            for path, plan in self._plans.items()
            if path in reached
        }


def _describe(paths: list[Path]) -> str:
    names = ", ".join(f"output{pytree.subscripts(path)}" for path in paths)
    return f"the encoder returned {names}"


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, junction: Junction, path: Path) -> Tensor:
        ctx.gradients, ctx.path = junction._gradients, path
        return junction._embeddings.pop(path)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        earlier = ctx.gradients.get(ctx.path)
        total = gradient.to_dense() if earlier is None else earlier + gradient
        ctx.gradients[ctx.path] = staged(total) if total.is_cpu else total
        return None, None, None
