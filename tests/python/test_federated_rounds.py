import copy
import math
import random
import shutil
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import federated_kit as kit
import instep
from federated_kit import Numbers, add_one, assert_all_equal, assert_close, copy_of, network
from harness import die, launch, peak_memory, reset_peak_memory, run
from instep import federated

STRATEGIES = {
    "FedAvg": {},
    "FedProx": {"mu": 0.7},
    "FedAvgM": {"lr": 0.8, "momentum": 0.6},
    "FedAdam": {"lr": 0.05, "beta1": 0.8, "beta2": 0.9, "tau": 0.01},
    "Scaffold": {"lr": 0.9},
}


def serial(name, choices, clients):
    """The papers' updates, on one flat vector. It shares no code with instep."""
    given, model = STRATEGIES[name], network()
    parameters = list(model.parameters())
    x = parameters_to_vector(parameters).detach()
    buffers = {key: buffer.clone() for key, buffer in model.named_buffers()}
    m, v, c = 0, given.get("tau", 0) ** 2, 0
    own, sizes = dict.fromkeys(range(clients), 0), {}
    for chosen in choices:
        total = sum(len(kit.data_of(client)[0]) for client in chosen)
        change, means = 0, dict.fromkeys(buffers, 0)
        for client in chosen:
            model.load_state_dict(buffers, strict=False)
            y = x
            for _ in range(kit.steps_of(client)):
                vector_to_parameters(y.clone(), parameters)
                distance = (parameters_to_vector(parameters) - x).square().sum()
                loss = kit.loss_of(model, client) + given.get("mu", 0) / 2 * distance
                gradient = parameters_to_vector(torch.autograd.grad(loss, parameters))
                y = y - kit.LR * (gradient - own[client] + c)
            if name == "Scaffold":
                own[client] = own[client] - c + (x - y) / (kit.steps_of(client) * kit.LR)
            count = sizes[client] = len(kit.data_of(client)[0])
            change = change + (y - x) * count / total
            means = {key: means[key] + each.double() * count for key, each in model.named_buffers()}
        buffers = {key: mean / total for key, mean in means.items()}
        buffers["1.num_batches_tracked"] = buffers["1.num_batches_tracked"].round().long()
        mean_size = sum(sizes.values()) / len(sizes)
        c = sum(own[client] * size / mean_size for client, size in sizes.items()) / clients
        if name == "FedAvgM":
            change = m = given["momentum"] * m + change
        if name == "FedAdam":
            m = given["beta1"] * m + (1 - given["beta1"]) * change
            v = given["beta2"] * v + (1 - given["beta2"]) * change**2
            change = m / (v.sqrt() + given["tau"])
        x = x + given.get("lr", 1) * change
    vector_to_parameters(x, parameters)
    return {**copy_of(model), **buffers}


def each_strategy(clients, fraction, train=kit.train):
    results = {}
    for name, given in STRATEGIES.items():
        model, strategy = network(instep.rank()), getattr(federated, name)(**given)
        records = federated.rounds(
            model, train, rounds=4, clients=clients, fraction=fraction, strategy=strategy
        )
        results[name] = [record.clients for record in records], copy_of(model)
    return results


@pytest.mark.parametrize(("clients", "fraction"), [(7, 0.6), (None, 0.67)])
def test_each_strategy_follows_its_paper(clients, fraction, hosts):
    results = run(each_strategy, 3, clients, fraction, hosts=hosts)
    for name, (choices, state) in results[0].items():
        assert {len(chosen) for chosen in choices} == {4 if clients else 2}
        assert len({tuple(chosen) for chosen in choices}) > 1
        assert_close(state, serial(name, choices, clients or 3), 1e-9)
        assert_all_equal([result[name][1] for result in results])


def by_hand(model, client):
    for _ in range(kit.steps_of(client.id)):
        model.zero_grad()
        kit.loss_of(model, client.id).backward()
        client.correct_gradients()
        for parameter in model.parameters():
            parameter.data -= kit.LR * parameter.grad
    return len(kit.data_of(client.id)[0])


def with_closure_and_wrapper(model, client):
    class Wrapper(torch.optim.Optimizer):
        def step(self, closure):
            inner.step(closure)

    def closure():
        model.zero_grad()
        kit.loss_of(model, client.id).backward()

    inner = torch.optim.SGD(model.parameters(), lr=kit.LR)
    outer = Wrapper(model.parameters(), {})
    for _ in range(kit.steps_of(client.id)):
        outer.step(closure=closure)
    return len(kit.data_of(client.id)[0])


@pytest.mark.parametrize("train", [by_hand, with_closure_and_wrapper])
def test_corrections_reach_other_styles_of_training(train):
    for name, (choices, state) in each_strategy(3, 1, train).items():
        assert_close(state, serial(name, choices, 3), 1e-9)


