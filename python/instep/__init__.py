"""instep keeps the processes of a data-parallel PyTorch job in step."""

# First, because torch may import instep's backend while it loads (INSTEP_REPLACE_GLOO).
import torch as _  # noqa: F401

from instep import _former_names, active, federated
from instep._cache.prepare import prepare
from instep._cache.prepared import Prepared
from instep._job import backend as _backend
from instep._job.init import init, rank, stragglers, world_size
from instep._job.spawn import spawn
from instep._loading.loader import Loader
from instep._loading.shard_sampler import ShardSampler
from instep._ops.combine import combine
from instep._ops.rows import all_gather_rows, gather_rows
from instep._ops.shared import shared_zeros
from instep._ops.top_k import top_k
from instep._ops.values import all_gather, barrier, broadcast, gather, once, scatter
from instep._predict.assemble import assemble
from instep._predict.predict import predict
from instep._predict.windows import predict_windows
from instep._support.errors import (
    DeadlockError,
    Error,
    MismatchError,
    PeerLostError,
    RemoteError,
    TimeoutError,
)
from instep._train.global_step import global_step
from instep._train.steps import Steps

__all__ = [
    "DeadlockError",
    "Error",
    "Loader",
    "MismatchError",
    "PeerLostError",
    "Prepared",
    "RemoteError",
    "ShardSampler",
    "Steps",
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
    "predict_windows",
    "prepare",
    "rank",
    "scatter",
    "shared_zeros",
    "spawn",
    "stragglers",
    "top_k",
    "world_size",
]

_backend.register()
_former_names.register()
