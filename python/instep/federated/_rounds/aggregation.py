"""How the models of a round's clients become one vector on rank 0."""

import math

from torch import Tensor

from instep import _core
from instep._comm.communicator import Communicator
from instep.federated._replica import Replica
from instep.federated._rounds.privacy import Privacy, add_noise
from instep.federated._rounds.robust import Krum, Median, TrimmedMean


class WeightedMean:
    """`reset` and `add` are local, and `finish` is collective."""

    holds_models = False

    def __init__(self, comm: Communicator, replica: Replica) -> None:
        self._comm, self._replica = comm, replica
        room = replica.shared.pooled(copies=2)
        self._sum, self._result = _core.ReproducibleSum(room), room[: replica.shared.length]

    def reset(self, clients: int) -> None:
        self._sum.reset(clients)

    def add(self, client: int, tensors: list[Tensor], weight: float) -> None:
        self._sum.add(tensors, weight)

    def finish(self, round: int, weights: dict[int, float]) -> Tensor | None:
        """`weights` are those of all ranks' usable clients. None leaves the model as it is."""
        return self._divided_by(math.fsum(weights.values())) if weights else None

    def _divided_by(self, divisor: float) -> Tensor:
        self._sum.finish(self._comm.core)
        return self._result.div_(divisor) if self._comm.rank == 0 else self._result


class PrivateMean(WeightedMean):
    """The buffers may not change. Without clients the noise still comes, or that would show."""

    def __init__(
        self, comm: Communicator, replica: Replica, privacy: Privacy, expected: float
    ) -> None:
        super().__init__(comm, replica)
        self._privacy, self._expected = privacy, expected

    def add(self, client: int, tensors: list[Tensor], weight: float) -> None:
        shared, current = self._replica.shared, self._replica.current
        self._sum.add_clipped(tensors[: shared.parameter_count], current, self._privacy.clip)
        if not (buffers := tensors[shared.parameter_count :]):
            return
        before = current[shared.parameter_length :]
        _core.read_flat(buffers, after := before.clone())
        if not before.equal(after):
            name = shared.name_at(shared.parameter_length + int((before != after).nonzero()[0]))
            raise ValueError(
                f"train changes the buffer {name!r}, which privacy cannot cover. List such buffers "
                "in local, or use GroupNorm in place of BatchNorm"
            )

    def finish(self, round: int, weights: dict[int, float]) -> Tensor:
        self._sum.finish(self._comm.core)
        with self._comm.agree("rounds"):
            if self._comm.rank == 0:
                parameters = self._result[: self._replica.shared.parameter_length]
                add_noise(self._privacy, round, parameters)
                self._result.div_(self._expected).add_(self._replica.current)
        return self._result


class RobustMean(WeightedMean):
    """A rank keeps the models that it has trained, in their own types, until the round ends."""

    holds_models = True

    def __init__(
        self, comm: Communicator, replica: Replica, rule: Median | TrimmedMean | Krum
    ) -> None:
        super().__init__(comm, replica)
        self._rule = rule
        self._models: dict[int, list[Tensor]] = {}

    def reset(self, clients: int) -> None:
        super().reset(clients)
        self._models = {}

    def add(self, client: int, tensors: list[Tensor], weight: float) -> None:
        self._models[client] = [tensor.detach().clone() for tensor in tensors]

    def finish(self, round: int, weights: dict[int, float]) -> Tensor | None:
        if not weights:
            return None
        own, self._models = self._models, {}
        core, rule, models = self._comm.core, self._rule, list(own.values())
        held = self._comm.all_gather("rounds", list(own))
        counts, clients = list(map(len, held)), [client for each in held for client in each]
        if not isinstance(rule, Krum):
            _core.trimmed_mean(core, models, counts, rule._cut(len(clients)), self._result)
            return self._result
        neighbours = rule._neighbours(len(clients))
        scores = _core.krum_scores(core, models, counts, len(self._result), neighbours)
        best = sorted(zip(scores, clients, strict=True))[: rule.keep]
        for _, client in best:
            if client in own:
                self._sum.add(own[client], 1)
        return self._divided_by(len(best))
