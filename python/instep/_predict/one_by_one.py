"""`predict_windows` under `instep run`: each volume is a call that can be repeated."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from instep._comm.communicator import Communicator
from instep._job import surviving
from instep._job.lookup import Group, communicator_of
from instep._job.member import Member
from instep._loading import sampling
from instep._predict.window_run import NAME
from instep._support import checks


class Start(NamedTuple):
    """Where a part of the volumes begins among all, so that it has the same random draws."""

    seed: int
    volume: int
    batch: int


Predict = Callable[[Communicator, int, Start], tuple[list[tuple[int, Any]], int]]
"""From the root and a volume's start, to what the root gets and the volume's batches."""


def one_by_one(
    member: Member, volumes: Any, root: Any, group: Group, predict: Predict
) -> Iterator[tuple[int, Any]]:
    """A new root gets all volumes again, since what the last one made of them may be lost."""

    def draw() -> int:
        with (comm := communicator_of(group)).agree(NAME) as call:
            call.terms.update(volumes=sampling.length_of(volumes, "volumes"))
            call.terms["root"] = checks.integer("root", root, 0)
            call.count = sampling.drawn_seed(comm)
        return call.count

    def root_now() -> tuple[int, str]:
        rank = min(root, len(member.view.members) - 1)
        return rank, member.view.members[rank]

    def attempt(start: Start, is_leaving: bool = False) -> tuple[list[tuple[int, Any]], int] | None:
        with (comm := communicator_of(group)).agree(NAME) as ends:
            ends.flag = is_leaving or start.volume == len(volumes)
        if ends.flag:
            return None
        found, batches = predict(comm, root_now()[0], start)
        return found, comm.broadcast(NAME, batches)

    def results(first: Start) -> Iterator[tuple[int, Any]]:
        start, holder = first, root_now()[1]
        while True:
            outcome = surviving.call(lambda: attempt(start))  # noqa: B023 (it is called at once)
            if holder != (holder := root_now()[1]):
                start = first
                continue
            if outcome is None:
                return
            found, batches = outcome
            start = Start(start.seed, start.volume + 1, start.batch + batches)
            try:
                while found:
                    yield start.volume - 1, found.pop()[1]
            except GeneratorExit:  # Only the root has a loop body, so it takes the others along.
                surviving.call(lambda: attempt(first, is_leaving=True))
                raise

    seed = surviving.recorded(draw)
    return iter(()) if member.is_replaying else results(Start(seed, 0, 0))
