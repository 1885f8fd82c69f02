"""Sites against the simulation, on Flower's own types."""

import itertools
import math
import pickle
import shutil
import time

import numpy as np
import pytest
import torch

pytest.importorskip("flwr")

from flwr.app import Array, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.supercore.task_identity import TaskIdentity

import federated_kit as kit
import instep
import instep.flower
from federated_kit import Numbers, add_one, assert_close, copy_of, network
from flower_kit import Grid
from instep import federated
from instep.flower import Sites, _post, _wire


@pytest.fixture(autouse=True)
def in_a_server_app(monkeypatch):
    monkeypatch.setattr(_post, "FIRST_QUERY", 0.05)
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


def train(model, client):
    turns = client.state["turns"] = client.state.get("turns", 0) + 1
    model[3].bias.data += np.random.random() * turns / 10
    return kit.noisy_train(model, client), {"loss": kit.loss_of(model, client.id), "turns": turns}


def evaluate(model, client):
    return 1 + client.id, {
        "loss": kit.loss_of(model, client.id),
        "turns": client.state.get("turns", 0),
    }


def grid_of(folder, sites=3, train=train):
    return Grid(folder, instep.flower.client(lambda: network(seed=99), train, evaluate), sites)


def outcome(train, rounds=3, strategy=federated.Scaffold, clients=3, model=None, **options):
    model, options = model or network(), {"local": ["1.*"], **options}
    done = federated.rounds(
        model, train, rounds=rounds, clients=clients, strategy=strategy(), **options
    )
    return (
        list(done),
        done.evaluate(evaluate, each=True),
        {k: v.tolist() for k, v in copy_of(model).items()},
    )


class Pulled(federated.Strategy):
    """With all that a strategy of one's own can have."""

    def __init__(self):
        self._strength = 0.5

    def instructions(self, client):
        return {"shift": np.float32(client), 3: (np.ones(2), self.state.get("seen", 0))}

    def correction(self, parameters, instructions):
        shift = self._strength * (
            instructions["shift"] + instructions[3][0].sum() + instructions[3][1]
        )
        pull = federated.Correction()
        pull.correct = lambda index, parameter, gradient: gradient.add_(float(shift) / 100)
        pull.report = lambda: [torch.tensor(float(shift))]
        return pull

    def collect(self, reports, clients):
        self.state["seen"] = sum(id * report[0].item() for id, report in reports.items())


@pytest.mark.parametrize(
    "options",
    [
        *({"strategy": getattr(federated, name)} for name in ("FedAdam", "FedProx", "Median")),
        {"strategy": lambda: federated.Krum(0, 2), "local": []},
        {"strategy": Pulled},
        {"strategy": federated.Scaffold, "fraction": 0.67, "seed": 5},
        {
            "strategy": federated.FedAvgM,
            "privacy": federated.Privacy(1, 0.1, 0.1, seed=0, reveal=True),
        },
    ],
    ids=lambda options: str(options["strategy"]()),
)
def test_sites_give_the_simulations_bits(options, tmp_path):
    grid = grid_of(tmp_path)
    assert outcome(Sites(grid), **options) == outcome(train, **options)
    assert grid.most_open >= 2  # They train at the same time.


def test_nothing_travels_as_a_pickle_and_a_sites_own_data_stay_there(tmp_path):
    def secretive(model, client):
        client.state["patient"] = "Ada Lovelace"
        model[1].weight.data.fill_(math.pi)
        return 1

    def record(message, reply):
        for content in (message.content, reply.content):
            seen.extend(each for each in content["instep"].values() if isinstance(each, bytes))
            seen.extend(each.data for each in content["instep-tensors"].values())
        return reply

    seen, grid = [], grid_of(tmp_path, train=secretive)
    grid.sites[0].tamper = record
    outcome(Sites(grid), strategy=federated.FedAvg, checkpoint=tmp_path / "hub")
    seen += [path.read_bytes() for path in (tmp_path / "hub").rglob("*.pt")]
    for secret in (b"Lovelace", np.float64(math.pi).tobytes()):
        assert not any(secret in each for each in seen)
        assert secret in next((tmp_path / "site0").iterdir()).read_bytes()
    assert {path.stat().st_mode & 0o77 for path in tmp_path.glob("site0/*")} == {0}
    with pytest.raises(TypeError, match="holds a range, but only"):
        _wire.pack([range(3)], "a report")


