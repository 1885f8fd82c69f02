import itertools
import random
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import instep
from harness import die, expect, launch, peak_memory, reset_peak_memory, run, wait_for


def volumes_of(shapes):
    return {
        key: torch.arange(torch.Size(shape).numel()).reshape(shape) + 1000 * at
        for at, (key, shape) in enumerate(shapes.items())
    }


def pieces_of(volumes):
    return [(key, index, piece) for key in volumes for index, piece in enumerate(volumes[key])]


def sizes_of(volumes):
    return {key: len(volume) for key, volume in volumes.items()}


def assert_assembled(found, volumes, is_root):
    assert len(found) == (len(volumes) if is_root else 0)
    torch.testing.assert_close(dict(found), volumes if is_root else {}, rtol=0, atol=0)


def assemble_every_way(group=None):
    rank, size = instep.rank(group=group), instep.world_size(group=group)
    shapes = {"b": (5, 70, 90), "a": (9, 3), "scalars": (4,), "empty": (2, 0), "one": (1, 2)}
    volumes = volumes_of({**shapes, **{f"v{at}": (3, 2) for at in range(8)}})
    for seed in range(12):
        draw, root = random.Random(seed), seed % size
        pieces = pieces_of(volumes)
        pieces += draw.sample(pieces, 9)
        if seed % 3:
            draw.shuffle(pieces)
        working = draw.sample(range(size), draw.randint(1, size))
        own = [piece for piece in pieces if draw.choice(working) == rank] or None
        sizes = sizes_of(volumes) if seed % 4 else None
        found = list(instep.assemble(own, sizes=sizes, root=root, group=group))
        assert_assembled(found, volumes, rank == root)
        assert sizes or [key for key, _ in found] == sorted(dict(found))


def test_one_process_needs_no_set_up():
    assemble_every_way()


@pytest.mark.parametrize("backend", ["instep", "gloo"])
def test_pieces_come_in_any_order_from_any_rank(backend, hosts):
    def job():
        assemble_every_way()
        group = dist.new_group([1, 2])
        if dist.get_rank() > 0:
            assemble_every_way(group)

    run(job, 3, backend=backend, hosts=hosts)


def test_volumes_of_181_slices_through_a_padding_sampler():
    def job():
        volumes = volumes_of({"t1": (181, 6, 7), "t2": (181, 5, 4)})
        slices = pieces_of(volumes)
        for shuffle, sizes in itertools.product([False, True], [None, sizes_of(volumes)]):
            loader = DataLoader(slices, sampler=DistributedSampler(slices, shuffle=shuffle))
            pieces = (piece for batch in loader for piece in zip(*batch, strict=True))
            assert_assembled(list(instep.assemble(pieces, sizes=sizes)), volumes, not instep.rank())

    run(job, 3)


def test_arrays_tensor_keys_and_reused_buffers():
    def job():
        def pieces():
            buffer = torch.empty(9000, requires_grad=True)
            for index in range(instep.rank(), 6, 2):
                with torch.no_grad():
                    buffer.fill_(index)
                yield torch.tensor(0), torch.tensor(index), buffer
                yield np.int64(1), np.int8(index), np.array([index, 300], ">i2")[::-1]

        return [dict(instep.assemble(pieces(), sizes=sizes)) for sizes in (None, [6, 6])]

    expected = {
        0: torch.arange(6.0)[:, None].expand(6, 9000),
        1: torch.tensor([[300, index] for index in range(6)], dtype=torch.int16),
    }
    torch.testing.assert_close(run(job, 2)[0], [expected] * 2, rtol=0, atol=0)


def test_pieces_from_a_device_arrive_in_cpu_memory(rig):
    def job():
        volumes = volumes_of({"a": (6, 5)})
        pieces = pieces_of({"a": volumes["a"].to(rig.device)})[instep.rank() :: 2]
        assert_assembled(list(instep.assemble(pieces)), volumes, not instep.rank())

    run(job, 2, backend=rig.backend)


def test_ranks_compute_at_the_same_time_and_a_whole_volume_comes_at_once(tmp_path, hosts):
    def job():
        def root_pieces():
            wait_for(tmp_path / "ahead")  # The sender does not wait for the root to take a piece.
            yield "a", 0, torch.zeros(9000)

        def other_pieces():
            yield from (("a", index, torch.ones(9000)) for index in range(1, 50))
            (tmp_path / "ahead").touch()
            wait_for(tmp_path / "a")
            yield "b", 0, torch.ones(1)

        pieces = other_pieces() if instep.rank() else root_pieces()
        for key, _ in instep.assemble(pieces, sizes={"a": 50, "b": 1}):
            (tmp_path / key).touch()

    run(job, 2, hosts=hosts, limit=30)
    assert (tmp_path / "b").exists()


@pytest.mark.parametrize("lagging", [0, 1])
def test_the_roots_memory_is_flat_when_a_rank_lags(lagging):
    slices, piece = 16, (256, 256)
    volume_bytes = slices * 256 * 256 * 4

    def job():
        def pieces(count):
            time.sleep(0.5 * (instep.rank() == lagging))
            for at in range(instep.rank(), count * slices, 3):
                time.sleep(0.0005 * (instep.rank() == lagging))
                yield *divmod(at, slices), torch.full(piece, float(at))

        peaks, before = [], reset_peak_memory()
        for count in (10, 100):
            for key, volume in instep.assemble(pieces(count), sizes=[slices] * count):
                assert volume[:, -1, -1].tolist() == list(range(key * slices, (key + 1) * slices))
            peaks.append(peak_memory() - before)
        return peaks

    (few, many), *senders = run(job, 3)
    print(f"growth in MiB: root {few >> 20}, {many >> 20}; senders", np.array(senders) >> 20)
    assert many < few + 3 * volume_bytes
    assert all(peaks[1] < 64 << 20 for peaks in senders)


