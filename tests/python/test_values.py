import collections
import dataclasses
import threading
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

import instep
from harness import launch, peak_memory, reset_peak_memory, run

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Scan:
    name: str
    voxels: np.ndarray


def sample(rank):
    """Nested and ragged, with every kind of array, and different on each rank."""
    generator = torch.Generator().manual_seed(rank)
    numbers = torch.rand(rank + 2, 5, generator=generator) * 100
    dtypes = [torch.bool, torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64]
    return {
        "rank": rank,
        "dtypes": [numbers.to(dtype) for dtype in dtypes],
        "strided": (numbers.t(), numbers[:, ::2], numbers[0].expand(3, 5), numbers.numpy().T),
        "odd": [torch.empty(1, 0, 2), torch.tensor(rank), np.empty((0, 3)), np.array(rank / 2)],
        "conjugate": torch.complex(numbers, numbers).conj(),
        "large": torch.arange(300_000 * (rank + 1)),
        "many": [np.full(700, i + rank, np.int16) for i in range(400)],
        "numpy": [
            np.array(["a", "bc"]),
            np.array([f"2026-01-0{rank + 1}"], "datetime64[D]"),
            np.array([(rank, 2.5)], [("a", ">i4"), ("b", "f8")]),
            np.array([{}, rank], object),
        ],
        "sparse": numbers.to_sparse(),
        "parameter": torch.nn.Parameter(numbers),
        "object": Scan("x" * rank, numbers.numpy()),
    }


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.layout) == (expected.dtype, expected.layout)
        assert torch.equal(*(t.to_dense().to(torch.complex128) for t in (actual, expected)))
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, Scan):
        assert_same(vars(actual), vars(expected))
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


def move_everything():
    rank, size = instep.rank(), instep.world_size()
    everyone = [sample(each) for each in range(size)]
    root = size - 1
    instep.barrier()
    assert_same(instep.all_gather(sample(rank)), everyone)
    assert_same(instep.gather(sample(rank), root=root), everyone if rank == root else None)
    assert_same(instep.broadcast(sample(rank), root=root), everyone[root])
    assert_same(instep.scatter(everyone if rank == root else None, root=root), everyone[rank])
    assert instep.all_gather(None) == [None] * size


@pytest.mark.parametrize("backend", ["instep", "gloo", None])
def test_values_arrive_whole(backend, hosts):
    run(move_everything, 3, backend=backend, hosts=hosts)


def test_one_process_needs_no_set_up():
    move_everything()
    assert instep.combine({"a": 1}) == {"a": 1}
    assert not dist.is_initialized()


def test_arrays_arrive_as_writable_copies_without_a_graph():
    def job():
        array, tensor = np.zeros(3), torch.ones(2, requires_grad=True) * 2
        gathered = instep.all_gather([array, tensor, array])[instep.rank()]
        assert gathered[0] is gathered[2]
        gathered[0] += 1
        assert not array.any()
        assert not gathered[1].requires_grad
        assert not instep.broadcast(tensor).requires_grad

    run(job, 2)


class Tagged(torch.Tensor):
    pass


def test_a_view_of_a_tensor_subclass_arrives_as_a_small_copy_with_its_attributes():
    corner = (torch.rand(300, 300, requires_grad=True) * 2).as_subclass(Tagged)[:2, :2]
    corner.tag = {"scale": torch.ones(1)}
    for copy in (instep.all_gather(corner)[0], instep.broadcast(corner)):
        assert (type(copy), copy.tag, copy.requires_grad) == (Tagged, corner.tag, False)
        assert torch.equal(copy, corner)
        assert copy.untyped_storage().nbytes() == corner.nbytes


def test_a_value_in_read_only_memory_is_never_written(tmp_path, hosts):
    table = np.arange(1_300_000.0)
    np.save(tmp_path / "table.npy", table)

    def job():
        mapped = np.load(tmp_path / "table.npy", mmap_mode="r")  # A write would be a segfault.
        for copy in (
            instep.broadcast(mapped, root=1),
            instep.once(lambda: mapped, per="host"),
            instep.scatter([mapped] * 3),
            *instep.all_gather(mapped),
        ):
            assert np.array_equal(copy, mapped)

    run(job, 3, hosts=hosts)


@pytest.mark.slow
def test_a_value_over_2_gib_moves_without_a_copy():
    size = (1 << 31) + 8

    def job():
        value = np.zeros(size, np.uint8) if instep.rank() == 1 else None
        if value is not None:
            value[[0, size - 1]] = 7, 9
        before = reset_peak_memory()
        received = instep.gather({"data": value})
        if received:
            data = received[1]["data"]
            assert (data.size, data[0], data[-1]) == (size, 7, 9)
        return peak_memory() - before

    root, sender = run(job, 2)
    assert root < 1.2 * size
    assert sender < 32 << 20


class BreaksOnArrival:
    def __reduce__(self):
        return int, ("not a number",)


def test_errors_on_one_rank_reach_all_and_leave_the_group_usable(hosts):
    def expect(own_error, text, culprit, call):
        is_mine = instep.rank() == culprit
        with pytest.raises(own_error if is_mine else instep.RemoteError, match=text) as caught:
            call(is_mine)
        assert is_mine or (caught.value.ranks == [culprit] and "Traceback" in str(caught.value))
        assert instep.all_gather(instep.rank()) == [0, 1, 2]

    def job():
        lock = threading.Lock()
        expect(TypeError, "pickle", 1, lambda mine: instep.gather(lock if mine else 1))
        expect(ValueError, "not a number", 0, lambda _: instep.gather(BreaksOnArrival()))
        expect(ValueError, "root is 3", 2, lambda mine: instep.broadcast(1, root=3 if mine else 0))
        expect(ValueError, "2 items for 3", 0, lambda _: instep.scatter([1, 2]))
        expect(TypeError, "is a str", 1, lambda mine: instep.combine({"a": "x" if mine else 1}))
        expect(ZeroDivisionError, "by zero", 0, lambda _: instep.once(lambda: 1 / 0))

    run(job, 3, hosts=hosts)