def test_a_correction_that_never_applies_is_an_error():
    with pytest.raises(ValueError, match=r"call client\.correct_gradients"):
        list(federated.rounds(Numbers(), add_one, rounds=1, strategy=federated.FedProx()))


def test_buffers_are_averaged_and_never_optimised():
    def train(model, client):
        model.running_var = torch.full((2,), 0.01)  # Replaced, not written to.
        model.num_batches_tracked.fill_([10, 22][client.id])
        return [1, 3][client.id]

    model = nn.BatchNorm1d(2)
    model.running_var.fill_(0.05)
    list(federated.rounds(model, train, rounds=1, clients=2, strategy=federated.FedAdam()))
    assert torch.equal(model.running_var, torch.full((2,), 0.01))
    assert model.num_batches_tracked == 19 and model.num_batches_tracked.dtype == torch.int64


def test_unequal_clients_end_with_one_model():
    def train(model, client):
        x, y = kit.data_of(client.id, [3000, 600, 200][client.id])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(1 + client.id):
            for batch in torch.randperm(len(x)).split(100):
                optimizer.zero_grad()
                nn.functional.mse_loss(model(x[batch]), y[batch]).backward()
                optimizer.step()
        return len(x)

    def job():
        model = network(instep.rank())
        assert [each.weight for each in federated.rounds(model, train, rounds=1)] == [3800]
        return copy_of(model)

    states = run(job, 3)
    assert_all_equal(states)
    assert states[0]["1.num_batches_tracked"] == round((3000 * 30 + 600 * 12 + 200 * 6) / 3800)


def test_results_depend_on_the_seed_and_not_on_the_ranks_or_the_loop_body():
    def job(seed):
        model = network()
        before = torch.manual_seed(instep.rank()).get_state()
        choices = []
        for record in federated.rounds(
            model, kit.noisy_train, rounds=3, clients=9, fraction=0.5, seed=seed
        ):
            choices.append(record.clients)
            if instep.rank() == 0 and record.number < 2:
                model.eval()[0].bias.data += 1
        assert torch.equal(torch.get_rng_state(), before)
        return choices, copy_of(model)

    choices, state = job(1)
    for ranks in (2, 5):
        theirs = run(job, ranks, 1)[-1]
        assert theirs[0] == choices
        assert_close(theirs[1], state, 0)
    assert job(2)[0] != choices


def test_thousands_of_clients_are_handed_out_as_ranks_come_free(tmp_path):
    def job():
        ran = []

        def train(model, client):
            ran.append(client.id)
            if instep.rank() == 0 and len(ran) == 1500:
                (tmp_path / "far").touch()
            while instep.rank() == 1 and not (tmp_path / "far").exists():
                time.sleep(0.01)
            model.w.data.fill_(client.id)
            return 1

        model = Numbers()
        list(federated.rounds(model, train, rounds=1, clients=2001))
        return ran, model.value

    (first, mean), (second, _) = run(job, 2)
    assert sorted(first + second) == list(range(2001)) and len(first) >= 1500 and mean == 1000


def test_diverged_updates_are_left_out_and_a_useless_round_changes_nothing():
    def job():
        def train(model, client):
            model.w.data[:] = [math.nan, 4, -math.inf, 8, 99][client.id]
            return 0 if client.id == 4 or (client.round == 1 and client.id % 2) else 1

        model = Numbers()
        model.register_buffer("mask", torch.tensor(-math.inf))
        records = federated.rounds(model, train, rounds=2, clients=5)
        first = next(records)
        assert (first.clients, first.rejected, model.value) == ([0, 1, 2, 3, 4], [0, 2], 6)
        with pytest.raises(ValueError, match=r"round 1 has no usable update: clients \[0, 2\]"):
            next(records)
        with pytest.raises(ValueError, match="all returned the weight 0"):
            list(federated.rounds(model, lambda *given: add_one(*given) * 0, rounds=1))
        return model.value, model.mask.item()

    assert run(job, 2) == [(6, -math.inf)] * 2


def test_failures_reach_all_ranks_and_restore_the_model():
    class Explodes(federated.Strategy):
        def update(self, parameters, mean):
            return mean / 0

    def job():
        model = Numbers(1)

        def fails(model, client):
            model.w.data += 1
            if client.id == 1:
                raise KeyError("no such patient")
            return 1

        for culprit, kind, words, options in [
            (1, KeyError, "no such patient", {"train": fails}),
            (1, TypeError, "must be a number", {"train": lambda _, c: None if c.id else 1}),
            (0, ValueError, "NaN or infinity into 'w'", {"strategy": Explodes()}),
            (1, ValueError, "fraction must be", {"fraction": 1 + instep.rank()}),
        ]:
            with pytest.raises(
                kind if instep.rank() == culprit else instep.RemoteError, match=words
            ):
                list(federated.rounds(model, **{"train": add_one, "rounds": 1, **options}))
            assert model.value == 1
        with pytest.raises(instep.MismatchError, match=r"mu=1\.0"):
            federated.rounds(model, add_one, rounds=1, strategy=federated.FedProx(instep.rank()))

    run(job, 2)


