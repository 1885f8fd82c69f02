"""What a client keeps, reports and may do to the model, and how it may fail."""

import collections
import dataclasses
import gc
import math
import pickle
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import federated_kit as kit
import instep
from federated_kit import Numbers, add_one, assert_close, copy_of, network
from harness import peak_memory, reset_peak_memory, run
from instep import federated


def personal(rounds=6, checkpoint=None, strategy=federated.Scaffold, clients=5):
    def train(model, client):
        time.sleep(0.002 * ((client.id + instep.rank()) % 3))
        client.state["seen"] = [*client.state.get("seen", []), client.round]
        weight = kit.noisy_train(model, client)
        return weight, {"loss": kit.loss_of(model, client.id), "visits": len(client.state["seen"])}

    def test(model, client):
        assert not model.training
        seen = client.state.pop("seen", [])
        return 1 + client.id, {"loss": kit.loss_of(model, client.id), "seen": sum(seen)}

    model = network(instep.rank())
    options = {"clients": clients, "fraction": 0.6, "local": ["3.*", "1.running_*"]}
    records = federated.rounds(
        model, train, rounds=rounds, strategy=strategy(), checkpoint=checkpoint, **options
    )
    history = [(each.clients, each.metrics, each.evaluate(test)) for each in records]
    return history, copy_of(model)


def test_results_have_the_same_bits_on_any_ranks_and_across_a_resume(tmp_path, hosts):
    history, state = personal()
    visits = collections.Counter()
    for number, (clients, _, tested) in enumerate(history):
        visits.update(dict.fromkeys(clients, number))
        assert tested["seen"] == pytest.approx(sum((1 + c) * n for c, n in visits.items()) / 15)
    assert torch.equal(state["3.weight"], network()[3].weight)
    assert run(personal, 2, 3, tmp_path, hosts=hosts)[1][0] == history[:3]
    for theirs in run(personal, 3, 6, tmp_path, hosts=hosts):
        assert theirs[0] == history[3:]
        assert_close(theirs[1], state, 0)
    assert len(list((tmp_path / "rounds.clients").iterdir())) == len(visits)


def test_ranks_as_clients_give_what_simulated_ones_do():
    history, state = personal(3, None, federated.FedAdam, 3)
    theirs = run(personal, 3, 3, None, federated.FedAdam, None)[2]
    assert theirs[0] == history
    assert_close(theirs[1], state, 0)


def test_each_client_has_its_own_local_tensors_and_metrics_are_weighted():
    def train(model, client):
        model.own.w.data += client.id
        model.shared.w.data += client.id
        return 1 + client.id, {"own": model.own.value, **({"rare": 7} if client.id else {})}

    model = nn.ModuleDict({"shared": Numbers(), "own": Numbers(10)})
    model.alias = model.own
    first, last = federated.rounds(model, train, rounds=2, clients=3, local=["alias.*"])
    assert first.metrics == pytest.approx({"own": 10 + 8 / 6, "rare": 7})
    values = last.evaluate(lambda model, client: (1, {client.id: model.own.value}))
    assert values == {0: 10, 1: 12, 2: 14}
    each = last.evaluate(lambda model, _: (1, {"own": model.own.value}), each=True)
    assert each == {id: {"own": value} for id, value in values.items()}
    assert (model.own.value, model.shared.value) == (10, pytest.approx(16 / 6))
    assert pickle.loads(pickle.dumps(last)) == last and dataclasses.asdict(last)["weight"] == 6
    assert last.epsilon is None
    with pytest.raises(ValueError, match="round 0 cannot be evaluated"):
        first.evaluate(lambda *_: 1)


@pytest.mark.parametrize(
    "strategy", [federated.FedAdam, federated.Median, lambda: federated.Krum(0)]
)
def test_a_model_may_be_all_local(strategy):
    def job():
        options = {"clients": 3, "local": "*", "strategy": strategy()}
        *_, last = federated.rounds(Numbers(), add_one, rounds=2, **options)
        return last.evaluate(lambda model, _: (1, {"value": model.value}))

    assert run(job, 2) == [{"value": 2}] * 2


def test_states_are_spread_over_the_ranks_also_with_a_checkpoint(tmp_path):
    def train(model, client):
        time.sleep(0.02)
        gc.collect(1)  # torch 2.9 leaves what it has saved in a reference cycle.
        client.state["large"] = torch.full((1 << 18,), float(client.round))
        return 1

    def job(rounds):
        start = reset_peak_memory()
        list(federated.rounds(Numbers(), train, rounds=rounds, clients=90, checkpoint=tmp_path))
        return (peak_memory() - start) >> 20

    # A rank holds its 30 MiB twice in the second round. With all states it would hold 90 and 180.
    assert max(run(job, 3, 1)) < 75
    assert max(run(job, 3, 2)) < 85


