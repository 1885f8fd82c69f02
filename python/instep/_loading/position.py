"""Where a rank stands in a pass, and whether the others stand there too."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from instep._comm.communicator import Communicator
from instep._comm.mismatch import require_alike


@dataclasses.dataclass
class Pass:
    """How far one iteration has come."""

    counted: int = 0
    """The steps that are done. A state goes on from here."""
    segments: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """With keys: each batch from which the pass ran on another number of ranks, and that number."""
    order: int | None = None
    """The checksum of the pass's order, once it is known."""
    epoch: int = 0
    yielded: int = 0
    """The number of the step that comes next."""
    weight: float = 1.0
    running: bool = False
    is_trained: bool = False
    """Whether the loop has begun to train on a step."""
    is_checked: bool = False
    """Whether the ranks have compared it."""
    plans: dict[Any, Any] = dataclasses.field(default_factory=dict)
    """What the calls on its steps keep for the next ones."""
    read_ahead: Callable[[], int] = int
    """How many of its steps a trainer has taken, and not yet begun."""

    def note_training(self, *_: object) -> None:
        self.is_trained = True

    @contextlib.contextmanager
    def transaction(self, number: int) -> Iterator[None]:
        """Around a call that trains on a step, which counts only if the call succeeds."""
        done = self.counted if self.is_trained else 0
        self.counted, self.is_trained = min(self.counted, number), True
        yield
        self.counted = max(done, number + 1)


def require_same_pass(comm: Communicator, name: str, current: Pass, length: int | None) -> None:
    """Collective. `length` is the dataset's."""
    own = current.epoch, current.yielded, length, current.order
    if comm.differing(name, own):
        _explain(comm, name, comm.all_gather(name, own))


def _explain(comm: Communicator, name: str, everyone: list[tuple[Any, ...]]) -> None:
    """Ends the group with the first thing in which the ranks' passes differ."""
    places = {
        at: f"epoch {epoch}, step {step - 1}" for at, (epoch, step, *_) in enumerate(everyone)
    }
    hint = "A pass that only some ranks make, or cut short, moves them to another epoch."
    require_alike(comm, name, places, hint)
    require_alike(comm, name, {at: f"{each[2]} samples" for at, each in enumerate(everyone)})
    hint = "A sampler or stream that has a generator of its own needs the same seed on all ranks."
    orders = {at: f"an order with the checksum {each[3]}" for at, each in enumerate(everyone)}
    require_alike(comm, name, orders, hint)