@pytest.mark.parametrize(
    ("call", "facts"),
    [
        (lambda odd: instep.gather(1, root=int(odd)), ["gather(root=0)", "gather(root=1)"]),
        (lambda odd: (instep.gather if odd else instep.all_gather)(1), ["all_gather()"]),
        (lambda odd: dist.barrier() if odd else instep.all_gather(1), ["barrier()"]),
        (lambda odd: instep.combine(1, op="max" if odd else "sum"), ["op='max'", "op='sum'"]),
        (lambda odd: instep.combine({"b" if odd else "a": 1}), ["value['a']", "missing"]),
        (lambda odd: instep.combine([torch.ones(2 + odd)]), ["float32[2]", "float32[3]"]),
    ],
)
def test_valid_calls_that_disagree_are_a_mismatch(call, facts):
    for outcome in launch(lambda: call(instep.rank() == 2), 3):
        assert isinstance(outcome.error, instep.MismatchError)
        assert outcome.error.ranks == [2]
        assert all(fact in str(outcome.error) for fact in facts)


def test_combine(hosts):
    def job():
        rank = instep.rank()
        tensor = torch.tensor([1.0, -2.0]) * (rank + 1)
        value = {
            "n": rank + 2**70,
            "p": Point(rank / 2, [tensor]),
            "i": np.array([rank + 125], "i1"),
        }
        if rank == 1:
            value = dict(reversed(value.items()))
        results = {op: instep.combine(value, op=op) for op in ("sum", "mean", "min", "max")}
        assert tensor.tolist() == [rank + 1, -2 * (rank + 1)]
        lonely = [instep.combine(None if rank == 0 else tensor, op=op) for op in results]
        return results, [each.tolist() for each in lonely]

    for results, lonely in run(job, 3, hosts=hosts):
        flat = {
            op: (r["n"], r["p"].x, r["p"].y[0].tolist(), r["i"][0]) for op, r in results.items()
        }
        assert flat == {
            "sum": (3 * 2**70 + 3, 1.5, [6, -12], 378),
            "mean": (float(2**70), 0.5, [2, -4], 126),
            "min": (2**70, 0, [1, -6], 125),
            "max": (2**70 + 2, 1, [3, -2], 127),
        }
        assert lonely == [[5, -10], [2.5, -5], [2, -6], [3, -4]]


class Scores(list):
    pass


def test_combine_enters_any_mapping_or_sequence_and_keeps_each_ranks_order():
    def job():
        rank = instep.rank()
        value = {"z": Scores([1, Point(2, ())]), "a": collections.UserDict(b=3), "none": {}}
        ordered = collections.OrderedDict(reversed(value.items()))
        return instep.combine([None, value, ordered][rank])

    expected = {"z": Scores([2, Point(4, ())]), "a": {"b": 6}, "none": {}}
    first, second, third = run(job, 3)
    assert_same([first, second, third], [expected, expected, dict(reversed(expected.items()))])


def test_ctrl_c_inside_once_ends_the_group():
    def interrupted():
        raise KeyboardInterrupt

    worker, other = launch(lambda: instep.once(interrupted), 2)
    assert isinstance(worker.error, KeyboardInterrupt)
    assert isinstance(other.error, instep.PeerLostError)
    assert "KeyboardInterrupt in once()" in str(other.error)


@pytest.mark.parametrize("backend", ["instep", "gloo"])
def test_a_subgroup_involves_only_its_members_and_counts_within_itself(backend, hosts):
    def job():
        group = dist.new_group([1, 2])
        if dist.get_rank() == 0:
            with pytest.raises(ValueError, match="not a member"):
                instep.barrier(group=group)
            return None
        return instep.rank(group=group), instep.gather(dist.get_rank(), root=1, group=group)

    assert run(job, 3, backend=backend, hosts=hosts) == [None, (0, None), (1, [1, 2])]


def test_a_small_gather_takes_three_collectives():
    def job(gathers):
        for _ in range(gathers):
            instep.gather({"loss": 1.0})
        instep.barrier() if instep.rank() else instep.gather(None)  # Its error counts the calls.

    errors = [str(launch(job, 2, gathers)[0].error) for gathers in (1, 2)]
    first, second = (int(error.split("at call ")[1].split()[0]) for error in errors)
    assert second - first == 3


def test_once_runs_once_per_job_or_host():
    def job():
        return instep.once(instep.rank), instep.once(instep.rank, per="host")

    assert run(job, 4, hosts=[0, 1, 1, 0]) == [(0, 0), (0, 1), (0, 1), (0, 0)]


@pytest.mark.parametrize("backend", ["instep", "gloo"])
def test_once_outlasts_the_groups_timeout(backend):
    def job():
        dist.init_process_group(backend, timeout=timedelta(seconds=2))
        return instep.once(lambda: time.sleep(3) or "ready")

    assert run(job, 2, backend=None) == ["ready", "ready"]


def test_a_loader_worker_cannot_make_collective_calls():
    def job():
        loader = torch.utils.data.DataLoader(
            [0], num_workers=1, collate_fn=instep.all_gather, multiprocessing_context="fork"
        )
        with pytest.raises(instep.Error, match="DataLoader worker"):
            next(iter(loader))
        return instep.combine(instep.rank() + 1)

    assert run(job, 2) == [3, 3]
