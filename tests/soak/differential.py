"""Runs seeded random programs on Gloo and on another backend, and compares their memory.

    python tests/soak/differential.py [SEED] [COUNT] [--backend instep | guarded]

A program is a list of calls on views of a few buffers. The views overlap freely, and may be strided
or shared. A call blocks, is awaited later or never, runs on a late thread, or is made by a future's
callback. Meanwhile ranks are stopped and continued. All values are small whole numbers, so that
every order of adding gives the same bits.

Gloo promises nothing for overlap, so every backend but instep gets copies, whose results are
written back in order. That is what instep promises: all input is read before any output is
written.

"guarded" is Gloo after instep.init(). It gets strided views as they are, makes and destroys groups,
and must print no alarm.
"""

import argparse
import itertools
import os
import random
import sys
import tempfile
import threading
import time
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

import instep

PROGRAMS_A_JOB = 25  # Seeds with the same quotient share a job, and so its ranks and hosts.
HOSTS = [[0, 0], [0, 1, 0], [0, 0, 0], [0, 1], [0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 2]]
GUARDED_HOSTS = [*HOSTS, [0, 1, 2, 3, 4], [0, 0, 1, 1, 2, 0]]  # From five ranks, the guard tallies.
LENGTHS = [1, 7, 100, 3000, 9000, 70_000, 300_000]  # Around each change of algorithm.
DTYPES = [torch.float32, torch.float64, torch.int32, torch.int64]
STYLES = ["blocking", "blocking", "later", "never", "thread", "callback"]


class Views:
    """Places views in one buffer, differently on each rank, and often on top of each other."""

    def __init__(self, buffer, length, rng, overlaps):
        self.buffer, self.length, self.rng, self.overlaps = buffer, length, rng, overlaps
        self.free = 0

    def __call__(self, count):
        step = self.rng.choice([1, 1, 1, 1, 2])
        first, self.free = self.free, self.free + count * step
        if self.overlaps:
            room = min(len(self.buffer), 2 * count + 3 * self.length) - count * step
            first = self.rng.randint(0, room)
            if self.rng.random() < 0.6:  # The usual in-place forms have whole blocks in common.
                first -= first % self.length
        return self.buffer[first : first + count * step : step]


@dataclass
class Call:
    """`make(outputs, inputs, group=, async_op=)` makes it. One in place has only outputs."""

    make: object
    outputs: list
    inputs: list


def draw_call(rng, view, rank, size, length):
    """`rng` is in the same state on all ranks."""
    root = rng.randrange(size)
    op = rng.choice([dist.ReduceOp.SUM, dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.MIN])
    counts = [[rng.randint(0, length) for _ in range(size)] for _ in range(size)]
    sends, receives = counts[rank], [row[rank] for row in counts]
    whole, is_root = size * length, rank == root

    def views(*lengths):
        return [view(each) for each in lengths]

    def blocks(wanted=True):
        return views(*[length] * size) if wanted else []

    def coalesced(function, **more):
        def make(outputs, inputs, group, async_op):
            with dist._coalescing_manager(group, async_ops=async_op) as manager:
                for pair in zip(outputs, inputs, strict=True):
                    function(*pair, group=group, **more)
            return manager.works[0] if async_op else None

        return make

    def ring(outputs, inputs, group, async_op):
        sent = dist.isend(inputs[0], (rank + 1) % size, group)
        dist.recv(outputs[0], (rank - 1) % size, group)
        sent.wait()

    def reduce(outputs, inputs, **options):
        return dist.reduce((outputs or inputs)[0], root, op, **options)

    # fmt: off
    calls = {
        "broadcast": lambda: Call(
            lambda o, i, **k: dist.broadcast(o[0], root, **k), views(length), []),
        "reduce": lambda: Call(
            reduce, views(length) if is_root else [], [] if is_root else views(length)),
        "all_reduce": lambda: Call(
            lambda o, i, **k: dist.all_reduce(o[0], op, **k), views(length), []),
        "all_reduce_coalesced": lambda: Call(
            lambda o, i, group, async_op: group.allreduce_coalesced(o),
            views(length, length), []),
        "gather": lambda: Call(
            lambda o, i, **k: dist.gather(i[0], o or None, root, **k),
            blocks(is_root), views(length)),
        "all_gather": lambda: Call(
            lambda o, i, **k: dist.all_gather(o, i[0], **k), blocks(), views(length)),
        "all_gather_into_tensor": lambda: Call(
            lambda o, i, **k: dist.all_gather_into_tensor(*o, *i, **k),
            views(whole), views(length)),
        "all_gather_coalesced": lambda: Call(
            coalesced(dist.all_gather_into_tensor), views(whole, whole), views(length, length)),
        "scatter": lambda: Call(
            lambda o, i, **k: dist.scatter(o[0], i or None, root, **k),
            views(length), blocks(is_root)),
        "reduce_scatter": lambda: Call(
            lambda o, i, **k: dist.reduce_scatter(o[0], i, op, **k), views(length), blocks()),
        "reduce_scatter_tensor": lambda: Call(
            lambda o, i, **k: dist.reduce_scatter_tensor(*o, *i, op, **k),
            views(length), views(whole)),
        "reduce_scatter_coalesced": lambda: Call(
            coalesced(dist.reduce_scatter_tensor, op=op),
            views(length, length), views(whole, whole)),
        "all_to_all_single": lambda: Call(
            lambda o, i, **k: dist.all_to_all_single(*o, *i, **k), views(whole), views(whole)),
        "all_to_all_uneven": lambda: Call(
            lambda o, i, **k: dist.all_to_all_single(*o, *i, receives, sends, **k),
            views(sum(receives)), views(sum(sends))),
        "ring": lambda: Call(ring, views(length), views(length)),
    }
    # fmt: on
    name = rng.choice(list(calls))
    return name, calls[name]()


