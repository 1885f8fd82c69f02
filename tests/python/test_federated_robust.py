import math

import pytest
import torch

from federated_kit import Numbers, add_one
from harness import peak_memory, reset_peak_memory, run
from instep import federated

STRATEGIES = [
    federated.Median(),
    federated.TrimmedMean(0.2),
    federated.Krum(1),
    federated.Krum(1, keep=3),
]


def combined(models):
    def train(model, client):
        model.w.data[:] = models[client.id]
        return 1 + client.id**3

    results = []
    for strategy in STRATEGIES:
        model = Numbers(length=models.shape[1], dtype=models.dtype)
        list(federated.rounds(model, train, rounds=1, clients=len(models), strategy=strategy))
        results.append(model.w.detach())
    return torch.stack(results)


def test_the_values_are_flowers(hosts):
    models = torch.tensor([0, 1, 3, 7, 12, 100], dtype=torch.float64)[:, None]
    for results in run(combined, 3, models, hosts=hosts):
        assert results.flatten().tolist() == [5, 5.75, 3, 4 / 3]


def test_many_coordinates_follow_a_serial_reference_with_the_same_bits_on_any_ranks():
    models = torch.randn(11, 20_001, generator=torch.Generator().manual_seed(0))
    scores = torch.cdist(models.double(), models.double()).square().sort().values[:, 1:9].sum(1)
    ordered, best = models.sort(0).values, models[scores.argsort()]
    results = combined(models)
    expected = [ordered[5], ordered[2:9].mean(0), best[0], best[:3].mean(0)]
    torch.testing.assert_close(results, torch.stack(expected))
    assert all(torch.equal(theirs, results) for theirs in run(combined, 3, models))


def test_a_round_goes_on_with_the_few_models_that_are_left():
    models = torch.tensor([math.nan, 2, math.inf, math.nan, math.nan])[:, None]
    assert combined(models).flatten().tolist() == [2] * 4


@pytest.mark.parametrize("strategy", STRATEGIES[::2], ids=repr)
def test_no_rank_holds_all_models(strategy):
    def job():
        start, model = reset_peak_memory(), Numbers(length=1 << 18, dtype=torch.float32)
        list(federated.rounds(model, add_one, rounds=1, clients=90, strategy=strategy))
        return (peak_memory() - start) >> 20, model.value

    for mebibytes, value in run(job, 3):
        assert mebibytes < 75 and value == 1


def test_bad_settings_are_refused_before_any_training():
    for words, options in [
        ("needs 5 clients a round, but gets 4", {"strategy": federated.Krum(1), "fraction": 0.4}),
        ("needs 11 clients a round", {"strategy": federated.Krum(1, keep=10)}),
    ]:
        with pytest.raises(ValueError, match=words):
            federated.rounds(Numbers(), add_one, rounds=1, clients=10, **options)
    with pytest.raises(ValueError, match=r"below 0\.5"):
        federated.TrimmedMean(0.5)