def meddle(model):
    model[0].requires_grad_(False)
    model[1].momentum = 0.9
    model[1].eval()
    model.register_forward_hook(lambda module, inputs, output: 2 * output)
    model[3].bias.register_hook(torch.neg)
    model[3].weight.data = model[3].weight.data.clone()
    model[2] = nn.ReLU()
    model.scale += 1
    model.log["calls"].append(1)
    model.note = "mine"


@pytest.mark.parametrize(
    "misdeed",
    [
        meddle,
        nn.Module.float,
        lambda model: parametrizations.weight_norm(model[0]),
        lambda model: model.pop(3),
    ],
    ids=["meddles", "casts", "parametrizes", "removes"],
)
def test_nothing_that_a_client_does_to_the_model_reaches_the_next(misdeed):
    def trained(act):
        def train(model, client):
            assert (model.scale, model.log, hasattr(model, "note")) == (1, {"calls": []}, False)
            if client.id == 0:
                act(model)
                return 0
            return kit.train(model, client)

        model = network()
        model.scale, model.log = torch.ones(()), {"calls": []}
        for round in federated.rounds(model, train, rounds=2, clients=3, keep_going=True):
            assert list(round.failed) == ([] if act in (meddle, id) else [0])
        return copy_of(model)

    assert_close(trained(misdeed), trained(id), 0)


def test_failed_clients_are_left_out_and_keep_their_old_state():
    def train(model, client):
        client.state["turns"] = client.state.get("turns", 0) + 1
        model.w.data += [1, 100, math.nan, 100][client.id] if client.round else 1
        if client.round and client.id == 1:
            raise KeyError("no such patient")
        return -1 if client.round and client.id == 3 else 1

    def test(model, client):
        return 1 / client.id, {client.id: client.state["turns"]}

    def job():
        model = Numbers()
        _, last = federated.rounds(model, train, rounds=2, clients=4, keep_going=True)
        assert (last.rejected, list(last.failed), model.value) == ([2], [1, 3], 2)
        assert last.failed[1] == "KeyError: 'no such patient'"
        with warnings.catch_warnings(record=True) as caught:
            assert last.evaluate(test) == {1: 1, 2: 1, 3: 1}
        assert (
            ("clients [0] failed" in str(caught[0].message)) if instep.rank() == 0 else not caught
        )
        with pytest.raises(ValueError, match=r"clients \[0, 1\] failed .*ZeroDivisionError"):
            list(federated.rounds(model, lambda *_: 1 / 0, rounds=1, keep_going=True))

    run(job, 2)


@pytest.mark.parametrize("cause", ["absent", "diverged", "raised"])
@pytest.mark.parametrize("strategy", [federated.FedAvgM, federated.Median])
def test_an_unlucky_draw_leaves_the_model_as_it_was(cause, strategy, tmp_path):
    def train(model, client):
        model.w.data += math.nan if client.round == 1 and cause == "diverged" else 1
        return 1 if client.round != 1 else {"absent": 0, "diverged": 1}[cause]

    model = Numbers()
    options = {"clients": 10, "fraction": 0.2, "keep_going": True, "checkpoint": tmp_path}
    with pytest.warns(UserWarning, match="round 1 has no usable update"):
        records = federated.rounds(model, train, rounds=2, strategy=strategy(), **options)
        assert [(each.weight, model.value) for each in records] == [(2, 1), (0, 1)]
    assert torch.load(tmp_path / "rounds.pt")["rounds"] == 2


def test_bad_settings_and_results_are_named(tmp_path):
    def keeps_an_array(model, client):
        client.state["array"] = np.zeros(2)
        return 1

    list(federated.rounds(Numbers(), keeps_an_array, rounds=2))
    for kind, words, options in [
        (ValueError, r"'head\.\*' in local matches no", {"local": ["w", "head.*"]}),
        (TypeError, "local must be a list", {"local": 3}),
        (TypeError, "metrics that train returns", {"train": lambda *_: (1, 0.5)}),
        (TypeError, "the metric 'loss'", {"train": lambda *_: (1, {"loss": "low"})}),
        (TypeError, r"client\.state may hold", {"train": keeps_an_array, "checkpoint": tmp_path}),
    ]:
        with pytest.raises(kind, match=words):
            list(federated.rounds(Numbers(), **{"train": add_one, "rounds": 1, **options}))