def test_a_frozen_base_travels_once_and_may_thaw(tmp_path):
    def thaws(model, client):
        model[0].requires_grad_(client.round == 2 and client.id == 1)
        client.state["turns"] = client.state.get("turns", 0) + 1
        return kit.train(model, client)

    def frozen():
        (model := network())[0].requires_grad_(False)
        return model

    grid = grid_of(tmp_path, train=thaws)
    assert outcome(Sites(grid), 4, model=frozen()) == outcome(thaws, 4, model=frozen())
    assert sum(bool(_wire.unpack(task.content, "frozen")) for task in grid.tasks) == 3


def at_turn(number, fault):
    """The site has trained and stored that turn when the `fault` comes."""
    turns = itertools.count()
    return lambda message, reply: fault(message) if next(turns) == number else reply


def error(code):
    return lambda message: Message(Error(code, "gone"), reply_to=message)


def test_no_turn_counts_twice_whatever_is_lost_or_restarted(tmp_path):
    def replaced(message):
        grid.sites[2].is_listed = False
        grid.connect(2)

    def coordinator_dies(message):
        raise KeyboardInterrupt

    grid = grid_of(tmp_path)
    grid.sites[0].tamper = at_turn(1, lambda message: None)  # Flower notices no quick restart.
    grid.sites[1].tamper = at_turn(0, error(ErrorCode.CLIENT_APP_CRASHED))
    grid.sites[2].tamper = at_turn(1, replaced)
    first, *_ = outcome(Sites(grid), 2, checkpoint=tmp_path / "hub")
    grid.sites[1].tamper = at_turn(1, coordinator_dies)
    with pytest.raises(KeyboardInterrupt):
        outcome(Sites(grid), 5, checkpoint=tmp_path / "hub")
    grid.sites[1].tamper = at_turn(0, error(ErrorCode.NODE_UNAVAILABLE))
    last, *final = outcome(Sites(grid), 5, checkpoint=tmp_path / "hub")
    rounds, *expected = outcome(train, 5)
    assert (first, last, final) == (rounds[:2], rounds[3:], expected)
    assert len(list((tmp_path / "site0").iterdir())) == 3  # Two turns, and the one in vain.

    with pytest.raises(ValueError, match="with sites=True, but this one has sites=None"):
        outcome(train, 6, checkpoint=tmp_path / "hub")
    shutil.rmtree(tmp_path / "site1")
    with pytest.raises(instep.RemoteError, match=r"at site 1: .* state .* is missing"):
        outcome(Sites(grid), 6, checkpoint=tmp_path / "hub")


def test_an_awaited_site_is_named_and_a_quorum_goes_on_without_it(tmp_path, monkeypatch, capsys):
    def absent_once(model, client):
        return 0 if (client.id, client.round) == (2, 1) else train(model, client)

    monkeypatch.setenv("INSTEP_REPORT_AFTER", "0.1")
    grid, model = grid_of(tmp_path), network()
    options = {"rounds": 3, "clients": 3, "strategy": federated.Scaffold()}
    done = federated.rounds(model, Sites(grid, quorum=2, deadline=3), **options)
    assert not next(done).failed
    grid.sites[2].is_paused = True
    with pytest.warns(UserWarning, match="went on without site 2, whose node 1002 has not"):
        assert next(done).failed == {2: "no answer within 3 s"}
    assert "s for site 2, whose node 1002 has not answered" in capsys.readouterr().err
    grid.sites[2].is_paused = False  # It now trains the round that it has missed, in vain.
    assert not next(done).failed
    assert_close(
        copy_of(model),
        {
            k: torch.tensor(v, dtype=model.state_dict()[k].dtype)
            for k, v in outcome(absent_once, local=[])[2].items()
        },
        0,
    )


