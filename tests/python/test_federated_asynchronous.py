import ctypes
import math
import sys
import time

import pytest
import torch

import instep
from federated_kit import Numbers, add_one, assert_all_equal, copy_of, network, train
from harness import die, launch, run, wait_for
from instep import federated

LARGE = 100_000  # Too many numbers for a message that is sent without its receive.


def replay(strategy, history):
    """The papers' rules, for the updates in the order in which the server took them."""
    versions, buffered = [(1.0, 5.0)], []
    for index, (staleness, rank) in enumerate(history):
        x, buffer = versions[-1]
        start = versions[-1 - staleness][0]
        trained, freshness = start / 2 + rank, (1 + staleness) ** -strategy.exponent
        if isinstance(strategy, federated.FedAsync):
            share = strategy.alpha * freshness
            versions.append((x + share * (trained - x), buffer + share * (rank - buffer)))
            continue
        buffered.append(torch.tensor([1, trained - start, rank], dtype=torch.float64))
        buffered[-1] *= (1 + rank) * freshness
        if len(buffered) == strategy.buffer or index == len(history) - 1:
            total, change, value = sum(buffered).tolist()
            versions.append((x + strategy.lr * change / total, value / total))
            buffered = []
    return versions[-1]


@pytest.mark.parametrize("strategy", [federated.FedAsync(0.6, 1), federated.FedBuff(3, 0.7)])
def test_each_strategy_follows_its_rule(strategy, hosts):
    def train(model, client):
        time.sleep(0.003 * (1 + client.id))
        model.w.data.div_(2).add_(client.id)
        model.seen.fill_(client.id)
        return 1 + client.id

    def job():
        model = Numbers(1 + instep.rank(), LARGE)
        model.register_buffer("seen", torch.tensor(5.0, dtype=torch.float64))
        updates = federated.asynchronous(model, train, updates=40, strategy=strategy)
        own = {update.number: (update.staleness, instep.rank()) for update in updates}
        return own, (model.value, model.seen.item())

    parts, finals = zip(*run(job, 3, hosts=hosts), strict=True)
    numbers, history = zip(*sorted(item for part in parts for item in part.items()), strict=True)
    assert numbers == tuple(range(40)) and max(history)[0] > 0
    assert len(set(finals)) == 1
    assert finals[0] == pytest.approx(replay(strategy, history), rel=1e-10)


def test_a_real_model_ends_the_same_on_every_rank():
    def job():
        model = network(instep.rank())
        list(federated.asynchronous(model, train, updates=12))
        list(federated.asynchronous(model, train, updates=0))
        return copy_of(model)

    states = run(job, 3)
    assert_all_equal(states)
    assert states[0]["1.num_batches_tracked"] > 0


@pytest.mark.parametrize("slow", [0, 1])
def test_a_client_that_holds_the_interpreter_delays_nobody(slow, tmp_path):
    """It stays inside one C call until the others have made every update."""

    def train(model, client):
        if client.id == slow:
            script = f"touch {tmp_path}/in; until [ -e {tmp_path}/out ]; do sleep 0.01; done"
            ctypes.PyDLL(None).system(script.encode())
        wait_for(tmp_path / "in")
        return add_one(model, client)

    def job():
        model, count = Numbers(length=LARGE), 0
        for update in federated.asynchronous(
            model, train, updates=30, strategy=federated.FedBuff(1)
        ):
            count += 1
            assert model.value == update.number + 1
            if update.number == 29:
                (tmp_path / "out").touch()
        return count, model.value

    counts, values = zip(*run(job, 3, limit=30), strict=True)
    assert counts[slow] == 0 and sum(counts) == 30 and values == (30, 30, 30)


def outliving_job(folder):
    def train(model, client):
        if client.id == 1:
            (folder / "dying").touch()
            die()
        wait_for(folder / "dying")
        time.sleep(0.005)
        return add_one(model, client)

    def job():
        sys.stderr.isatty = lambda: True  # The progress bar has to survive too.
        model = Numbers(length=LARGE)
        updates = federated.asynchronous(model, train, updates=100, strategy=federated.FedBuff(1))
        return [update.lost for update in updates][-1], updates.lost, model.value

    return job


def test_the_run_outlives_a_client(hosts, tmp_path):
    outcomes = launch(outliving_job(tmp_path), 3, hosts=hosts)
    assert outcomes[1].exit_code == -9
    for outcome in outcomes[::2]:
        assert outcome.value == ([1], [1], 100), outcome.traceback


def test_spawn_lets_the_others_live(tmp_path, capfd):
    first, dead = instep.spawn(outliving_job(tmp_path), 2, keep_going=True)
    assert first == ([1], [1], 100) and isinstance(dead, instep.PeerLostError)
    assert "went on without the dead ranks [1]" in capfd.readouterr().err


def test_the_death_of_rank_0_is_named():
    def train(model, client):
        return die() if client.id == 0 else 1

    error = launch(lambda: list(federated.asynchronous(Numbers(), train, updates=10**9)), 2)[
        1
    ].error
    assert isinstance(error, instep.PeerLostError) and error.ranks == [0]


def test_one_rank_leaving_or_failing_ends_the_run_for_all(hosts):
    def job():
        rank, values = instep.rank(), []
        for culprit in (0, 2):
            model = Numbers(length=LARGE)
            updates = federated.asynchronous(model, add_one, updates=10**9)
            for _ in updates:
                if rank == culprit:
                    break
            values.append(model.value)

            def fails(model, client, culprit=culprit):
                model.w.data += 1
                return 1 // (client.id != culprit or client.round < 2)

            kind = ZeroDivisionError if rank == culprit else instep.RemoteError
            with pytest.raises(kind, match="by zero") as caught:
                list(federated.asynchronous(model, fails, updates=10**9))
            assert rank == culprit or caught.value.ranks == [culprit]
            values.append(model.value)
        return instep.all_gather(values)

    first, *others = run(job, 3, hosts=hosts)[0]
    assert others == [first, first] and min(first) > 0


def test_unusable_updates_do_not_count_and_cannot_spin_for_ever(tmp_path):
    def train(model, client):
        if client.id == 0:
            wait_for(tmp_path / "seen")
        model.w.data += math.nan if client.id else 1
        return 1

    def job():
        model = Numbers()
        for update in federated.asynchronous(
            model, train, updates=5, strategy=federated.FedBuff(1), keep_going=True
        ):
            assert update.rejected == (update.number is None) == (instep.rank() == 1)
            (tmp_path / "seen").touch()
        with pytest.raises(ValueError, match="every client's latest update had the weight 0"):
            list(federated.asynchronous(model, lambda *given: add_one(*given) * 0, updates=5))
        with pytest.raises(TypeError, match=r"must be FedAsync\(\) or FedBuff"):
            federated.asynchronous(model, train, updates=5, strategy=federated.FedAvg())
        return model.value

    assert run(job, 2) == [5, 5]


@pytest.mark.parametrize("culprit", [0, 1])
def test_ctrl_c_in_training_ends_the_run_and_the_group(culprit):
    def train(model, client):
        if client.id == culprit:
            raise KeyboardInterrupt
        time.sleep(0.001)
        return 1

    def job():
        list(federated.asynchronous(Numbers(), train, updates=10**9))
        instep.barrier()

    errors = [outcome.error for outcome in launch(job, 2, limit=20)]
    assert isinstance(errors.pop(culprit), KeyboardInterrupt)
    assert isinstance(errors[0], instep.PeerLostError) and errors[0].ranks == [culprit]