def test_a_damaged_or_missing_client_file_is_named(tmp_path):
    personal(1, tmp_path)
    path = next((tmp_path / "rounds.clients").iterdir())
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        personal(2, tmp_path)
    path.unlink()
    with pytest.raises(ValueError, match=r"rounds\.clients does not hold the 3 files"):
        personal(2, tmp_path)


def test_each_clients_test_set_has_its_mix_of_classes():
    labels, test_labels = torch.arange(4000) % 4, torch.arange(1000) % 4
    parts, tests = federated.partition(labels, 7, alpha=0.3, test_labels=test_labels)
    assert parts == federated.partition(labels, 7, alpha=0.3)
    assert sorted(index for test in tests for index in test) == list(range(1000))
    for part, test in zip(parts, tests, strict=True):
        wanted = labels[part].bincount(minlength=4) / 4
        assert (test_labels[test].bincount(minlength=4) - wanted).abs().max() <= 1
    with pytest.raises(ValueError, match="test_labels has the class 9"):
        federated.partition(labels, 2, test_labels=[0, 9])


def test_a_finished_checkpoint_can_be_evaluated(tmp_path):
    def job():
        done = federated.rounds(
            Numbers(),
            lambda model, c: add_one(model, c) + c.id,
            rounds=2,
            clients=3,
            local="w",
            checkpoint=tmp_path,
        )
        return len(list(done)), done.evaluate(lambda model, _: (1, {"w": model.value}), each=True)

    values = {id: {"w": 2} for id in range(3)}
    assert job() == (2, values)
    assert run(job, 2) == [(0, values)] * 2
    with pytest.raises(ValueError, match="no finished round"):
        federated.rounds(Numbers(), add_one, rounds=0).evaluate(add_one)


def test_insteps_calls_act_alone_inside_a_client():
    def seen(model, client):
        batches = instep.Loader(range(8 + client.id), global_batch_size=4)
        return 1, {"samples": sum(len(x) for x, _ in batches), "ranks": len(instep.all_gather(0))}

    def job():
        (only,) = federated.rounds(Numbers(), seen, rounds=1)
        updates = [u.metrics["ranks"] for u in federated.asynchronous(Numbers(), seen, updates=2)]
        return only.metrics, only.evaluate(seen), set(updates) <= {1}

    alone = {"samples": 8.5, "ranks": 1}
    assert run(job, 2) == [(alone, alone, True)] * 2


def test_generator_objects_are_seeded_for_each_turn_and_put_back():
    def draws(fraction):
        def train(model, client):
            seen[client.id] = own.random(), torch.rand((), generator=model.generator).item()
            return 1

        seen, own, model = {}, np.random.default_rng(), Numbers()
        model.generator, before = torch.Generator(), own.bit_generator.state
        list(federated.rounds(model, train, rounds=1, clients=6, fraction=fraction))
        assert own.bit_generator.state == before
        return seen

    everyone = draws(1.0)
    assert len({draw for pair in everyone.values() for draw in pair}) == 12
    assert draws(0.5).items() < everyone.items()


@pytest.mark.parametrize("call", ["rounds", "asynchronous"])
def test_a_client_that_keeps_giving_nan_ends_the_run_unless_that_is_allowed(call):
    def train(model, client):
        model.w.data += math.nan if client.id == 1 and client.round != 1 else 1
        return 1

    def start(**options):
        goal = {"rounds": 6} if call == "rounds" else {"updates": 8}
        return getattr(federated, call)(Numbers(), train, clients=2, **goal, **options)

    with pytest.warns(UserWarning, match="client 1 left NaN"):
        assert sum(bool(each.rejected) for each in start(keep_going=True)) >= 5
        done = []
        with pytest.raises(ValueError, match=r"client 1 has left NaN .* in 3 turns in a row"):
            done.extend(start())
    assert sum(bool(each.rejected) for each in done) == 3


def test_only_their_user_can_read_the_clients_files(tmp_path):
    personal(1, tmp_path)
    (folder := tmp_path / "rounds.clients").chmod(0o755)  # As an earlier release left it.
    personal(2, tmp_path)
    assert {path.stat().st_mode & 0o77 for path in (folder, *folder.iterdir())} == {0}


def test_what_a_killed_save_has_left_goes_before_the_next_is_written(tmp_path):
    expected = personal(2)[0]
    personal(1, tmp_path)
    kept = set((folder := tmp_path / "rounds.clients").iterdir())
    for name in ("0-2-0000abcd.pt", "4-2-0000abcd.pt", ".3-2-0000abcd.pt.0.part"):
        (folder / name).write_bytes(b"of the lost round")
    personal(1, tmp_path)
    assert set(folder.iterdir()) == kept
    assert personal(2, tmp_path)[0] == expected[1:]
