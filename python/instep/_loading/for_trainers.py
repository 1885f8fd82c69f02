"""What trainers look for in a DataLoader."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from torch.utils.data import default_collate

DEFAULTS = {
    "batch_size": None,
    "collate_fn": default_collate,
    "generator": None,
    "multiprocessing_context": None,
    "num_workers": 0,
    "persistent_workers": False,
    "pin_memory": False,
    "prefetch_factor": None,
    "timeout": 0,
    "worker_init_fn": None,
}


@dataclasses.dataclass
class SamplerView:
    """What a trainer finds in place of a DataLoader's samplers."""

    name: str
    set_epoch: Callable[[int], None]

    def __iter__(self) -> NoReturn:
        raise TypeError(
            f"an instep.{self.name} cannot be rebuilt as a DataLoader, as Accelerate's "
            "prepare_data_loader and skip_first_batches do. Iterate it as it is: it is sharded "
            "already, and resumes by load_state_dict"
        )

    def __len__(self) -> NoReturn:
        self.__iter__()

    def __bool__(self) -> bool:
        return True


def _is_lightnings(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("lightning.", "pytorch_lightning."))


def asks_for_batch_size(frame: FrameType) -> bool:
    """Lightning's `log` iterates a batch until it finds a tensor, and weighs by its length."""
    return frame.f_code.co_name == "_extract_batch_size" and _is_lightnings(frame)


def read_ahead_of(frame: FrameType | None) -> Callable[[], int]:
    """Lightning holds a batch back from a loader without a length, to see the end coming."""
    while frame:
        if _is_lightnings(frame) and hasattr(
            reader := frame.f_locals.get("self"), "prefetch_batches"
        ):
            return functools.partial(_held_by, weakref.ref(reader))
        frame = frame.f_back
    return int


def _held_by(reader: Callable[[], object]) -> int:
    return len(getattr(reader(), "batches", ()))