def on_copies(call):
    """The same call on contiguous copies, and a function that writes its results back."""
    outputs, inputs = (
        [view.clone(memory_format=torch.contiguous_format) for view in side]
        for side in (call.outputs, call.inputs)
    )

    def write_back():
        for view, result in zip(call.outputs, outputs, strict=True):
            view.copy_(result)

    return Call(call.make, outputs, inputs), write_back


class Program:
    """Makes calls in their styles. Each has a buffer of its own, as it may run beside others."""

    def __init__(self, groups, rng, is_instep):
        self.groups, self.rng, self.is_instep = groups, rng, is_instep
        self.waits = []

    def make(self, call, style):
        def start(group, async_op=True):
            return call.make(call.outputs, call.inputs, group=group, async_op=async_op)

        def finish(group):
            if work := start(group, async_op=False):
                work.wait()

        world, other = self.groups
        if style == "thread":
            self.on_late_thread(lambda: finish(world))
        elif style == "callback":  # On a group of its own: the ranks' callbacks have no order.
            future = dist.all_reduce(torch.ones(1), group=world, async_op=True).get_future()
            future.then(lambda _: finish(other)).wait()
        elif style == "blocking":
            finish(world)
        elif (work := start(world)) and (style == "later" or not self.is_instep):
            self.waits.append(work.wait)  # Only instep ends all earlier calls before a barrier.

    def on_late_thread(self, action):
        """Some ranks make the call on a thread, while the main one is in a call of instep's own."""
        errors, delay = [], self.rng.choice([0, 0, 0.002, 0.05])

        def late():
            time.sleep(delay)
            try:
                action()
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=late)
        uses_thread = self.rng.random() < 0.5
        thread.start() if uses_thread else late()
        if self.is_instep:
            instep.barrier()
        if uses_thread:
            thread.join()
        if errors:
            raise errors[0]

    def end(self):
        self.rng.shuffle(self.waits)
        for wait in self.waits:
            wait()
        dist.barrier()


def stop_briefly(rng):
    """A child stops this rank at some moment of what follows, and continues it."""
    before, pause, rank = rng.uniform(0, 0.01), rng.uniform(0, 0.05), os.getpid()
    script = f"sleep {before:f}; kill -STOP {rank}; sleep {pause:f}; kill -CONT {rank}"
    return os.posix_spawnp("sh", ["sh", "-c", script], os.environ)


