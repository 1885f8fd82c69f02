"""A Loader's batches in real training code: streams, any sizes, small shares and stand-ins."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

import instep
from harness import peak_memory, reset_peak_memory, run
from instep._loading.shares import EvenShares


def means(loader):
    return [instep.combine(batch.mean().item() * weight, op="mean") for batch, weight in loader]


class Stream(IterableDataset):
    epoch = 0

    def __init__(self, length):
        self.length = length

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.arange(self.length, dtype=torch.float64) + 100 * self.epoch)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "multiprocessing_context": "fork"}])
def test_a_stream_gives_the_batches_of_one_process(workers):
    def job():
        for length, drop_last in itertools.product((0, 8, 9), (False, True)):
            expected = [
                each.mean().item() for each in DataLoader(Stream(length), 4, drop_last=drop_last)
            ]
            loader = instep.Loader(
                Stream(length), global_batch_size=4, drop_last=drop_last, **workers
            )
            assert means(loader) == pytest.approx(expected)
            assert means(loader) == pytest.approx([each + 100 for each in expected])
        with pytest.raises(TypeError, match="no len"):
            len(loader)

    run(job, 3)


def test_another_stream_does_not_resume():
    first, second = (instep.Loader(Stream(9), global_batch_size=4) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    second.dataset.set_epoch = lambda _: setattr(second.dataset, "epoch", 5)
    with pytest.raises(ValueError, match="has changed"):
        list(second)


def test_a_batch_sampler_gives_global_batches_of_any_size_and_resumes():
    def make():
        sampler = RandomSampler(range(11), generator=torch.Generator().manual_seed(3))
        return instep.Loader(torch.arange(11.0), batch_sampler=BatchSampler(sampler, 4, False))

    def job():
        listed = instep.Loader(torch.arange(8.0), batch_sampler=[[0, 1, 2, 3, 4], [7], (5, 6)])
        assert (len(listed), means(listed)) == (3, pytest.approx([2, 7, 5.5]))
        first, second = make(), make()
        epochs = means(first), means(itertools.islice(first, 1))
        second.load_state_dict(first.state_dict())
        return [*epochs[0], *epochs[1], *means(second), len(second)]

    unbroken = make()
    assert run(job, 3) == [pytest.approx([*means(unbroken), *means(unbroken), 3])] * 3


def test_other_cuts_of_the_same_order_do_not_resume():
    first = instep.Loader(range(4), batch_sampler=[[0], [1, 2, 3]])
    second = instep.Loader(range(4), batch_sampler=[[0, 1], [2, 3]])
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="has changed"):
        list(second)


@pytest.mark.parametrize(
    ("dataset", "arguments", "error", "text"),
    [
        (range(4), {}, TypeError, "needs global_batch_size or batch_sampler"),
        (range(4), {"batch_sampler": [[0], []]}, ValueError, "batch 1 of batch_sampler is empty"),
        (range(4), {"batch_sampler": [0, 1]}, TypeError, "must give lists"),
        (range(4), {"batch_sampler": [[4]]}, ValueError, "batch_sampler gave index 4"),
        (range(4), {"batch_sampler": [[1 << 70]]}, ValueError, "batch_sampler gave index 1180"),
        (range(4), {"batch_sampler": [[0]], "shuffle": True}, ValueError, "not both"),
        (range(4), {"batch_sampler": [[0]], "global_batch_size": 1}, ValueError, "the place of"),
        (range(4), {"batch_sampler": [[0]], "keys": "abcd"}, ValueError, "keys would"),
        (Stream(4), {"global_batch_size": 1, "shuffle": True}, ValueError, "its own order"),
        (Stream(4), {"global_batch_size": 1, "keys": "abcd"}, ValueError, "keys would"),
    ],
)
def test_bad_arguments_are_named(dataset, arguments, error, text):
    with pytest.raises(error, match=text):
        instep.Loader(dataset, **arguments)


@given(st.integers(1, 6), st.integers(1, 20), st.data())
def test_a_short_batch_has_no_share_of_one_and_none_beyond_a_full_batchs(size, full, data):
    span = range(7, 7 + data.draw(st.integers(1, full)))
    deals = [EvenShares(rank, size, full) for rank in range(size)]
    shares = [deal(span)[0] for deal in deals if deal.weight(span)]
    assert list(itertools.chain(*shares)) == list(span)
    assert sum(deal.weight(span) for deal in deals) == pytest.approx(size)
    assert max(map(len, shares)) <= -(-full // size)
    if full > 2 * size and len(span) > 1:
        assert min(map(len, shares)) > 1


def test_batch_norm_trains_on_a_last_batch_of_three():
    def job():
        model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2))
        loader = instep.Loader(torch.arange(22.0).view(11, 2), global_batch_size=8)
        for batch, weight in loader:
            (model(batch).mean() * weight).backward()
        return len(batch), weight

    assert run(job, 2) == [(3, 2), (2, 0)]


def test_mean_takes_the_weight_of_a_step_that_was_read_ahead():
    def job():
        loader = instep.Loader(torch.tensor([1.0, 2.0, 3.0]), global_batch_size=2)
        losses = [loader.mean(x.sum(), len(x), weight=weight) for x, weight in list(loader)]
        return instep.combine(torch.stack(losses), op="mean").tolist()

    assert run(job, 2) == [[1.5, 3]] * 2


def is_refused(call, text):
    try:
        call()
    except (ValueError, instep.RemoteError) as error:
        assert text in str(error)
        return True
    return False


def test_the_weight_of_a_batch_that_collating_has_shortened_is_refused():
    def job():
        def train(samples, collate, use_mean=False):
            loader = instep.Loader(samples, global_batch_size=6, collate_fn=collate)
            ((batch, weight),) = loader
            weighted = lambda: loader.mean(batch.sum(), len(batch)) if use_mean else batch * weight  # noqa: E731
            return is_refused(weighted, "loader.mean")

        rows, readable = [torch.ones(2)] * 5, lambda x: torch.stack([y for y in x if y is not None])
        return [
            train([*rows, None], readable),
            train([*rows, rows[0]], lambda samples: torch.stack(samples[1:])),
            train([*rows, None], readable, use_mean=True),
            train([*rows, rows[0]], lambda samples: torch.stack(samples, 1)),
            train([*rows, rows[0]], torch.cat),
        ]

    assert run(job, 2) == [[0, 1, 0, 0, 0], [1, 1, 0, 0, 0]]


def test_fillers_are_dropped_by_their_ids_and_otherwise_refused():
    def job():
        told = []
        for ids, weight in instep.Loader(range(9), global_batch_size=6):
            rows = ids[:, None].double().requires_grad_()
            assert instep.all_gather_rows(rows, ids).flatten().tolist() in ([*range(6)], [6, 7, 8])
            for careless, careful in (
                (
                    lambda x=rows: instep.all_gather_rows(x),
                    lambda x=rows[: None if weight else 0]: instep.all_gather_rows(x),
                ),
                (
                    lambda x=rows: instep.combine(x.sum(), differentiable=True),
                    lambda x=rows * (weight > 0): instep.combine(x.sum(), differentiable=True),
                ),
            ):
                careful()
                told.append(is_refused(careless, "weight 0"))
        instep.all_gather_rows(torch.ones(2))
        return told

    assert run(job, 2) == [[False, False, True, True]] * 2


def test_a_metric_that_may_count_fillers_is_refused():
    def job(heeds):
        loader = instep.Loader(range(13), global_batch_size=12)
        count = sum(len(batch) for batch, weight in loader if not heeds or weight)
        return is_refused(lambda: instep.combine(count), "weight 0") or instep.combine(count)

    assert run(lambda: [job(False), job(True)], 3) == [[True, 13]] * 3


def test_many_samples_cost_no_memory_in_order_and_len_reads_no_list():
    def job():
        before = reset_peak_memory()
        loader = instep.Loader(range(1 << 28), global_batch_size=4)
        assert next(iter(loader))[0].tolist() == [0, 1, 2, 3]
        assert len(loader) == len(instep.ShardSampler(loader.dataset)) // 4 == 1 << 26
        return peak_memory() - before

    class Counted(list):
        reads = 0

        def __iter__(self):
            self.reads += 1
            return super().__iter__()

    assert run(job, 1)[0] < 200 << 20
    loader = instep.Loader(range(9), global_batch_size=2, sampler=(order := Counted(range(9))))
    assert [len(loader) for _ in loader] == [5] * 5
    assert order.reads == 2
