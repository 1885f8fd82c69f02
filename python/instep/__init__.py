"""instep keeps the processes of a data-parallel PyTorch job in step."""

# First, because torch may import instep's backend while it loads (INSTEP_REPLACE_GLOO).
import torch as _torch  # noqa: F401

from instep import _backend
from instep._combine import combine
from instep._errors import (
    DeadlockError,
    Error,
    MismatchError,
    PeerLostError,
    RemoteError,
    TimeoutError,
)
from instep._job import init, rank, world_size
from instep._spawn import spawn
from instep._values import all_gather, barrier, broadcast, gather, once, scatter

_backend.register()

_PENDING = {
    "gather_rows": "_rows",
    "all_gather_rows": "_rows",
    "top_k": "_top_k",
    "global_step": "_global_step",
    "ShardSampler": "_sampler",
    "Loader": "_loader",
    "prepare": "_prepare",
    "predict": "_predict",
    "assemble": "_assemble",
}


def __getattr__(name):
    import importlib

    if name in ("active", "federated"):
        return importlib.import_module(f"instep.{name}")
    if name in _PENDING:
        return getattr(importlib.import_module(f"instep.{_PENDING[name]}"), name)
    raise AttributeError(name)