def endless(key="a", start=0):
    return ((key, index, torch.ones(5000)) for index in itertools.count(start))


def test_errors_reach_all_ranks_and_leave_the_group_usable(hosts):
    one = torch.ones(1)

    def broken():
        yield "b", 0, one
        raise KeyError("no such scan")

    def job():
        rank = instep.rank()

        def check(error, text, pieces, sizes=None):
            with pytest.raises(error, match=text):
                list(instep.assemble(pieces, sizes=sizes))
            assert instep.all_gather(rank) == [0, 1, 2]

        for culprit in (0, 2):
            for error, text, pieces in (
                (KeyError, "no such scan", broken()),
                (TypeError, "has 2 items", [("b", one)]),
                (TypeError, "not list", [("b", 0, [1])]),
                (ValueError, "index -1", [("b", -1, one)]),
                (TypeError, "not iterable", 5),
            ):
                if rank == culprit:
                    check(error, text, pieces)
                else:
                    check(instep.RemoteError, f"(?s)rank {culprit} failed.*{text}", endless())
        unpicklable = [(threading.Lock(), 0, one)] if rank == 1 else []
        check(TypeError if rank == 1 else instep.RemoteError, "pickle", unpicklable)
        check(ValueError, "'a' lacks index 1 and 1 more", [("a", 2 * rank, one)])
        check(ValueError, "'a' lacks index 3; 'b' lacks", [("a", rank, one)], {"a": 4, "b": 2})
        check(ValueError, "index 2, but its size is 2", [("a", rank, one)], {"a": 2})
        check(ValueError, "sizes has no such key", endless(), {"b": 2})
        check(ValueError, "'a' cannot be stacked", [("a", rank, torch.ones(rank))])

    run(job, 3, hosts=hosts)


@pytest.mark.parametrize("sizes", [None, {"t1": 1}])
def test_a_repeated_piece_that_differs_is_an_error_on_all_ranks(sizes):
    def job():
        list(instep.assemble([("t1", 0, torch.full([3], 1.0 + instep.rank()))], sizes=sizes))

    expect(launch(job, 2), ValueError, None, "'t1' has two pieces with index 0")


@pytest.mark.parametrize(
    ("dtype", "rounding"),
    [
        (torch.float64, 1e-12),
        (torch.float32, 1e-4),
        (torch.complex64, 1e-4),
        (torch.bfloat16, 2**-8),
        (torch.int64, 0),
        (torch.bool, 0),
    ],
)
def test_a_repeat_is_dropped_only_if_it_agrees_within_rounding(dtype, rounding):
    def assembled(*pieces):
        return dict(instep.assemble([("a", 0, each.to(dtype)) for each in pieces], sizes={"a": 1}))

    first = torch.randn(70, 90, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    first = first.relu() * 9
    rounded = first * (1 + rounding * first.cos())
    assert torch.equal(assembled(first, rounded, first)["a"][0], first.to(dtype))
    spot = first.clone()
    spot[tuple((first == 0).nonzero()[-1])] = 100
    for other in (spot, first.flip(0), first.roll(1), first * 0):
        with pytest.raises(ValueError, match="differ"):
            assembled(first, other)


def test_whole_volumes_are_yielded_before_a_missing_piece_is_raised():
    found = []
    with pytest.raises(ValueError, match="'a' lacks index 0"):
        found.extend(instep.assemble([("b", 0, torch.ones(1))], sizes={"a": 1, "b": 1}))
    assert [key for key, _ in found] == ["b"]


def test_a_break_on_the_root_ends_the_loop_on_all(hosts):
    def job():
        sizes = {0: 10**4, 1: 1, 2: 10**4}
        pieces = itertools.chain(
            [(1, 0, torch.ones(5000))], itertools.repeat((0, 0, torch.ones(1)))
        )
        seen = None
        for seen, _ in instep.assemble(pieces, sizes=sizes, root=1):  # noqa: B007
            break
        return instep.all_gather(seen)

    assert run(job, 3, hosts=hosts) == [[None, 1, None]] * 3


@pytest.mark.parametrize("victim", [0, 2])
def test_a_lost_rank_is_named_on_all_others(victim, hosts):
    def job():
        def pieces():
            for key in itertools.count():
                if instep.rank() == victim and key == 1:
                    time.sleep(0.3)  # The others are held by now, with full windows.
                    die()
                yield from (
                    (key, index * 3 + instep.rank(), torch.ones(5000)) for index in range(9)
                )

        list(instep.assemble(pieces(), sizes=[27] * 1000))

    for rank, outcome in enumerate(launch(job, 3, hosts=hosts, limit=30)):
        if rank != victim:
            assert isinstance(outcome.error, instep.PeerLostError), outcome.traceback
            assert outcome.error.ranks == [victim], outcome.traceback


def test_ctrl_c_on_one_rank_ends_the_group():
    def job():
        def interrupted():
            yield from itertools.islice(endless("b"), 20)
            raise KeyboardInterrupt

        list(instep.assemble(interrupted() if instep.rank() else endless()))

    root, other = launch(job, 2, limit=30)
    assert isinstance(other.error, KeyboardInterrupt)
    assert isinstance(root.error, instep.PeerLostError)
