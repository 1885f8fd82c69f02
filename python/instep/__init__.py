"""instep keeps the processes of a data-parallel PyTorch job in step."""

# First, because torch may import instep's backend while it loads (INSTEP_REPLACE_GLOO).
import torch as _torch  # noqa: F401

from instep import _backend, active, federated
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
from instep._loading._loader import Loader
from instep._loading._sampler import ShardSampler
from instep._predicting._assemble import assemble
from instep._predicting._predict import predict
from instep._preparing._prepare import prepare
from instep._rows import all_gather_rows, gather_rows
from instep._spawn import spawn
from instep._stepping._global_step import global_step
from instep._top_k import top_k
from instep._values import all_gather, barrier, broadcast, gather, once, scatter

__all__ = [
    "DeadlockError",
    "Error",
    "Loader",
    "MismatchError",
    "PeerLostError",
    "RemoteError",
    "ShardSampler",
    "TimeoutError",
    "active",
    "all_gather",
    "all_gather_rows",
    "assemble",
    "barrier",
    "broadcast",
    "combine",
    "federated",
    "gather",
    "gather_rows",
    "global_step",
    "init",
    "once",
    "predict",
    "prepare",
    "rank",
    "scatter",
    "spawn",
    "top_k",
    "world_size",
]

_backend.register()
