"""What trainers look for in a DataLoader."""

import dataclasses
from collections.abc import Callable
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
