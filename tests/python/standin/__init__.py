"""A stand-in for GPUs and NCCL: the device "standin", and a backend of the same name.

It shows whether instep's logic is right. It says nothing about CUDA or NCCL themselves.
"""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from instep._support import settings
from instep._torch import adapter, toolchain

NAME = "standin"

_HERE = Path(__file__).parent
_ops = torch.ops.standin
_chooses_its_device = False


def build():
    name = f"standin-torch{torch.__version__}-{toolchain.key(_HERE)}.so"
    library = settings.cache_folder() / name
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with library.with_suffix(".lock").open("w") as lock:  # Test workers start together.
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(draft := library.with_suffix(".part"))
                draft.rename(library)
    return library


def _compile(library):
    unit = "".join(f'#include "{source}"\n' for source in sorted(_HERE.glob("*.?pp")))
    compiler = [*adapter.find_compiler(), *toolchain.compile_flags(), "-O1", "-xc++", "-"]
    command = [*compiler, "-o", library, *toolchain.link_flags()]
    subprocess.run(command, input=unit.encode(), check=True)


def load(folder):
    """Once in a process. The job's ranks trade their data through files in `folder`."""
    torch.ops.load_library(str(build()))
    torch.utils.rename_privateuse1_backend(NAME)
    _ops.install()
    torch._register_device_module(NAME, sys.modules[__name__])

    def create(options, _):
        holder = dist.ProcessGroup(options.store, options.group_rank, options.group_size)
        path = f"{folder}/{options.group_id}-{options.global_ranks_in_group}"
        _ops.put_backend(holder.boxed(), path, round(options.timeout.total_seconds() * 1000))
        if _chooses_its_device:
            guess = int(os.environ.get("LOCAL_RANK", options.group_rank)) % device_count()
            bound = options.process_group.bound_device_id
            _ops.keep_to(holder.boxed(), guess if bound is None else bound.index)
        return holder._get_backend(torch.device(NAME))

    dist.Backend.register_backend(NAME, create, extended_api=True, devices=[NAME])
    # torch keeps one backend of each type in a group, and instep's is of the custom type.
    own_type = dist.Backend.backend_type_map[NAME] = dist.ProcessGroup.BackendType.UCC
    register = dist.ProcessGroup._register_backend  # Older torch ignores that table here.
    dist.ProcessGroup._register_backend = lambda group, device, kind, backend: register(
        group, device, own_type if backend.name() == NAME else kind, backend
    )


def keep_busy(seconds):
    """Like a long kernel on the current stream."""
    _ops.keep_busy(float(seconds))


def fail_allocation(after):
    """Lets that many more succeed, and then one fail. None fails with a negative number."""
    _ops.fail_allocation(after)


def do_nothing():
    """From now on an all-reduce returns at once, which leaves the cost of the call itself."""
    _ops.do_nothing()


def let_aborts_hang():
    _ops.let_aborts_hang()


def connect_like_nccl():
    """A group that is bound to a device connects when it is made, and any other in its first call.
    Either way the thread blocks until the peers do the same."""
    _ops.connect_like_nccl()


def choose_device_like_new_nccl():
    """Later groups ignore the current device: they take the bound one, or else LOCAL_RANK's."""
    global _chooses_its_device
    _chooses_its_device = True


def let_calls_hold_the_driver():
    """While a call runs, no event can be queried."""
    _ops.let_calls_hold_the_driver()


def end_process_by_watchdog():
    """As the newer NCCL backend does within a second of a network error."""
    _ops.end_process(dist.group.WORLD.boxed())


class Graph:
    """Captures collectives only."""

    def capture_begin(self):
        _ops.begin_capture()

    def capture_end(self):
        self._number = _ops.end_capture()

    def replay(self):
        _ops.replay(self._number)


# The rest is what torch asks of a device's module.

times_restored = 0
"""Counts calls of set_rng_state(). Draws come from the CPU's generator."""


def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(state, device=None):
    global times_restored
    times_restored += 1
    torch.set_rng_state(state)


def manual_seed_all(seed):
    pass


def _lazy_init():
    pass


def _is_in_bad_fork():
    return False


def is_available():
    return True


is_initialized = is_available


def device_count():
    return 2


def current_device():
    return _ops.current_device()


def get_amp_supported_dtype():
    return [torch.bfloat16]


def Stream(device=NAME, priority=0):
    return torch.Stream(device, priority=priority)


def Event():
    return torch.Event(NAME)


def stream(entered):
    return entered


def synchronize():
    torch.accelerator.synchronize()


set_device = torch.accelerator.set_device_index
current_stream = torch.accelerator.current_stream
