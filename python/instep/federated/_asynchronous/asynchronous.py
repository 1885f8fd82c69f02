"""Federated learning in which each client reports at its own time."""

import os
from collections.abc import Generator, Iterator

from torch import nn

from instep._job.lookup import Group, communicator_of
from instep._job.surviving import restart_after_a_loss
from instep._support import checks
from instep.federated._asynchronous.runner import Runner, Settings, Update
from instep.federated._asynchronous.server import NAME
from instep.federated._asynchronous.strategies import AsyncStrategy, FedAsync, FedBuff, Latest
from instep.federated._asynchronous.turns import AtSites, OnRanks
from instep.federated._client import Train, Trainer
from instep.federated._remote import Remote, client_count
from instep.federated._replica import Replica
from instep.federated._strategies import FedAvg, FedProx, Strategy
from instep.federated._unused import warned_if_unused


class Updates:
    """This rank's updates. Leaving a `for` loop over them ends the run, whoever else holds this."""

    def __init__(self, runner: Runner, steps: Generator[Update, None, None]) -> None:
        self._runner, self._steps = runner, steps

    def __iter__(self) -> Iterator[Update]:
        yield from self._steps

    def __next__(self) -> Update:
        return next(self._steps)

    def close(self) -> None:
        """Ends the run on all ranks, as leaving the loop does, and waits for them."""
        self._steps.close()

    @property
    def lost(self) -> list[int]:
        """The ranks that have died; after the loop, the same list on all others. Local."""
        return list(self._runner.lost)


def asynchronous(
    model: nn.Module,
    train: Train | Remote,
    *,
    updates: int,
    clients: int | None = None,
    strategy: FedAsync | FedBuff | Latest | FedProx | None = None,
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    keep_going: bool = False,
    progress: bool = True,
    group: Group = None,
) -> Updates:
    """Federated learning in which no rank waits for another's training. Collective.

    Rank 0 holds the global model, which starts as its own, and trains like the others. Every rank
    loops over the result. The run survives the death of any rank but 0.

    Args:
        model: This rank's model, not wrapped in DDP. After the loop it is the same on all ranks.
        train: `train(model, client)` trains the newest global model on the client's data. It
            returns its weight, or that and a dict of metrics. instep's calls act alone in it. Or an
            `instep.flower.Sites`, of which each trains all the time.
        updates: The run ends after this many of all ranks, those in the checkpoint included.
        clients: How many to simulate; client c runs on rank c % ranks. None makes each rank one.
        strategy: `FedBuff()`, `FedAsync()` or, by default, `Latest()`. `FedProx(mu)` stands for
            `Latest(mu=mu)`.
        seed: Decides the order of a rank's clients, and the random generators inside `train`.
        checkpoint: A folder in which rank 0 saves the run, and from which the same call resumes.
        keep_going: Whether to leave out a client whose `train` raises or keeps giving NaN.
        progress: Whether to show a bar on a terminal.
        group: A torch process group; by default all ranks.

    Returns:
        An iterator with an `Update` for each of this rank's updates; `model` is then the newest
        global model. Its `lost` lists the ranks that have died.

    Raises:
        TypeError, ValueError: An argument is bad; or, on every rank, no client's update is usable.
        ValueError: A client has left NaN in three turns in a row.
        ValueError, OSError, instep.Error: On rank 0, the checkpoint is unfit, as for `rounds`.
        RemoteError: Another rank raised one of those, had too little memory, or its `train` raised.
            The group stays usable.
        MismatchError: The ranks differ in their arguments or their models' tensors.

    Notes:
        - Rank 0 answers on a C++ thread, so its own training delays nobody. A rank's clients take
          turns, so a slow one delays the others there. A client that is stopped while it talks to
          rank 0 holds up all.
        - Updates beyond `updates` are dropped, and a part-filled buffer is applied at the end and
          in a checkpoint. One rank's `break` or exception ends the run for all.
        - Under `FedBuff` and `FedAsync`, rank 0 warns at the end of each client whose share of the
          updates is below 0.4 of its share of the weight, if at least 5 were due.
        - After a rank's death the run goes on without its clients, and the group's collective calls
          fail.
        - Rank 0 keeps a copy of each client's state. It saves as often as takes a tenth of its
          time, and when the run ends, also by an error.
        - If a client changes a frozen parameter, the turns in progress are trained again.
    """
    restart_after_a_loss()
    comm = communicator_of(group)
    with comm.agree(NAME) as call:
        on_server, on_clients = _both_sides(Latest() if strategy is None else strategy)
        is_default = strategy is None or isinstance(strategy, FedProx)
        settings = Settings(
            updates=checks.integer("updates", updates, 0),
            clients=checks.integer("clients", client_count(comm, train, clients), 1),
            strategy=on_server,
            former=FedBuff(mu=on_server.mu) if is_default else None,
            seed=checks.integer("seed", seed),
            at_sites=isinstance(train, Remote),
            keep_going=bool(keep_going),
            folder=None if checkpoint is None else checks.folder("checkpoint", checkpoint),
        )
        replica = Replica(model, (), checkpoint is not None)
        runner: Runner
        if isinstance(train, Remote):
            train._start(NAME, replica, on_clients, settings.clients, settings.keep_going)
            runner = AtSites(comm, replica, settings, train)
        else:
            trainer = Trainer(comm, replica, train, on_clients, settings.keep_going)
            runner = OnRanks(comm, replica, settings, trainer)
        call.terms.update(vars(settings), checkpoint=checkpoint is not None)
        del call.terms["folder"], call.terms["former"]  # Only rank 0 uses them.
    try:
        total = runner.start()
    except BaseException:
        runner.close()
        raise
    steps = runner.play(total, progress)
    return Updates(runner, warned_if_unused(NAME, steps) if total else steps)


def _both_sides(strategy: object) -> tuple[AsyncStrategy, Strategy]:
    """The server's rule, and what corrects the clients' gradients."""
    if isinstance(strategy, FedProx):
        return Latest(mu=strategy.mu), strategy
    if not isinstance(strategy, AsyncStrategy):
        raise TypeError(
            f"strategy must be FedAsync() or FedBuff(), Latest() or FedProx(), not {strategy!r}"
        )
    return strategy, FedProx(strategy.mu) if strategy.mu else FedAvg()
