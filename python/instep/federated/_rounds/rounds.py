"""Federated learning in step."""

import os
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from torch import nn

from instep._job.lookup import Group, communicator_of
from instep._job.surviving import restart_after_a_loss
from instep._support import checks
from instep.federated._client import Train
from instep.federated._remote import Remote, client_count
from instep.federated._replica import Replica
from instep.federated._rounds.plan import Plan
from instep.federated._rounds.privacy import Privacy
from instep.federated._rounds.round import Round
from instep.federated._rounds.runner import Runner
from instep.federated._rounds.turns import NAME
from instep.federated._strategies import FedAvg, Strategy
from instep.federated._unused import warned_if_unused


class Rounds:
    """The rounds that are still to do."""

    def __init__(self, runner: Runner, steps: Generator[Round, None, None]) -> None:
        self._runner, self._steps = runner, steps

    def __iter__(self) -> Iterator[Round]:
        return self

    def __next__(self) -> Round:
        return next(self._steps)

    def close(self) -> None:
        """Ends the run, and frees its checkpoint for other jobs. Local."""
        self._steps.close()
        self._runner.close()

    def evaluate(self, fn: Train | None = None, *, each: bool = False) -> dict[Any, Any]:
        """`Round.evaluate` of the last finished round, which may be the checkpoint's."""
        return self._runner.evaluate(self._runner.latest, fn, each)


def rounds(
    model: nn.Module,
    train: Train | Remote,
    *,
    rounds: int,
    clients: int | None = None,
    strategy: Strategy | None = None,
    fraction: float = 1.0,
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    local: Iterable[str] = (),
    privacy: Privacy | None = None,
    keep_going: bool = False,
    progress: bool = True,
    group: Group = None,
) -> Rounds:
    """Federated learning in rounds. The call, and each step of its iterator, are collective.

    In each round the chosen clients train the global model, and the strategy makes the next one
    from their weighted mean. Nothing is trained until you iterate.

    Args:
        model: Of the same architecture on all ranks; rank 0's values start the run. At each yield
            it is the new global model, and after an error the last one.
        train: `train(model, client)` trains on the data of `client.id`, with an optimiser that it
            makes itself. It returns the client's weight, such as its number of samples, or that
            and a dict of metrics. instep's calls act alone in it. Or an `instep.flower.Sites`.
        rounds: How many in all, those in the checkpoint included.
        clients: How many to simulate; any rank may then run any client. None makes each rank one.
        strategy: A `Strategy`; by default `FedAvg()`.
        fraction: The share of the clients that a round chooses; it takes at least one. With
            `privacy`, each client's probability.
        seed: Decides the choice of clients, and the random generators inside `train`.
        checkpoint: A folder in which rank 0 saves each round, and from which the same call resumes.
        local: `fnmatch` patterns of the parameters and buffers that each client keeps for itself.
        privacy: A `Privacy`, for client-level differential privacy.
        keep_going: Whether to leave out a client whose `train` raises or keeps giving NaN.
        progress: Whether to show a progress bar on a terminal.
        group: A torch process group; by default all ranks.

    Returns:
        An iterator of a `Round` for each round that is still to do. Its own `evaluate` is that of
        the last finished round, also if the checkpoint has left none to do.

    Raises:
        TypeError, ValueError: An argument is wrong, or a round of all clients has no usable update.
        ValueError: A client has left NaN in three turns in a row, unless the strategy is robust.
        ValueError: On rank 0, the checkpoint is damaged, or of another run or a newer instep.
        OSError: On rank 0, the checkpoint cannot be read or written; the last one stays.
        instep.Error: On rank 0, another job uses the checkpoint.
        instep.RemoteError: Another rank raised one of those, or its `train` raised.
        instep.MismatchError: The ranks differ in their arguments or models.

    Notes:
        - Each call of `train` starts without gradients, in the mode that the model had at this
          call. Afterwards the tensors, hooks, modes, submodules and attributes are put back, but
          not a move to another device, nor changes inside other objects, such as a configuration.
          What the loop's body writes into the model is discarded too.
        - The global generators are seeded for each turn, and so are the generator objects that the
          model or `train` holds at this call.
        - Clients with state, local tensors or a strategy's instructions are divided equally among
          the ranks in advance. Local tensors start from rank 0's values, which the yielded model
          keeps. A tied one matches by any name, and a pattern that matches nothing is a ValueError.
        - Each rank keeps a CPU copy of the frozen parameters, and compares it after each turn. One
          that a client changes is shared from then on: the round is trained again, and vectors in
          `strategy.state` gain zeros.
        - A client of weight 0 is left out, and keeps its new state. A rejected or failed one keeps
          its old. A round without a usable update changes nothing and warns, unless it drew all
          clients.
        - On resuming, another `clients`, `fraction`, `seed`, `local`, `privacy`, strategy, setting
          of the strategy, architecture or frozen base is a ValueError. To change a setting on
          purpose, assign it after this call. Only rank 0 needs to see the folder, and a new call
          in the same process takes it over.
        - Sums are float64, and CUDA models go through the CPU. Buffers are averaged, never
          optimised, and tied tensors count once. Integers round to the nearest, and with n clients
          a round may lose bits above 2^50 / n. Sparse and sharded tensors, 8-bit floats that are
          not frozen, and a DDP wrapper are refused. What rounding cuts off a 16-bit float is
          carried into the next round.
    """
    restart_after_a_loss()
    comm = communicator_of(group)
    with comm.agree(NAME) as call:
        replica = Replica(model, local, checkpoint is not None)
        if not isinstance(strategy, Strategy | None):
            raise TypeError(f"strategy must be a Strategy such as FedAdam(), not {strategy!r}")
        if privacy is not None:
            checks.instance("privacy", privacy, Privacy, "a Privacy")
        plan = Plan(
            rounds=checks.integer("rounds", rounds, 0),
            clients=checks.integer("clients", client_count(comm, train, clients), 1),
            simulated=clients is not None,
            at_sites=isinstance(train, Remote),
            strategy=FedAvg() if strategy is None else strategy,
            fraction=checks.number("fraction", fraction, positive=True, most=1),
            seed=checks.integer("seed", seed),
            local=replica.local.names,
            privacy=privacy,
            keep_going=bool(keep_going),
            folder=None if checkpoint is None else checks.folder("checkpoint", checkpoint),
        )
        runner = Runner(comm, replica, train, plan)
        call.terms.update(vars(plan), checkpoint=checkpoint is not None)
        del call.terms["folder"]  # Only rank 0 uses it.
    try:
        first = runner.start()
    except BaseException:
        runner.close()
        raise
    steps = runner.play(first, progress)
    return Rounds(runner, warned_if_unused(NAME, steps) if first < plan.rounds else steps)
