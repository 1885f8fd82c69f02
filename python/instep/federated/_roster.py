"""Which rank runs which client, and where each client's stored state lies."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from instep import _core
from instep._comm.communicator import Communicator
from instep.federated._checkpoint import Checkpoint
from instep.federated._files import STATE


class Roster:
    """A client's state lies on the rank that last ran it. All ranks call each method alike."""

    def __init__(self, comm: Communicator, call: str, simulated: bool) -> None:
        self._comm, self._call, self._simulated = comm, call, simulated
        self._holders: dict[int, int] = {}
        self.stored: dict[int, bytes] = {}
        """Of the clients whose state lies here."""

    def place(self, clients: Sequence[int], pinned: Collection[int] = ()) -> dict[int, int]:
        """The ranks of those `clients` that have a state or are `pinned`; their states go there.

        Those cannot wait for a rank to come free, since the rank that has their data may be busy.
        """
        if not self._simulated:
            return {client: client for client in clients}
        places = self._evenly([each for each in clients if each in self._holders or each in pinned])
        moves = {id: rank for id, rank in places.items() if self._holders.get(id, rank) != rank}
        if moves:
            outgoing: list[dict[int, bytes]] = [{} for _ in range(self._comm.size)]
            for client in moves.keys() & self.stored.keys():
                outgoing[moves[client]][client] = self.stored.pop(client)
            for incoming in self._comm.all_to_all(self._call, outgoing):
                self.stored.update(incoming)
            self._holders.update(moves)
        return places

    def _evenly(self, clients: list[int]) -> dict[int, int]:
        """A client stays where it is, as long as that rank has no more than its share."""
        share, loads, places = -(-len(clients) // self._comm.size), [0] * self._comm.size, {}
        for client in sorted(clients, key=lambda each: each not in self._holders):
            rank = self._holders.get(client)
            if rank is None or loads[rank] == share:
                rank = loads.index(min(loads))
            places[client] = rank
            loads[rank] += 1
        return places

    def deal(
        self, clients: Sequence[int], places: dict[int, int]
    ) -> contextlib.AbstractContextManager[Iterator[int]]:
        """This rank's placed clients, and then the others as it comes free."""
        own = [client for client, rank in places.items() if rank == self._comm.rank]
        if not (free := [client for client in clients if client not in places]):
            return contextlib.nullcontext(iter(own))
        return _taking(own, free, _core.WorkQueue(self._comm.core, len(free), 0, f"{self._call}()"))

    def commit(self, own: dict[int, bytes], holders: dict[int, int]) -> None:
        """Takes new states, of which `holders` lists all ranks'."""
        self.stored.update(own)
        self._holders.update(holders)

    def save(self, clients: Iterable[int], checkpoint: Checkpoint | None) -> None:
        """Rank 0 has the `checkpoint`."""
        for wave in self._waves(clients):
            arrived = self._comm.gather(self._call, self.stored.get(wave[self._comm.rank]))
            with self._comm.agree(self._call):
                for client, stored in zip(wave, arrived or (), strict=bool(arrived)):
                    if checkpoint and stored:
                        checkpoint.clients.write((STATE, client), stored)

    def load(self, clients: Iterable[int], checkpoint: Checkpoint | None) -> None:
        """Gives client c's state to rank c % size. Rank 0 has the `checkpoint`."""
        self._holders = {client: client % self._comm.size for client in clients}
        for wave in self._waves(self._holders):
            with self._comm.agree(self._call):
                outgoing = [checkpoint.read((STATE, each)) for each in wave] if checkpoint else []
            if stored := self._comm.move(self._call, "scatter", 0, outgoing)[0]:
                self.stored[wave[self._comm.rank]] = stored

    def _waves(self, clients: Iterable[int]) -> Iterator[tuple[int, ...]]:
        """One client of each rank at a time, or -1, so that rank 0 never holds all states."""
        by_rank: list[list[int]] = [[] for _ in range(self._comm.size)]
        for client in clients:
            by_rank[self._holders[client]].append(client)
        return itertools.zip_longest(*by_rank, fillvalue=-1)


@contextlib.contextmanager
def _taking(own: list[int], free: list[int], queue: _core.WorkQueue) -> Iterator[Iterator[int]]:
    try:
        yield itertools.chain(own, (free[index] for index in iter(queue.next, None)))
    except Exception:
        queue.cancel()
        raise
