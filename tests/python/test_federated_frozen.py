import pytest
import torch
from torch import nn

import federated_kit as kit
import instep
from federated_kit import assert_all_equal, assert_close, copy_of, network
from harness import run
from instep import federated


def adapted(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    model = nn.Module()
    model.base = nn.Parameter(torch.randn(300, 300).to(dtype), requires_grad=False)
    model.adapter = nn.Parameter(torch.zeros(300))
    return model


def train_adapter(model, client):
    optimizer = torch.optim.SGD([model.adapter], lr=0.1)
    (model.adapter - model.base[client.id].float()).square().sum().backward()
    optimizer.step()
    return 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("name", ["FedAdam", "FedProx", "Scaffold", "Median"])
def test_a_frozen_base_is_rank_0s_and_stays_out_of_everything(name, dtype, tmp_path):
    class Watched(getattr(federated, name)):
        def update(self, parameters, mean):
            assert len(parameters) == 300
            return super().update(parameters, mean)

    def job(rounds, checkpoint):
        model = adapted(instep.rank(), dtype)
        options = {"clients": 3, "strategy": Watched(), "checkpoint": checkpoint}
        list(federated.rounds(model, train_adapter, rounds=rounds, **options))
        assert torch.equal(model.base.float(), adapted(0, dtype).base.float())
        return model.adapter.tolist()

    job(1, tmp_path)
    assert run(job, 2, 3, tmp_path) == [job(3, None)] * 2
    assert (tmp_path / "rounds.pt").stat().st_size < 20_000


def test_a_resume_needs_the_same_base_unless_that_is_small(tmp_path):
    def start(model, folder):
        list(federated.rounds(model, lambda *_: 1, rounds=1, checkpoint=tmp_path / folder))
        return copy_of(model)

    start(adapted(0), "large")
    with pytest.raises(ValueError, match="frozen 'base' had other values"):
        start(adapted(1), "large")
    models = [network(seed) for seed in (0, 1)]
    for model in models:
        model[3].requires_grad_(False)
    assert_all_equal([start(model, "small") for model in models])


def unfreezes(model, client):
    model[0].requires_grad_(client.round > 0 and client.id == 1)
    return kit.train(model, client)


def writes_through_data(model, client):
    model[0].requires_grad_(False)
    if client.round > 0:
        model[0].weight.data.mul_(1 + client.id / 10)
    return kit.train(model, client)


@pytest.mark.parametrize("train", [unfreezes, writes_through_data])
@pytest.mark.parametrize("name", ["FedAvgM", "FedProx", "Scaffold"])
def test_a_frozen_parameter_that_a_client_changes_is_shared_from_then_on(train, name, tmp_path):
    def job(frozen, rounds=3, checkpoint=None):
        model, strategy = network(), getattr(federated, name)()
        model[0].requires_grad_(not frozen)
        options = {"clients": 3, "strategy": strategy, "checkpoint": checkpoint}
        list(federated.rounds(model, train, rounds=rounds, **options))
        assert model[0].weight.requires_grad != frozen
        return copy_of(model)

    run(job, 2, True, 2, tmp_path)
    assert_close(job(True, 3, tmp_path), job(False))


def test_a_parameter_that_one_rank_trains_is_not_frozen():
    def job():
        model = network()
        model[0].requires_grad_(instep.rank() == 1)
        list(federated.rounds(model, kit.train, rounds=1))
        return copy_of(model)

    assert_all_equal(states := run(job, 2))
    assert not torch.equal(states[0]["0.weight"], network()[0].weight)


def test_asynchronous_leaves_a_base_alone_until_a_client_changes_it(tmp_path):
    def train(model, client):
        if client.round >= 12:
            model.base.data += 1
        return train_adapter(model, client)

    def job(updates):
        model = adapted(instep.rank())
        options = {"strategy": federated.FedBuff(1), "checkpoint": tmp_path}
        numbers = [
            u.number for u in federated.asynchronous(model, train, updates=updates, **options)
        ]
        return numbers, (model.base - adapted().base).mean().item()

    assert [moved for _, moved in run(job, 2, 10)] == [0, 0]
    assert (tmp_path / "asynchronous.pt").stat().st_size < 20_000
    (first, moved), (second, alike) = run(job, 2, 40)
    assert sorted(first + second) == list(range(10, 40)) and moved == alike > 15


def test_one_element_that_is_written_through_data_is_found():
    def train(model, client):
        model.base.data[101, 7] += client.id + 1
        return 1

    list(federated.rounds(model := adapted(), train, rounds=2, clients=2))
    assert (model.base - adapted().base).sum().item() == pytest.approx(3)


def test_a_slow_clients_model_still_counts_after_a_thaw(tmp_path):
    def train(model, client):
        model.adapter.data.fill_(client.id)
        if client.round and client.id:
            model.base.data += 3
        return int(client.id == 1 or not client.round)

    for updates in (3, 4):
        model = adapted()
        list(federated.asynchronous(model, train, updates=updates, clients=2, checkpoint=tmp_path))
        assert model.adapter[0] == 0.5
    assert (model.base - adapted().base).mean().item() == pytest.approx((1.5 + 3) / 2)


@pytest.mark.parametrize("call", ["average", "Gossip"])
def test_a_mean_of_the_ranks_sends_only_frozen_parameters_that_differ(call):
    def job():
        model = adapted(0, torch.float8_e4m3fn)  # It has no arithmetic, so it cannot be in the sum.
        model.other = nn.Parameter(torch.zeros(3), requires_grad=False)
        gossip = (
            federated.Gossip(model, samples=1 + 2 * instep.rank()) if call == "Gossip" else None
        )
        model.adapter.data += 4 * instep.rank()
        model.other.data += 8 * instep.rank()
        if gossip:
            model.other.requires_grad_(True)
            with pytest.raises(ValueError, match="'other' was frozen when"):
                gossip.step()
            gossip.finish()
        else:
            federated.average(model, 1 + 2 * instep.rank())
        return model.adapter[0].item(), model.other[0].item()

    assert run(job, 2) == [(3, 6)] * 2
