"""Federated learning without a server."""

from torch import Tensor, nn

from instep import _core
from instep._job.lookup import Group, communicator_of
from instep.federated._state import independent_state

_NAME = "Gossip"


class Gossip:
    """Averages the ranks' models by push-sum while they train. Making one copies rank 0's to all.

    A rank sends to the next one on a "ring", or to those 1, 2, 4, ... further on ("exponential").
    """

    def __init__(
        self, model: nn.Module, *, topology: str = "exponential", group: Group = None
    ) -> None:
        comm = self._comm = communicator_of(group)
        with comm.agree(_NAME, topology=topology):
            self._state = independent_state(model)
            if topology not in ("exponential", "ring"):
                raise ValueError(f'topology must be "exponential" or "ring", not {topology!r}')
        self._state.require_same(comm, _NAME)
        self._state.copy_from_root(comm, _NAME)
        hops = [1 << power for power in range((comm.size - 1).bit_length())]
        self._push_sum = _core.PushSum(
            comm.core,
            hops[:1] if topology == "ring" else hops,
            self._state.parameter_count,
            comm.new_tag(),
            comm.new_tag(),
        )
        self._push_sum.start_from(self._state.readable())

    @property
    def weight(self) -> float:
        """How much this rank's model counts now. With the shares in flight, the mean is 1."""
        return self._push_sum.weight()

    def step(self) -> None:
        """Passes a share of the model on, and mixes in those that have come. Local; never waits."""
        with self._state.writable() as tensors:
            if not self._push_sum.step(tensors):
                self._require_finite(tensors)

    def finish(self) -> None:
        """Waits for all ranks, and leaves the mean on each. Stepping may go on afterwards."""
        with self._comm.agree(f"{_NAME}.finish"):
            self._require_finite(self._state.readable())
        with self._state.writable() as tensors:
            self._push_sum.finish(tensors)

    def _require_finite(self, tensors: list[Tensor]) -> None:
        if (index := self._push_sum.find_diverged(tensors)) is not None:
            name = self._state.layout[index].name
            raise ValueError(f"{name!r} holds NaN or infinity, which was not passed on")
