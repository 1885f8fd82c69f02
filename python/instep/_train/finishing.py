"""Adds up the ranks' parts of a bucket. The core does that on the CPU, and a device by its plan."""

import functools
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from instep import _core
from instep._comm.communicator import SUM_TAG, Communicator
from instep._comm.pool import Pool
from instep._support.errors import Error
from instep._torch import c10d
from instep._train.buckets import Bucket

_CPU = torch.device("cpu")


class Finisher:
    """It takes all its memory when it is made, so that a lack of it leaves nobody waiting."""

    def __init__(
        self,
        comm: Communicator,
        name: str,
        tree: _core.PairwiseSum,
        buckets: Iterable[Bucket],
        pool: Pool,
    ) -> None:
        self._comm, self._name, self._tree = comm, name, tree
        self._thread: ThreadPoolExecutor | None = None
        self._begun: list[Future[None]] = []
        self._streams: dict[torch.device, torch.Stream] = {}
        self._devices: set[torch.device] = set()
        self._failure: Error | None = None
        self._scratch: dict[Any, Tensor] = {}
        self._stages: dict[torch.dtype, list[Tensor]] = {}
        for each in sorted(buckets, key=lambda x: -x.length) if comm.size > 1 else ():
            device = _CPU if each.is_staged else each.device
            if (each.dtype, device) not in self._scratch:
                room = each.length // comm.size * tree.scratch_slices
                self._scratch[each.dtype, device] = pool.empty(room, each.dtype, device)
            if device != each.device and each.dtype not in self._stages:
                parts = range(max(1, tree.part_counts[comm.rank]))
                self._stages[each.dtype] = [
                    pool.empty(each.length, each.dtype, _CPU) for _ in parts
                ]

    def finish(self, bucket: Bucket, own: list[Tensor], output: Tensor, aside: bool) -> None:
        """Collective. With `aside` the caller goes on computing, until it calls `wait`."""
        if self._comm.size == 1:
            return
        if not bucket.is_staged:
            return self._launch(bucket, own, output, aside)
        if not aside and self._thread is None:
            return self._by_core(bucket, own, output)
        self._thread = self._thread or ThreadPoolExecutor(1, "instep-sum")
        self._begun.append(self._thread.submit(self._by_core, bucket, own, output))

    def wait(self) -> None:
        if self._failure is not None:
            raise self._failure
        while self._streams:
            device, stream = self._streams.popitem()
            torch.accelerator.current_stream(device).wait_stream(stream)
        while self._devices:
            self._comm.on_device(self._name, self._devices.pop(), lambda _: None)
        if self._thread is not None:
            thread, self._thread = self._thread, None
            thread.shutdown(wait=False)
            while self._begun:
                self._begun.pop(0).result()
            thread.shutdown()

    def _launch(self, bucket: Bucket, own: list[Tensor], output: Tensor, aside: bool) -> None:
        if self._failure is not None:  # It came through a backward pass, and NCCL is aborted.
            raise self._failure
        stream = self._stream_for(bucket.device, aside)
        self._devices.add(bucket.device)
        calls = functools.partial(self._on_device, bucket, own, output)
        try:
            self._comm.launch(self._name, stream, calls)
        except Error as error:
            self._failure = error
            raise

    def _stream_for(self, device: torch.device, aside: bool) -> torch.Stream:
        current = torch.accelerator.current_stream(device)
        if aside:
            self._streams[device] = _side_stream(device)
        if (stream := self._streams.get(device)) is None:
            return current
        stream.wait_stream(current)
        return stream

    def _room(self, bucket: Bucket, device: torch.device) -> Tensor:
        slices = self._tree.scratch_slices
        return self._scratch[bucket.dtype, device][: bucket.length // self._comm.size * slices]

    def _by_core(self, bucket: Bucket, own: list[Tensor], output: Tensor) -> None:
        result = output
        if not output.is_cpu:
            stages = [each[: bucket.length] for each in self._stages[bucket.dtype]]
            own, result = list(map(Tensor.copy_, stages, own)), stages[0]
        scratch = self._room(bucket, _CPU)
        self._tree.finish(self._comm.core, own, scratch, result, SUM_TAG, f"{self._name}()")
        if result is not output:
            output.copy_(result)

    def _on_device(self, bucket: Bucket, own: list[Tensor], output: Tensor, group: Any) -> None:
        comm, tree, room = self._comm, self._tree, self._room(bucket, bucket.device)
        nothing, kept = output[:0], tree.kept
        for giver, given, taker, part in tree.handovers:
            if giver == taker == comm.rank:
                own[part].add_(own[given])
            elif giver == comm.rank:
                dist.send(own[given], group=group, group_dst=taker)
            elif taker == comm.rank:
                dist.recv(room[: bucket.length], group=group, group_src=giver)
                own[part].add_(room[: bucket.length])
        own, counts = [own[at] for at in kept[comm.rank]], list(map(len, kept))
        slices = room.view(tree.scratch_slices, -1)
        by_rank = slices[: sum(counts)].split(counts)
        for turn in range(max(counts)):
            sent = list(own[turn].view(comm.size, -1)) if turn < len(own) else [nothing] * comm.size
            received = [theirs[turn] if turn < len(theirs) else nothing for theirs in by_rank]
            dist.all_to_all(received, sent, group=group)
        for into, other in tree.last_additions:
            slices[into].add_(slices[other])
        c10d.all_gather_into(output, slices[0], group)


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)
