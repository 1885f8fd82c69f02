"""instep keeps the processes of a data-parallel PyTorch job in step.

Importing it registers the backend "instep", which takes every collective and message of
`torch.distributed`, blocking or not, on tensors of any dtype and layout.

| Reduction | Defined for |
|---|---|
| SUM, PRODUCT | Integers, which wrap; bool, as `or` and `and`; 16- to 64-bit floats; complex |
| MIN, MAX | Integers, bool, and floats, where NaN wins |
| AVG | Floats, complex, and integers, rounded towards zero; only a 64-bit sum can wrap |
| BAND, BOR, BXOR | Integers and bool |

- **Tensors.** The list forms take uneven sizes. Shapes are compared without their dimensions of
  size 1, and all empty tensors count as alike. A sparse COO tensor takes SUM and AVG in
  `all_reduce`, which then blocks. An expanded tensor can be an output only if the result is
  constant along the expansion. A tensor that a call only reads may lie in read-only memory.
  Inputs and outputs may overlap, as if all inputs were read before any output is written.
- **Order.** A queued call sees the results of those before it. Any thread may call. In one group,
  torch's collectives must come in the same order on all ranks, and so must instep's, but the two
  orders are independent. A collective in a future's callback, as in DDP's PowerSGD hook, counts
  from when the callback was attached; if later calls have started, that is a MismatchError.
- **Messages.** A send of over 16 KiB (less with over 32 ranks on a host) waits for its receive. So
  does any send to a rank that holds 64 MiB of unreceived ones, divided among its peers but at least
  1 MiB each. A receive from any source fails only when all other ranks are gone or blocked.
- **Groups.** `new_group` and `split_group` work, and members that disagree about who is in a group
  get a DeadlockError. A subgroup without a timeout has that of `init`; torch's default of 30
  minutes counts as none. Destroying a group finishes its collectives, and fails its open messages.
- **Errors** keep their types through `Work.wait()` and `Future.wait()`. `get_error()` gives TIMEOUT
  after a timeout, REMOTE_ERROR after a lost peer, and else COMM_ERROR. The check that
  TORCH_DISTRIBUTED_DEBUG=DETAIL adds is left out, since instep's covers it.
- **Signal handlers** run while a rank waits. One may call another group, or end this one by raising
  or destroying it. A collective on the group in which the rank is waiting is refused, since the
  ranks could not agree on its place.
"""

# First, because torch may import instep's backend while it loads (INSTEP_REPLACE_GLOO).
import torch as _  # noqa: F401

from instep import _former_names, active, federated
from instep._cache.prepare import prepare
from instep._cache.prepared import Prepared
from instep._checkpoint.checkpoint import load, save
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
from instep._train.clipping import clip_grad_norm_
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
    "clip_grad_norm_",
    "combine",
    "federated",
    "gather",
    "gather_rows",
    "global_step",
    "init",
    "load",
    "once",
    "predict",
    "predict_windows",
    "prepare",
    "rank",
    "save",
    "scatter",
    "shared_zeros",
    "spawn",
    "stragglers",
    "top_k",
    "world_size",
]

_backend.register()
_former_names.register()