def test_a_federation_that_is_set_up_wrongly_is_named(tmp_path):
    def start(grid, deadline=None):
        list(federated.rounds(network(), Sites(grid, deadline=deadline), rounds=1, clients=3))

    del (grid := grid_of(tmp_path)).sites[1].config["partition-id"]
    with pytest.raises(
        instep.TimeoutError, match=r"site 1, which is not connected.*partition-id=N"
    ):
        start(grid, deadline=0.5)
    (grid := grid_of(tmp_path)).connect(1)
    with pytest.raises(ValueError, match=r"nodes \[1001, 1003\] both have partition-id=1"):
        start(grid)
    (grid := grid_of(tmp_path, 2)).connect(2, instep.flower.client(Numbers, add_one))
    with pytest.raises(instep.RemoteError, match=r"site 2: .* another model: '0\.weight' is"):
        start(grid)
    (grid := grid_of(tmp_path)).sites[0].tamper = lambda m, _: error(ErrorCode.CLIENT_APP_CRASHED)(
        m
    )
    with pytest.raises(instep.RemoteError, match="site 0: its process ended 3 times"):
        start(grid)
    (only,) = federated.rounds(network(), Sites(grid_of(tmp_path)), rounds=1, clients=3)
    with pytest.raises(instep.RemoteError, match="evaluates with evaluate, not with train"):
        only.evaluate(train)
    assert only.evaluate()["turns"] == 1
    with pytest.raises(ValueError, match="pass their number as clients"):
        federated.rounds(network(), Sites(grid), rounds=1)
    with pytest.raises(ValueError, match="quorum needs a deadline"):
        Sites(grid, quorum=2)


def test_an_exception_at_a_site_is_named(tmp_path):
    def fails(model, client):
        if client.id == 1:
            raise KeyError("no such patient")
        return train(model, client)

    with pytest.raises(instep.RemoteError, match="site 1: KeyError: 'no such patient'") as caught:
        outcome(Sites(grid_of(tmp_path, train=fails)))
    assert caught.value.ranks == [1]
    sites = Sites(grid_of(tmp_path, train=fails))
    assert outcome(sites, keep_going=True) == outcome(fails, keep_going=True)


def with_result(**changes):
    def change(content):
        result = _wire.unpack(content, "result")
        result |= {
            key: each(result[key]) if callable(each) else each for key, each in changes.items()
        }
        return _wire.content_of(site=_wire.pack(1, ""), result=_wire.pack(result, ""))

    return change


def with_text(text):
    return lambda content: content["instep"].update(result=text) or content


def with_data(data):
    array = Array("uint8", (len(data),), "instep", data)
    return lambda content: content["instep-tensors"].update(result=array) or content


UNFIT = {
    "shape": with_result(update=lambda all: [all[0].T, *all[1:]]),
    "dtype": with_result(update=lambda all: [all[0].float(), *all[1:]]),
    "count": with_result(update=lambda all: all[1:]),
    "no tensors": with_result(update=lambda all: [0] * len(all)),
    "negative": with_result(weight=-1.0),
    "huge": with_result(weight=1e308),
    "no number": with_result(weight=math.nan),
    "metrics": with_result(metrics={"loss": "low"}),
    "ticket": with_result(ticket="../../secret"),
    "surrogate": with_result(ticket="\ud800"),
    "touched": with_result(touched=[["0.weight"]]),
    "report": with_result(report=({0: torch.zeros(1)}, 0.0)),
    "no report": with_result(report=None),
    "lacks": lambda _: _wire.content_of(
        site=_wire.pack(1, ""), result=_wire.pack({"lacks": []}, "")
    ),
    "empty": lambda _: RecordDict(),
    "short": with_data(b"1234"),
    "long": with_data(bytes(10**5)),
    "pickle": with_text(pickle.dumps({"weight": 1})),
    "deep": with_text(b'["list",' * 900 + b"0" + b"]" * 900),
    "vast": with_text(b'["tensor", "torch.float64", 1000000, 1000000, 1000000]'),
    "unhashable": with_text(b'["dict", ["list"], 1]'),
    "version": lambda content: content["instep"].update(version=2) or content,
}


