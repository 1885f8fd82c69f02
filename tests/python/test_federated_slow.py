"""`asynchronous` with clients of uneven speed, simulated clients, FedProx and checkpoints."""

import math
import time
import warnings

import pytest
import torch

import federated_kit as kit
from federated_kit import Numbers, add_one, assert_close, copy_of, network
from harness import die, launch, run, wait_for
from instep import federated


@pytest.mark.parametrize("strategy", [None, federated.FedBuff(), federated.FedAsync()], ids=repr)
def test_a_slow_client_counts_by_its_weight_or_is_warned_of(strategy, tmp_path):
    def train(model, client):
        """Client 1 reports once, and client 0 all the other times."""
        while not (tmp_path / f"{client.id}").exists() and client.round == client.id:
            time.sleep(0.005)
        model.w.data.fill_(4 * client.id)
        return [3, 1][client.id]

    def job():
        model = Numbers()
        with warnings.catch_warnings(record=True) as caught:
            for update in federated.asynchronous(model, train, updates=60, strategy=strategy):
                if update.number in (0, 59):
                    (tmp_path / f"{update.number // 59}").touch()
        return model.value, [str(each.message) for each in caught]

    (value, said), _ = run(job, 2)
    if strategy is None:
        assert (value, said) == (1, [])
    else:
        assert "client 1 on rank 1 has 25% of the weight, but made 1 of 60 updates" in said[0]


def counting(updates, checkpoint=None, clients=5, fatal=None):
    def train(model, client):
        assert client.state.get("turns", 0) == client.round
        if client.round == fatal:
            die()
        client.state["turns"] = client.round + 1
        model.w.data.fill_(client.id + client.round)
        time.sleep(0.002)
        return 1 + client.id, {"turn": client.round}

    model = Numbers()
    options = {"clients": clients, "strategy": federated.Latest(), "checkpoint": checkpoint}
    done = federated.asynchronous(model, train, updates=updates, **options)
    return [(each.number, each.client, each.metrics["turn"]) for each in done], model.value


@pytest.mark.parametrize("clients", [2, 40])
def test_simulated_clients_keep_their_state_and_models_across_a_resume(clients, tmp_path, hosts):
    results = run(counting, 2, 50, tmp_path, clients, hosts=hosts)
    results += run(counting, 3, 70, tmp_path, clients, hosts=hosts)
    history = sorted(update for own, _ in results for update in own)
    assert [number for number, *_ in history] == list(range(70))
    latest = {client: turn for _, client, turn in history}
    assert sum(latest.values()) + len(latest) == 70
    mean = sum((1 + c) * (c + turn) for c, turn in latest.items()) / sum(1 + c for c in latest)
    assert [value for _, value in results[2:]] == pytest.approx([mean] * 3)
    assert counting(70, tmp_path, clients) == ([], results[-1][1])
    with pytest.raises(ValueError, match="already 70 updates on"):
        counting(60, tmp_path, clients)


def test_a_killed_run_resumes(tmp_path):
    assert launch(counting, 1, 30, tmp_path, 5, 4)[0].exit_code == -9
    history, value = counting(30, tmp_path)
    unbroken, expected = counting(30)
    assert 10 <= len(history) < 30 and history == unbroken[-len(history) :] and value == expected


def test_the_seed_decides_the_order_and_the_random_numbers():
    def trained(seed):
        model = network()
        updates = federated.asynchronous(model, kit.noisy_train, updates=8, clients=4, seed=seed)
        return [update.client for update in updates], model[0].bias.tolist()

    assert trained(1) == trained(1)
    assert all(one != other for one, other in zip(trained(1), trained(2), strict=True))


@pytest.mark.parametrize("strategy", [federated.FedProx(0.7), federated.Latest(mu=0.7)], ids=repr)
def test_fedprox_pulls_as_it_does_in_rounds(strategy):
    model, expected = network(), network()
    list(federated.asynchronous(model, kit.train, updates=3, strategy=strategy))
    list(federated.rounds(expected, kit.train, rounds=3, strategy=federated.FedProx(0.7)))
    assert_close(copy_of(model), copy_of(expected))


def test_some_unusable_clients_do_not_end_the_run():
    def job():
        model = Numbers()

        def train(model, client):
            return add_one(model, client) * (client.id == 4)

        options = {"clients": 6, "strategy": federated.FedBuff(1)}
        list(federated.asynchronous(model, train, updates=5, **options))
        return model.value

    assert run(job, 2) == [5, 5]


def test_a_lost_clients_model_counts_no_more(tmp_path):
    def train(model, client):
        if client.id == 1 and client.round == 1:
            (tmp_path / "dying").touch()
            die()
        if client.id == 0:
            wait_for(tmp_path / "dying")
        model.w.data.fill_(4 * client.id)
        return 1

    def job():
        model = Numbers()
        with warnings.catch_warnings(record=True):
            for update in federated.asynchronous(model, train, updates=10**9):
                if update.lost:
                    break
        return model.value

    assert launch(job, 2)[0].value == 0


def test_a_huge_or_infinite_value_leaves_no_trace_in_later_means():
    def train(model, client):
        passing = [1e300, 1e200, 1e290, 1e285, 1e280][client.round : client.round + 1]
        model.w.data.fill_(passing[0] if passing and client.id == 2 else client.id / 3)
        return 1 + client.id

    model = Numbers()
    model.register_buffer("mask", torch.tensor(-math.inf))
    list(federated.asynchronous(model, train, updates=24, clients=4))
    assert (model.value, model.mask) == (pytest.approx(20 / 30, rel=1e-15), -math.inf)


@pytest.mark.parametrize("strategy", [federated.FedBuff(), federated.Latest()], ids=repr)
def test_the_default_goes_on_from_a_checkpoint_of_format_version_2(strategy, tmp_path):
    def start(updates, strategy=None):
        model, options = Numbers(), {"clients": 2, "strategy": strategy, "checkpoint": tmp_path}
        done = federated.asynchronous(model, add_one, updates=updates, **options)
        return [each.number for each in done], model.value

    start(2, federated.FedBuff())
    saved = torch.load(path := tmp_path / "asynchronous.pt")
    del saved["files"], saved["remainders"]
    saved["strategy"] = {"turns": [1, 1], "latest": {}}
    if is_latest := strategy == federated.Latest():
        saved["strategy"]["latest"] = {id: (1.0, Numbers(1).w.data) for id in range(2)}
        saved["settings"]["strategy"], saved["tuning"] = "Latest", {"mu": "0.0"}
    torch.save({**saved, "version": 2}, path)
    assert start(3) == ([2], 1.5 if is_latest else 2)
    assert start(4) == ([3], 2.25 if is_latest else 2.5)