def test_a_dead_rank_is_named():
    def train(model, client):
        return die() if client.id == 1 else 1

    error = launch(lambda: list(federated.rounds(Numbers(), train, rounds=1)), 2)[0].error
    assert isinstance(error, instep.PeerLostError) and error.ranks == [1]


def test_memory_does_not_grow_with_the_clients():
    def job():
        size, start = 100_000_000, reset_peak_memory()
        model = Numbers(length=size // 4, dtype=torch.float32)
        list(federated.rounds(model, add_one, rounds=1, clients=20))
        return (peak_memory() - start) / size, model.w[-1].item()

    for copies, value in run(job, 2):
        assert value == 1 and copies < 7.75


def resumable(folder, name, rounds=6, fatal=None):
    model, strategy = network(instep.rank()), getattr(federated, name)()

    def train(model, client):
        return die() if (client.round, client.id) == fatal else kit.noisy_train(model, client)

    records = federated.rounds(
        model, train, rounds=rounds, clients=4, strategy=strategy, checkpoint=folder
    )
    return [record.number for record in records], copy_of(model)


@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam", "Scaffold"])
def test_a_killed_run_resumes_on_other_ranks(name, tmp_path):
    assert any(outcome.exit_code for outcome in launch(resumable, 2, tmp_path, name, 6, (3, 2)))
    expected = resumable(None, name)[1]
    for numbers, state in run(resumable, 3, tmp_path, name):
        assert numbers == [3, 4, 5]
        assert_close(state, expected, 0)
    numbers, state = resumable(tmp_path, name)
    assert numbers == []
    assert_close(state, expected)


def test_a_kill_in_the_middle_of_saving_loses_only_that_round(tmp_path):
    def job():
        save = torch.save

        def half_save(value, file):
            save(value, file)
            if value["rounds"] == 3:
                file.truncate(file.tell() // 2)
                die()

        torch.save = half_save
        resumable(tmp_path, "FedAdam")

    assert launch(job, 1)[0].exit_code == -9
    numbers, state = resumable(tmp_path, "FedAdam")
    assert numbers == [2, 3, 4, 5] and list(tmp_path.iterdir()) == [tmp_path / "rounds.pt"]
    assert_close(state, resumable(None, "FedAdam")[1])


def test_an_unsuitable_checkpoint_is_refused_and_kept(tmp_path):
    def start(model=None, rounds=2, **options):
        model = model or Numbers()
        return list(federated.rounds(model, add_one, rounds=rounds, checkpoint=tmp_path, **options))

    start()
    path = tmp_path / "rounds.pt"
    good = path.read_bytes()
    for words, options in [
        ("seed=0", {"seed": 1}),
        ("clients=1", {"clients": 2}),
        ("strategy=FedAvg,", {"strategy": federated.FedAdam()}),
        ("another model: 'w'", {"model": Numbers(length=9)}),
        ("already 2 rounds on", {"rounds": 1}),
    ]:
        with pytest.raises(ValueError, match=words):
            start(**options)
    assert path.read_bytes() == good
    torch.save({**torch.load(path), "version": 4}, path)
    with pytest.raises(ValueError, match="format version 4"):
        start()
    path.write_bytes(good[:100])
    with pytest.raises(ValueError, match="is damaged"):
        start()


def test_a_state_that_could_not_be_resumed_is_refused_at_once(tmp_path):
    strategy = federated.Strategy()
    strategy.state["history"] = np.zeros(2)
    with pytest.raises(TypeError, match=r"strategy\.state may hold only"):
        list(federated.rounds(Numbers(), add_one, rounds=1, strategy=strategy, checkpoint=tmp_path))
    assert not any(tmp_path.iterdir())


def test_other_settings_of_the_strategy_are_refused_unless_they_are_assigned(tmp_path):
    def start(strategy, rounds):
        return federated.rounds(
            model, kit.train, rounds=rounds, strategy=strategy, checkpoint=tmp_path
        )

    model = network()
    list(start(federated.FedProx(0.01), 1))
    for rounds in (1, 2):
        with pytest.raises(ValueError, match=r"with mu=0\.01, but this one has mu=5\.0"):
            start(federated.FedProx(5), rounds)
    expected = copy.deepcopy(model)
    list(federated.rounds(expected, kit.train, rounds=1, strategy=federated.FedProx(5)))
    resumed = start(strategy := federated.FedProx(0.01), 2)
    strategy.mu = 5
    list(resumed)
    assert_close(copy_of(model), copy_of(expected))


def test_a_run_that_nothing_loops_over_is_warned_of():
    with pytest.warns(UserWarning, match=r"rounds\(\) has trained nothing"):
        federated.rounds(Numbers(), add_one, rounds=1)
    with pytest.warns(UserWarning, match=r"asynchronous\(\) has trained nothing"):
        federated.asynchronous(Numbers(), add_one, updates=1)


@pytest.mark.parametrize("version", [1, 2])
def test_scaffold_takes_over_the_variates_of_an_earlier_format(version, tmp_path):
    def train(model, client):
        model.w.grad = torch.full_like(model.w, client.id)  # So that is its variate.
        client.correct_gradients()
        shifts[client.round, client.id] = model.w.grad[0].item() - client.id
        return [10, 10, 60][client.id]

    def start(rounds):
        options = {"clients": 3, "strategy": federated.Scaffold(), "checkpoint": tmp_path}
        list(federated.rounds(Numbers(), train, rounds=rounds, **options))

    shifts, weighted = {}, (10 + 2 * 60) / 80
    start(1)
    saved = torch.load(path := tmp_path / "rounds.pt")
    shutil.rmtree(tmp_path / "rounds.clients")
    del saved["files"], saved["remainders"]
    state = saved["strategy"] = {"clients": {id: [Numbers(id).w.data] for id in range(3)}}
    if version == 1:
        state["server"] = [Numbers(1).w.data]
        del saved["tuning"], saved["frozen"], saved["clients"]
    else:
        state |= {"server": [Numbers(weighted).w.data], "weights": {0: 10.0, 1: 10.0, 2: 60.0}}
    torch.save({**saved, "version": version}, path)
    start(2)
    start(4)
    for round, server in ((1, weighted if version == 2 else 1), (3, weighted)):
        assert [shifts[round, id] + id for id in range(3)] == pytest.approx([server] * 3)
    assert torch.load(path)["strategy"]["former"] == {}


def test_the_main_file_does_not_grow_with_the_clients_that_have_trained(tmp_path):
    options = {"clients": 400, "fraction": 0.02, "checkpoint": tmp_path}
    records = federated.rounds(
        network(),
        lambda m, c: kit.train(m, federated.Client(c.id % 3, 0, 0)),
        rounds=8,
        strategy=federated.Scaffold(),
        **options,
    )
    sizes = [(tmp_path / "rounds.pt").stat().st_size for _ in records]
    assert sizes[-1] <= sizes[0] + 64


@pytest.mark.parametrize("call", ["rounds", "asynchronous"])
def test_changes_below_a_16_bit_floats_precision_add_up(call, tmp_path):
    def train(model, client):
        model.w.data[client.id] += 2**-5  # A tenth of it is less than half a step.
        return 1

    def trained(rounds, checkpoint=None):
        model = Numbers(1, 10, torch.bfloat16)
        goal = {"rounds": rounds} if call == "rounds" else {"updates": 10 * rounds}
        list(getattr(federated, call)(model, train, clients=10, checkpoint=checkpoint, **goal))
        return model.w.tolist()

    unbroken = trained(20)
    assert min(unbroken) >= 1 + 20 * 2**-5 / 10 - 2**-7
    trained(1, tmp_path)
    assert trained(20, tmp_path) == pytest.approx(unbroken, abs=0 if call == "rounds" else 2**-7)


@pytest.mark.parametrize("call", ["rounds", "asynchronous"])
def test_the_loops_body_may_validate_in_half_precision_under_inference_mode(call):
    def trained(validates):
        model = network()
        model[3].requires_grad_(False)
        goal = {"rounds": 3} if call == "rounds" else {"updates": 3}
        for each in getattr(federated, call)(model, kit.train, clients=2, **goal):
            if validates and each.number < 2:
                with torch.inference_mode():
                    model.bfloat16().eval()(torch.ones(2, 4).bfloat16())
                    model.double()
        return copy_of(model)

    assert_close(trained(True), trained(False), 0)


def test_a_clients_draws_do_not_depend_on_the_clients_before_it():
    def draws(fraction):
        def train(model, client):
            seen[client.id] = np.random.random(), random.random()
            return 1

        seen, before = {}, random.getstate()
        list(federated.rounds(Numbers(), train, rounds=1, clients=6, fraction=fraction))
        assert random.getstate() == before
        return seen

    everyone = draws(1.0)
    assert len(set(everyone.values())) == 6
    assert draws(0.5).items() < everyone.items()
