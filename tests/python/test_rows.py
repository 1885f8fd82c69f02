import numpy as np
import pytest
import torch
import torch.distributed as dist

import instep
from harness import launch, peak_memory, reset_peak_memory, run

LOWEST, HIGHEST = -(2**63), 2**63 - 1


def id_sets(count):
    generator = torch.Generator().manual_seed(count)

    def between(low, high):
        return torch.randint(low, high, (count,), generator=generator)

    extremes = torch.tensor([LOWEST, HIGHEST, 0, -1])
    return {
        "shuffled": torch.randperm(count, generator=generator),
        "repeats and gaps": between(-count, count),
        "sparse": between(0, 1000 * count),
        "huge": between(LOWEST, HIGHEST)[between(0, count)],
        "clusters": between(0, count) + (between(-2, 2) << 61),
        "skewed": between(1, HIGHEST) >> between(0, 63),
        "extremes": extremes[between(0, 4)],
    }


def own_part(tensor, group=None):
    """Uneven, and empty on rank 1 of more than two."""
    size, rank = instep.world_size(group=group), instep.rank(group=group)
    cuts = [len(tensor) * (each + 1) ** 2 // size**2 for each in range(size - 1)]
    if size > 2:
        cuts[1] = cuts[0]
    return tensor.tensor_split(cuts)[rank]


def by_id(rows, ids):
    return rows[np.unique(ids.numpy(), return_index=True)[1]]


def best_of(scores, ids, k):
    highest = {}
    for score, each in zip(scores.tolist(), ids.tolist(), strict=True):
        highest[each] = max(score, highest.get(each, score))
    order = sorted(highest, key=lambda each: (-highest[each], each))[:k]
    return [highest[each] for each in order], order


def check_against_serial(group=None):
    size, rank = instep.world_size(group=group), instep.rank(group=group)
    for count, shape in [(1, ()), (11, (2, 3)), (700, (1,)), (40_000, (9,))]:
        rows = torch.arange(count * torch.Size(shape).numel()).double().view(count, *shape)
        own = own_part(rows, group)
        assert torch.equal(instep.all_gather_rows(own, group=group), rows)
        for name, ids in id_sets(count).items():
            own_ids, root = own_part(ids, group), count % size
            expected = by_id(rows, ids)
            assert torch.equal(instep.all_gather_rows(own, own_ids, group=group), expected), name
            whole = instep.gather_rows(own, own_ids, root=root, group=group)
            assert torch.equal(whole, expected) if rank == root else whole is None, name
    for name, ids in id_sets(5000).items():
        scores = (ids.roll(1) % 97).float()
        for k in (0, 1, 600, 10**30):
            best = instep.top_k(own_part(scores, group), own_part(ids, group), k, group=group)
            assert (best[0].tolist(), best[1].tolist()) == best_of(scores, ids, k), name


def test_a_plain_process():
    check_against_serial()


@pytest.mark.parametrize("ranks", [2, 5])
def test_rows_and_scores_equal_one_process(ranks, hosts):
    run(check_against_serial, ranks, hosts=hosts)


def test_a_subgroup_of_a_gloo_job():
    def job():
        group = dist.new_group([0, 2])
        if instep.rank() != 1:
            check_against_serial(group)

    run(job, 3, backend="gloo")


def test_ranks_with_nothing_to_add():
    def job():
        rank = instep.rank()
        for nothing in (None, torch.tensor([]), torch.empty(0, 7)):
            rows = [torch.tensor([1, 2]), nothing, torch.tensor([3])][rank]
            whole = instep.gather_rows(rows, root=1)
            assert whole.tolist() == [1, 2, 3] if rank == 1 else whole is None
            for no_ids in (None, []):
                ids = [[2, 0], no_ids, [1]][rank]
                assert instep.all_gather_rows(rows, ids, expect=3).tolist() == [2, 3, 1]
                scores, best = instep.top_k(rows, ids, 2)
                assert (scores.dtype, scores.tolist(), best.tolist()) == (
                    torch.int64,
                    [3, 2],
                    [1, 0],
                )
        assert instep.all_gather_rows(None, expect=0).shape == (0,)
        empty = instep.all_gather_rows(torch.empty(0, 4, dtype=torch.int8) if rank else None)
        assert (empty.shape, empty.dtype) == ((0, 4), torch.int8)
        assert instep.all_gather_rows(torch.empty(2, 0), [rank, 7]).shape == (4, 0)
        scores, best = instep.top_k(None, None, 3)
        assert (len(scores), len(best), best.dtype) == (0, 0, torch.int64)

    run(job, 3)


def test_any_dtype_and_layout():
    def job():
        rank = instep.rank()
        numbers, ids = torch.arange(24.0).view(4, 6) % 7, [3, 0, 2, 1]
        dtypes = [torch.bool, torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.complex128]
        views = [numbers.t()[:4], numbers[:, ::2], torch.complex(numbers, numbers).conj()]
        for rows in [*(numbers.to(dtype) for dtype in dtypes), *views]:
            half = slice(2 * rank, 2 * rank + 2)
            whole = instep.all_gather_rows(rows[half], np.array(ids, np.uint8)[half])
            assert whole.dtype == rows.dtype
            assert torch.equal(whole.cdouble(), rows.cdouble()[[1, 3, 2, 0]])
        assert instep.all_gather_rows(np.arange(2)[::-1], range(rank, 4, 2)).tolist() == [
            1,
            1,
            0,
            0,
        ]

    run(job, 2)


def test_a_padding_sampler_does_not_change_an_accuracy():
    def job():
        ids = torch.tensor(list(torch.utils.data.DistributedSampler(range(3), shuffle=False)))
        return instep.all_gather_rows((ids == 0).double(), ids, expect=3).mean().item()

    assert run(job, 2) == [1 / 3, 1 / 3]


def test_top_k_is_exact():
    def job():
        rank = instep.rank()
        for values, dtype in [
            ([1.0, 1 + 2**-52, 1 + 2**-51, -float("inf")], torch.float64),
            ([2**62, 2**62 + 1, 2**62 + 2, LOWEST], torch.int64),
            ([1, 2**63, 2**63 + 1, 0], torch.uint64),
            ([1.0, 1.5, float("inf"), -2.0], torch.bfloat16),
            ([-3, 0, 100, -128], torch.int8),
        ]:
            scores, ids = instep.top_k(
                torch.tensor(values[rank::2], dtype=dtype), [rank, rank + 2], 9
            )
            assert (scores.dtype, ids.tolist()) == (dtype, [2, 1, 0, 3])
            assert scores.tolist() == sorted(values, reverse=True)
        # One id has the 5,000 highest scores of each rank.
        ids = torch.cat([torch.full((5000,), 7), torch.arange(10, 14) + 4 * rank])
        scores = -torch.arange(5004.0, requires_grad=True)
        assert instep.top_k(scores, ids, 4)[1].tolist() == [7, 10, 14, 11]

    run(job, 2)


def test_expect_names_what_is_wrong_on_every_rank():
    def job():
        rank = instep.rank()
        for ids, expect, message in [
            ([[0, 1], [1, 3]], 4, r"expected ids 0 to 3, but 1 is missing \(2\)"),
            (
                [[0, 9], [-4, 3]],
                8,
                r"6 are missing \(1, 2, 4 to 7\) and 2 are out of range \(-4, 9",
            ),
            ([[0, 1], [2, 4]], 4, r"1 is missing \(3\) and 1 is out of range \(4\)"),
            ([[0, 1], [2, 3]], 10**15, r"missing \(4 to 999999999999999\)"),
            ([range(0, 99, 3), range(1, 99, 3)], 99, r"33 are missing \(2, 5, 8, .*, \.\.\.\)"),
            ([[], []], 2, r"2 are missing \(0, 1\)"),
        ]:
            for call in (instep.gather_rows, instep.all_gather_rows):
                with pytest.raises(ValueError, match=message):
                    call(torch.ones(len(ids[rank])), ids[rank], expect=expect)
        with pytest.raises(ValueError, match="expected 3 rows, but the ranks have 4"):
            instep.gather_rows(torch.ones(2), expect=3)
        assert len(instep.all_gather_rows(torch.ones(2), expect=4)) == 4

    run(job, 2)


def test_a_bad_argument_reaches_every_rank_and_the_group_lives_on():
    def job():
        rows, nan = torch.ones(2), torch.tensor([1, torch.nan])
        good = {
            instep.gather_rows: {"rows": rows, "ids": [0, 1]},
            instep.top_k: {"scores": rows, "ids": [0, 1], "k": 1},
        }
        for call, bad, error, message in [
            (instep.gather_rows, {"rows": [1, 2]}, TypeError, "rows must be a tensor, not list"),
            (instep.gather_rows, {"rows": rows[0]}, ValueError, "first dimension"),
            (instep.gather_rows, {"rows": rows.to_sparse()}, TypeError, "dense"),
            (instep.gather_rows, {"rows": None}, ValueError, "0 rows, but 2 ids"),
            (instep.gather_rows, {"rows": torch.nn.Parameter(rows)}, ValueError, "global_step"),
            (instep.gather_rows, {"ids": [0.0, 1.0]}, TypeError, "ids must be integers"),
            (instep.gather_rows, {"ids": ["a", "b"]}, TypeError, "ids must be"),
            (instep.gather_rows, {"ids": [0, 2**70]}, TypeError, "64-bit"),
            (instep.gather_rows, {"ids": np.array([0, 2**63], np.uint64)}, ValueError, "int64"),
            (instep.gather_rows, {"ids": [[0], [1]]}, ValueError, "one dimension"),
            (instep.gather_rows, {"root": 2}, ValueError, "root is 2"),
            (instep.gather_rows, {"root": None}, TypeError, "root must be an integer"),
            (instep.gather_rows, {"expect": -1}, ValueError, "expect must not be negative"),
            (instep.top_k, {"scores": nan, "ids": [5, 41]}, ValueError, "id 41 is NaN"),
            (instep.top_k, {"scores": torch.ones(2, 1)}, ValueError, "one dimension"),
            (instep.top_k, {"scores": rows.cfloat()}, TypeError, "real"),
            (instep.top_k, {"ids": None}, TypeError, "ids must be"),
            (instep.top_k, {"k": 1.0}, TypeError, "k must be an integer"),
        ]:
            with pytest.raises(error if instep.rank() else instep.RemoteError, match=message):
                call(**{**good[call], **(bad if instep.rank() else {})})
        assert len(instep.all_gather_rows(rows)) == 4

    run(job, 2)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda odd: instep.gather_rows(torch.ones(1, 2 + odd, 3 - odd)), "float32[*, 3, 2]"),
        (lambda odd: instep.all_gather_rows(torch.tensor([1 if odd else 1.0])), "int64[*]"),
        (lambda odd: instep.gather_rows(torch.ones(1), [0] if odd else None), "rows with ids"),
        (lambda odd: instep.gather_rows(torch.ones(1), root=int(odd)), "root=1"),
        (lambda odd: instep.top_k(torch.ones(1), [0], 1 + odd), "k=2"),
        (lambda odd: instep.top_k(torch.tensor([1 if odd else 1.0]), [0], 1), "int64[*]"),
    ],
)
def test_ranks_that_disagree(call, words):
    for outcome in launch(lambda: call(instep.rank() == 1), 3):
        assert isinstance(outcome.error, instep.MismatchError), outcome.traceback
        assert words in str(outcome.error)
        assert outcome.error.ranks == [1]


def test_the_root_holds_the_rows_only_once():
    def job():
        rows, ids = torch.ones(8192, 1024), torch.arange(instep.rank(), 16384, 2)
        instep.gather_rows(rows[:1], ids[:1])
        before = reset_peak_memory()
        instep.gather_rows(rows, ids)
        return (peak_memory() - before) / (2 * rows.nbytes)

    root, sender = run(job, 2)
    assert 0.9 < root < 1.15
    assert sender < 0.1


def test_rows_come_back_on_their_device(rig):
    def job():
        rows = None if instep.rank() else torch.tensor([1.0, 2.0], device=rig.device)
        ids = None if instep.rank() else torch.tensor([1, 0], device=rig.device)
        results = [instep.all_gather_rows(rows, ids), *instep.top_k(rows, ids, 1)]
        assert all(result.device.type == rig.device for result in results)
        assert [result.tolist() for result in results] == [[2, 1], [2], [0]]

    run(job, 2, backend=rig.backend)
