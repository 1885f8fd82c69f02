"""Random draws in datasets and callbacks: none repeats, and none depends on the ranks."""

import functools
import itertools
import random

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, get_worker_info

import instep
from harness import run

FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}
GLOBAL_DRAWS = {
    "torch": lambda: torch.rand((), dtype=torch.float64).item(),
    "numpy": lambda: np.random.normal(),
    "python": lambda: random.gauss(0, 1),
}


class Noise:
    """Has a generator of its own, as MONAI's transforms do."""

    def __init__(self):
        self.set_random_state(0)

    def set_random_state(self, seed=None, state=None):
        self.generator = np.random.RandomState(seed)

    def __call__(self):
        return self.generator.rand()


class OtherNoise(Noise):
    """Is seeded as Albumentations' are."""

    def __init__(self):
        self.set_random_seed(0)

    def set_random_state(self, random_generator, py_random):
        self.generator = random_generator

    def set_random_seed(self, seed):
        self.set_random_state(np.random.RandomState(seed), None)


class Drawing(Dataset):
    def __init__(self, *draws, first=0, length=10):
        self.draws, self.first, self.length = list(draws), first, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor(
            [draw() if index >= self.first else -1.0 for draw in self.draws], dtype=torch.float64
        )


class DrawingStream(IterableDataset):
    def __init__(self):
        self.noise = Noise()

    def __iter__(self):
        return (
            torch.tensor([random.random(), self.noise()], dtype=torch.float64) for _ in range(10)
        )


def datasets():
    noise = Noise()
    return [
        *(Drawing(draw) for draw in GLOBAL_DRAWS.values()),
        *(Drawing(draw, first=9) for draw in GLOBAL_DRAWS.values()),  # Only late in a pass.
        Subset(ConcatDataset([Drawing(Noise(), Noise(), OtherNoise())]), range(10)),
        Drawing(functools.partial(lambda: noise())),
        DrawingStream(),
    ]


def whole_pass(loader):
    parts = (instep.all_gather_rows(batch if weight else batch[:0]) for batch, weight in loader)
    return torch.cat(list(parts)).tolist()


def test_a_samples_draws_follow_from_seed_epoch_and_place_alone():
    def job(batch_size, options):
        found = []
        for dataset in datasets():
            torch.manual_seed(0)
            make = functools.partial(
                instep.Loader, dataset, global_batch_size=batch_size, **{"seed": 0} | options
            )
            loader = make()
            found.append([whole_pass(loader), whole_pass(loader), whole_pass(make(seed=1))])
            assert torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())
        return found

    (alone,) = run(job, 1, 4, {})
    for passes in alone:
        draws = [each for each in np.ravel(passes) if each != -1]
        assert len(set(draws)) == len(draws) >= 3
    assert run(job, 3, 3, {})[2] == alone
    assert run(job, 2, 4, {**FORKED, "persistent_workers": True})[1] == alone


def test_a_resumed_pass_has_the_draws_of_an_unbroken_one():
    for dataset in datasets():
        first, second = (instep.Loader(dataset, global_batch_size=3) for _ in range(2))
        batches = iter(first)
        next(batches), next(batches)
        second.load_state_dict(first.state_dict())
        assert whole_pass(second) == whole_pass(batches) != []


def test_with_keys_a_sample_keeps_its_draws():
    def job():
        keys = [at % 3 for at in range(10)]
        loader = instep.Loader(
            Drawing(random.random), global_batch_size=4, keys=keys, shuffle=True, seed=0
        )
        return sorted(whole_pass(loader))

    assert run(job, 2)[0] == job()


def test_collate_and_workers_draw_apart_and_workers_see_the_users_dataset():
    def start(_):
        info = get_worker_info()
        info.dataset.draws = [random.Random(info.seed).random]

    def job():
        options = {"global_batch_size": 4, **FORKED}
        mixing = instep.Loader(range(8), collate_fn=lambda _: torch.rand(1), **options)
        private = instep.Loader(Drawing(length=8), worker_init_fn=start, **options)
        return [len(np.unique(whole_pass(each) + whole_pass(each))) for each in (mixing, private)]

    assert run(job, 2) == [[8, 16]] * 2


def test_a_collate_fn_draws_alike_whether_or_not_the_samples_are_seeded():
    class Seeded(list):
        pass

    def draws(dataset):
        loader = instep.Loader(
            dataset, global_batch_size=3, collate_fn=lambda _: torch.rand(1), seed=0
        )
        return whole_pass(loader)

    assert draws(list(range(7))) == draws(Seeded(range(7)))


def test_getitems_may_make_the_whole_batch():
    class Whole(list):
        def __getitems__(self, indices):
            return torch.tensor(indices) + torch.rand(len(indices))

    loader = instep.Loader(Whole(range(6)), global_batch_size=3, collate_fn=lambda batch: batch)
    found = whole_pass(loader)
    assert list(map(int, found)) == list(range(6)) and len({each % 1 for each in found}) == 6


def test_predict_draws_by_index_and_anew_at_each_call():
    def job(options):
        torch.manual_seed(7 * instep.rank())
        data = Drawing(Noise(), *GLOBAL_DRAWS.values())
        with_own = lambda batch: torch.cat([batch, torch.rand(1, 1)], 1)  # noqa: E731
        calls = (instep.predict(with_own, data, batch_size=1, root=None, **options) for _ in "ab")
        return torch.cat(list(calls)).flatten().tolist()

    (alone,) = run(job, 1, {})
    assert len(set(alone)) == 2 * 10 * 5
    assert run(job, 3, {}) == [alone] * 3
    assert run(job, 2, FORKED) == [alone] * 2


def test_prepare_draws_by_source(tmp_path):
    def job(name, sources, version=1):
        noise = Noise()

        def cut(_):
            for _ in range(2):
                yield [draw() for draw in (noise, *GLOBAL_DRAWS.values())]

        before = random.getstate()
        dataset = instep.prepare(sources, cut, cache=tmp_path / name, version=version)
        assert random.getstate() == before
        return list(dataset)

    alone = job("alone", range(5))
    assert len(set(itertools.chain(*alone, *job("alone", range(5), 2)))) == 80
    assert run(job, 3, "three", range(5)) == [alone] * 3
    assert job("one", [3]) == alone[6:8]


def test_a_sampler_may_draw_from_numpys_generator():
    class Sampler:
        def __iter__(self):
            return iter(np.random.permutation(12).tolist())

    def job():
        np.random.seed(instep.rank())
        loader = instep.Loader(range(12), global_batch_size=4, sampler=Sampler())
        return whole_pass(loader), whole_pass(loader)

    first, second = run(job, 2)[0]
    assert first != second and sorted(first) == sorted(second) == list(range(12))


def test_an_order_of_a_version_1_state_from_the_programs_numpy_seed_still_resumes():
    class Sampler:
        def __iter__(self):
            return iter(np.random.permutation(12).tolist())

    order = np.random.RandomState(5).permutation(12).tolist()
    saving = instep.Loader(range(12), global_batch_size=4, sampler=order)
    next(iter(saving))
    loader = instep.Loader(range(12), global_batch_size=4, sampler=Sampler())
    loader.load_state_dict(saving.state_dict())
    np.random.seed(5)
    assert whole_pass(loader) == order[4:]