@pytest.mark.parametrize("change", UNFIT.values(), ids=UNFIT)
def test_an_unfit_reply_is_a_failed_client(change, tmp_path):
    grid = grid_of(tmp_path, 2)
    grid.sites[1].tamper = lambda message, reply: Message(change(reply.content), reply_to=message)
    options = {"rounds": 1, "clients": 2, "strategy": federated.Scaffold()}
    with pytest.warns(UserWarning, match="site 1 is left out, because its reply is unfit"):
        (only,) = federated.rounds(network(), Sites(grid), **options)
    assert list(only.failed) == [1] and only.weight == 8


def test_the_coordinator_checks_for_nan_itself(tmp_path):
    grid, poison = grid_of(tmp_path), with_result(update=lambda all: [all[0] / 0, *all[1:]])
    grid.sites[1].tamper = lambda message, reply: Message(poison(reply.content), reply_to=message)
    with pytest.warns(UserWarning, match="client 1 left NaN"):
        assert next(federated.rounds(network(), Sites(grid), rounds=1, clients=3)).rejected == [1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex64, torch.float8_e5m2])
def test_tensors_of_any_type_and_shape_travel_whole(dtype):
    sent = [torch.rand(shape).round().to(dtype).t() for shape in ((), (0, 3), (3, 5))]
    got = _wire.unpack(_wire.content_of(value=_wire.pack(sent, "")), "value")
    assert [(x.dtype, x.shape, x.tolist()) for x in got] == [
        (dtype, x.shape, x.tolist()) for x in sent
    ]


def counts(model, client):
    assert client.state.get("turns", 0) == client.round
    client.state["turns"] = client.round + 1
    model.w.data.fill_(4 * client.id)
    return 1 + client.id


@pytest.mark.parametrize("strategy", [None, federated.FedBuff(1), federated.FedProx(0.3)], ids=repr)
def test_one_asynchronous_site_gives_the_simulations_bits(strategy, tmp_path):
    def trained(train):
        options = {"updates": 3, "clients": 1, "strategy": strategy}
        return list(federated.asynchronous(model := network(), train, **options)), copy_of(model)

    ours, expected = trained(Sites(grid_of(tmp_path, 1))), trained(train)
    assert ours[0] == expected[0]
    assert_close(ours[1], expected[1], 0)


def test_asynchronous_sites_resume_from_a_checkpoint_that_lags(tmp_path):
    def start(updates, folder):
        options = {"updates": updates, "clients": 3, "checkpoint": tmp_path / folder}
        return federated.asynchronous(model, Sites(grid), **options)

    grid, model = Grid(tmp_path, instep.flower.client(Numbers, counts)), Numbers()
    for update in start(12, "hub"):
        if update.number == 11:  # As a kill would leave it.
            shutil.copytree(tmp_path / "hub", tmp_path / "killed")
    assert [each.number for each in start(20, "killed")][-1] == 19
    assert model.value == pytest.approx((8 + 24) / 6) and grid.most_open == 3


def test_an_asynchronous_site_counts_until_it_is_lost_and_when_it_is_back(tmp_path):
    grid, model = Grid(tmp_path, instep.flower.client(Numbers, counts), 2), Numbers()
    done = federated.asynchronous(model, Sites(grid, 1, 1), updates=10**9, clients=2)
    next(each for each in iter(done.__next__, None) if each.client == 1 and each.number > 1)
    grid.sites[1].is_paused = True
    while not (update := next(done)).lost:
        assert model.value == pytest.approx(8 / 3)
        time.sleep(0.05)
    assert (update.lost, model.value) == ([1], 0)
    grid.sites[1].is_paused = False
    while next(done).lost:
        pass
    assert model.value == pytest.approx(8 / 3)
    done.close()