def run_program(seed, groups, role, for_guard):
    """Returns each call's description, and a checksum of its whole buffer."""
    rank, size = dist.get_rank(), dist.get_world_size()
    common, own, timing = (random.Random(f"{seed} {who}") for who in ("all", rank, f"at {rank}"))
    if is_passing := for_guard and common.random() < 0.1:
        groups = (groups[0], dist.new_group())
    program, made, writes = Program(groups, timing, role == "instep"), [], []
    stopper = stop_briefly(timing) if role != "reference" and timing.random() < 0.1 else None
    for _ in range(common.randint(2, 8)):
        length = max(
            1, common.choice(LENGTHS[:5] if for_guard else LENGTHS) + common.randint(-3, 3)
        )
        dtype, style = common.choice(DTYPES), common.choice(STYLES)
        is_shared = own.random() < common.choice([0, 0.5, 1, 1])
        zeros = instep.shared_zeros if is_shared and role == "instep" else torch.zeros
        overlaps = own.random() < (0.3 if for_guard else 0.8)
        buffer = zeros((2 * size + 3 if overlaps else 4 * size + 4) * length, dtype=dtype)
        pattern = torch.arange(997) * own.randint(1, 996) % 997 + 1000 * rank
        buffer.copy_(pattern.to(dtype).repeat(len(buffer) // 997 + 1)[: len(buffer)])
        name, call = draw_call(common, Views(buffer, length, own, overlaps), rank, size, length)
        places = [
            [(view.storage_offset(), len(view), *view.stride()) for view in side]
            for side in (call.outputs, call.inputs)
        ]
        # Gloo's reduce works in the inputs too.
        if role != "instep" and (role != "guarded" or overlaps or name == "reduce"):
            call, write_back = on_copies(call)
            writes.append(write_back)
        program.make(call, "blocking" if role == "reference" else style)
        text = f"{name}, {style}, {dtype}, shared={is_shared}, outputs and inputs at {places}"
        made.append((text, buffer))
    program.end()
    for write_back in writes:
        write_back()
    if is_passing:
        dist.destroy_process_group(groups[1])
    if stopper:
        os.waitpid(stopper, 0)
    return [(text, zlib.crc32(buffer.numpy().data)) for text, buffer in made]


def run_programs(seeds, role, for_guard):
    warnings.simplefilter("ignore", FutureWarning)  # torch renames these calls.
    with tempfile.TemporaryFile("w+") as printed:
        if role == "guarded":
            os.dup2(printed.fileno(), 2)
            instep.init()
        groups, results = (dist.group.WORLD, dist.new_group()), []
        for seed in seeds:
            try:
                results.append(run_program(seed, groups, role, for_guard))
            except Exception as error:
                raise RuntimeError(f"program {seed} failed") from error
        if role == "guarded":
            dist.destroy_process_group()
        printed.seek(0)
        assert "instep:" not in (text := printed.read()), text
    return results


def differences(first, count, backend="instep"):
    """Yields a text for each job that fails and each call whose memory differs."""
    from harness import run

    role = backend if backend in ("instep", "guarded") else "other"
    for_guard = role == "guarded"
    placements = GUARDED_HOSTS if for_guard else HOSTS
    for job, run_of in itertools.groupby(
        range(first, first + count), lambda s: s // PROGRAMS_A_JOB
    ):
        seeds, hosts = list(run_of), placements[job % len(placements)]
        repeat = f"python tests/soak/differential.py {{}} {{}} --backend {backend}"
        expected = run(
            run_programs, len(hosts), seeds, "reference", for_guard, backend="gloo", limit=300
        )
        try:
            options = {"backend": "gloo" if for_guard else backend, "hosts": hosts, "limit": 300}
            actual = run(run_programs, len(hosts), seeds, role, for_guard, **options)
        except AssertionError as error:
            yield f"{error}\nhosts {hosts}. Repeat: {repeat.format(seeds[0], len(seeds))}"
            continue
        for rank, programs in enumerate(zip(expected, actual, strict=True)):
            for seed, wanted, got in zip(seeds, *programs, strict=True):
                for (text, right), (_, found) in zip(wanted, got, strict=True):
                    if found != right:
                        yield f"rank {rank} of {hosts}: {text}. Repeat: {repeat.format(seed, 1)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seed", type=int, nargs="?", default=random.randrange(10**9))
    parser.add_argument("count", type=int, nargs="?", default=2000, help="of programs")
    parser.add_argument("--backend", default="instep", help="guarded, or one of torch's names")
    options = parser.parse_args()
    print(f"{options.count} programs from seed {options.seed} on {options.backend}", flush=True)
    failures = 0
    for text in differences(options.seed, options.count, options.backend):
        failures += 1
        print(text, flush=True)
    sys.exit(f"{failures} differences" if failures else None)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
    main()
