"""Federated learning without a server."""

from torch import Tensor, nn

from instep import _core
from instep._job.lookup import Group, communicator_of
from instep._support import checks
from instep.federated._average import average_part
from instep.federated._frozen import frozen_on_all, match_root, unlike_on_some
from instep.federated._state import State, independent_state

_NAME = "Gossip"


class Gossip:
    """Averages the ranks' models by push-sum while they train, with no server and no waiting.

    Making one is collective, and copies rank 0's model to all. Call `step()` after each piece of
    training, and `finish()` at the end.

    Args:
        model: This rank's model, not wrapped in DDP.
        samples: How much this rank counts, however many steps it takes; above 0.
        topology: With "ring" a rank sends to the next one; with "exponential" to those 1, 2, 4 and
            so on further, in turn.
        group: A torch process group; by default all ranks.

    Raises:
        TypeError, ValueError: An argument is bad.
        RemoteError: Another rank had such an error, or too little memory. The group stays usable.
        MismatchError: The ranks differ in `topology`, or in the name, shape or dtype of a tensor.

    Notes:
        - The model advances at the pace of the slowest rank. Of a rank that is more than about ten
          steps ahead, each step counts only in part. Once a rank is in `finish()`, one with k times
          its samples may take k times its steps; one that took no step holds nobody back.
        - A step sends up to half of the rank's weight with its model. Frozen parameters are not
          sent; `finish()` averages those that a rank has changed.
        - An edge carries one share at a time, and is skipped until its receiver has stepped. So a
          sleeping rank cuts a ring, while the exponential graph mixes around it.
        - A rank holds a float64 copy of the model, one more for each neighbour, and the shares on
          their way out.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        samples: float = 1,
        topology: str = "exponential",
        group: Group = None,
    ) -> None:
        comm = self._comm = communicator_of(group)
        with comm.agree(_NAME, topology=topology):
            whole = independent_state(model, summed=False)
            self._samples = checks.number("samples", samples, positive=True, most=2.0**63)
            checks.choice("topology", topology, ("exponential", "ring"))
        whole.require_same(comm, _NAME)
        frozen = frozen_on_all(comm, _NAME, model)
        with comm.agree(_NAME):
            self._frozen = State(model, frozen, summed=False)
            self._state = State(model, set(whole.names) - frozen)
        match_root(comm, _NAME, self._frozen)
        self._state.copy_from_root(comm, _NAME)
        hops = [1 << power for power in range((comm.size - 1).bit_length())]
        self._push_sum = _core.PushSum(
            comm.core,
            hops[:1] if topology == "ring" else hops,
            comm.all_gather(_NAME, self._samples),
            self._state.parameter_count,
            comm.new_tag(),
            comm.new_tag(),
            comm.new_tag(),
        )
        with comm.agree(_NAME):
            self._push_sum.start_from(self._state.readable())

    @property
    def weight(self) -> float:
        """How much this rank's model counts now; with the shares in flight, 1 on average. Local."""
        return self._push_sum.weight()

    def step(self) -> None:
        """Sends a share of the model on, and mixes in those that have come. Local; never waits.

        Raises:
            ValueError: The model holds NaN or a new infinity. Nothing is sent. Or a parameter that
                was frozen at the start requires a gradient now.
            PeerLostError: A rank is lost.
        """
        for name, parameter in self._frozen.named().items():
            if parameter.requires_grad:
                raise ValueError(
                    f"{name!r} was frozen when this Gossip was made, so it is not sent; call "
                    "finish() and make a new Gossip after unfreezing it"
                )
        with self._state.writable() as tensors:
            if not self._push_sum.step(tensors):
                self._require_finite(tensors)

    def finish(self) -> None:
        """Leaves the mean on every rank. Collective. Stepping may go on afterwards.

        Raises:
            ValueError: The model holds NaN or a new infinity.
            RemoteError: Another rank's does, or it has too little memory. The group stays usable.
        """
        name = f"{_NAME}.finish"
        self._push_sum.give_notice()
        with self._comm.agree(name):
            self._require_finite(self._state.readable())
        with self._state.writable_together(self._comm, name) as tensors:
            self._push_sum.finish(tensors)
        if changed := unlike_on_some(self._comm, name, self._frozen):
            average_part(self._comm, self._state.model, changed, self._samples)

    def _require_finite(self, tensors: list[Tensor]) -> None:
        if (index := self._push_sum.find_diverged(tensors)) is not None:
            name = self._state.layout[index].name
            raise ValueError(f"{name!r} holds NaN or infinity, which was not sent")
