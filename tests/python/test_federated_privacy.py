import dataclasses
import math
import pickle
import sys

import pytest
import scipy.stats
import torch
from torch import nn

import federated_kit as kit
from federated_kit import Numbers, add_one, network
from harness import command, run
from instep import federated
from instep.federated import Privacy


def changes(privacy, train=lambda *_: 1, length=5, **options):
    """Each round's clients, and what it did to the model."""
    model, history = Numbers(length=length), []
    privacy = dataclasses.replace(privacy, reveal=True)
    records = federated.rounds(model, train, privacy=privacy, keep_going=True, **options)
    before = model.w.detach().clone()
    for round in records:
        history.append((round.clients, (model.w - before).tolist()))
        before = model.w.detach().clone()
    return history


@pytest.mark.parametrize(("accountant", "epsilon"), [("rdp", 2.101), ("pld", 1.828)])
def test_the_budget_is_dp_accountings_and_survives_a_resume(accountant, epsilon, tmp_path):
    def last(rounds, noise=1.0):
        privacy = noise and Privacy(1.0, noise, 1e-5, accountant=accountant)
        options = {"clients": 100, "fraction": 0.01, "checkpoint": tmp_path}
        return list(
            federated.rounds(Numbers(), add_one, rounds=rounds, privacy=privacy, **options)
        )[-1]

    assert 0 < last(1).epsilon < epsilon
    path = tmp_path / "rounds.pt"
    torch.save({**torch.load(path), "rounds": 999}, path)
    for other in (2.0, None):
        with pytest.raises(ValueError, match="is of a run with privacy="):
            last(1000, other)
    assert pickle.loads(pickle.dumps(last(1000))).epsilon == pytest.approx(epsilon, abs=5e-4)


def test_changes_are_clipped_count_alike_and_are_divided_by_the_expected_number():
    def train(model, client):
        model.w.data += torch.tensor([[30, 40], [0, 1], [math.nan, 0], [9, 9]][client.id])
        return [1, 1000, 1, 0][client.id]

    parts = torch.tensor([[3.0, 4], [0, 1], [0, 0], [0, 0]])
    with pytest.warns(UserWarning, match="The model gets only noise"):
        history = changes(Privacy(5, 0, 0.1, seed=1), train, 2, rounds=40, clients=4, fraction=0.4)
    for clients, change in history:
        assert change == pytest.approx((parts[clients].sum(0) / 1.6).tolist())
    assert len({len(clients) for clients, _ in history}) > 3


def test_draws_and_noise_have_their_distributions_even_without_clients():
    history = changes(Privacy(2, 3, 0.1, seed=0), length=101, rounds=300, clients=20, fraction=0.1)
    counts = torch.tensor([len(clients) for clients, _ in history], dtype=torch.float64)
    assert (counts.mean(), counts.var()) == pytest.approx((2, 1.8), abs=0.35)
    for is_empty in (True, False):
        noise = [x for clients, change in history if is_empty != bool(clients) for x in change]
        assert scipy.stats.kstest(torch.tensor(noise) / (2 * 3 / 2), "norm").pvalue > 0.001


def test_only_a_seed_makes_a_run_repeat_and_a_resume_takes_new_noise(tmp_path):
    def job(seed, rounds=4, checkpoint=None):
        options = {"clients": 60, "fraction": 0.5, "checkpoint": checkpoint}
        return changes(Privacy(1, 1, 0.1, seed=seed), add_one, rounds=rounds, **options)

    unbroken = job(7)
    assert job(7, 2, tmp_path) + run(job, 3, 7, 4, tmp_path)[1] == unbroken
    runs = [unbroken, job(8), job(None), run(job, 2, None)[1]]
    assert len({str(clients) for each in runs for clients, _ in each}) == 16
    assert len({round(change[0] - change[1], 12) for each in runs for _, change in each}) == 16


def test_a_change_that_privacy_cannot_cover_is_refused_by_name():
    def train(model, client):
        return kit.train(model.requires_grad_(True), client)

    def start(model, **options):
        list(federated.rounds(model, train, rounds=1, privacy=Privacy(1, 1, 0.1), **options))

    with pytest.raises(ValueError, match=r"changes the buffer '1\.running_mean'"):
        start(model := network())
    model[0].requires_grad_(False)
    with pytest.raises(ValueError, match=r"changes the frozen '0\."):
        start(model, local=["1.*"])
    kit.assert_close(kit.copy_of(model), kit.copy_of(network()), 0)
    start(network(), local=["1.*"])


@pytest.mark.filterwarnings("error")
def test_a_round_shows_nothing_without_noise_unless_asked_to():
    def train(model, client):
        model.w.data += math.nan if client.id else 1
        return 1234, {"share_ill": 0.731}

    def only(**options):
        privacy = Privacy(1, 1, 0.1, **options)
        return next(federated.rounds(Numbers(), train, rounds=1, clients=2, privacy=privacy))

    veiled = only()
    for name in ("clients", "rejected", "failed", "weight", "metrics"):
        with pytest.raises(ValueError, match=rf"round\.{name} gets no noise.*reveal=True"):
            getattr(veiled, name)
    with pytest.raises(ValueError, match="gets no noise"):
        veiled.evaluate(train)
    assert repr(veiled) == "Round(number=0)" and b"share_ill" not in pickle.dumps(veiled)
    assert pickle.loads(pickle.dumps(veiled)) == veiled and veiled.epsilon > 0
    with pytest.warns(UserWarning, match="client 1 left NaN"):
        assert only(reveal=True).metrics == {"share_ill": 0.731}


@pytest.mark.parametrize(
    "strategy", [federated.Scaffold(), federated.Median(), federated.Krum(0)], ids=repr
)
def test_a_strategy_that_needs_more_than_the_mean_is_refused(strategy):
    with pytest.raises(ValueError, match="privacy cannot cover"):
        options = {"clients": 5, "strategy": strategy, "privacy": Privacy(1, 1, 0.1)}
        federated.rounds(nn.Linear(1, 1), add_one, rounds=1, **options)


@pytest.mark.parametrize("arguments", [(0, 1, 0.1), (1, -1, 0.1), (1, 1, 0), (1, 1, 1)])
def test_bad_settings_are_refused(arguments):
    with pytest.raises(ValueError, match="must be"):
        Privacy(*arguments)


def test_only_privacy_needs_the_extra():
    program = "import sys; sys.modules['dp_accounting'] = None; import instep; "
    done = command(
        sys.executable, "-c", program + "instep.federated.Privacy(1, 1, 0.1)", check=False
    )
    assert "ImportError: Privacy needs dp-accounting" in done.stderr
