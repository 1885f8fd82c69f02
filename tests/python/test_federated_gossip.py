import math
import time

import pytest
import torch

import instep
from federated_kit import Numbers
from harness import die, launch, peak_memory, reset_peak_memory, run
from instep import federated

# What docs/benchmarks.md allows.
STEPS_TO_AGREE = {
    (2, "exponential"): 20,
    (4, "exponential"): 28,
    (8, "exponential"): 36,
    (4, "ring"): 36,
}


def test_mass_is_conserved_whatever_the_step_counts(hosts):
    def job():
        rank, results = instep.rank(), []
        for topology in ("ring", "exponential"):
            for length in (3, 100_000):
                model = Numbers(7 + rank, length, torch.float32)
                model.register_buffer("count", torch.tensor(0))
                model.register_buffer("coarse", torch.tensor(0, dtype=torch.bfloat16))
                gossip = federated.Gossip(model, topology=topology)
                assert model.value == 7
                for _ in range(2):  # Stepping may go on after finish().
                    for tensor in model.state_dict().values():
                        tensor.fill_([0, 1, 9, 50, 100][rank])
                    for _ in range(15 * rank):
                        gossip.step()
                        time.sleep(0.0005)
                    gossip.finish()
                    results.append((model.value, model.count.item(), model.coarse.item()))
        return results

    assert run(job, 5, hosts=hosts) == [[(32, 32, 32)] * 8] * 5


@pytest.mark.parametrize(("ranks", "topology"), STEPS_TO_AGREE)
def test_stepping_alone_shrinks_disagreement_a_thousandfold(ranks, topology):
    def job():
        model = Numbers(length=ranks)
        gossip = federated.Gossip(model, topology=topology)
        model.w.data[instep.rank()] = 1
        for _ in range(STEPS_TO_AGREE[ranks, topology]):
            gossip.step()
            instep.barrier()
        return model.w.data

    models = torch.stack(run(job, ranks))
    assert (models.amax(0) - models.amin(0)).max() < 1e-3
    assert (models - 1 / ranks).abs().max() < 1e-3


@pytest.mark.parametrize("topology", ["ring", "exponential"])
def test_a_sleeper_blocks_nobody_and_queues_stay_bounded(topology):
    def job():
        model = Numbers(length=500_000)
        gossip = federated.Gossip(model, topology=topology)
        model.w.data.fill_(instep.rank())
        start = reset_peak_memory()
        for _ in range(0 if instep.rank() == 3 else 100):
            gossip.step()
        copies, weight, mixed = (peak_memory() - start) / model.w.nbytes, gossip.weight, model.value
        instep.barrier()  # Rank 3 sleeps here until the others have taken all their steps.
        gossip.finish()
        return copies, weight, mixed, model.value

    copies, weights, mixed, means = zip(*run(job, 4), strict=True)
    assert max(copies) < 8 and min(weights) >= 0.5
    assert mixed[2] < 2 and means == pytest.approx([1.5] * 4)


def test_training_counts_in_full_and_is_never_overshot():
    def job():
        model = Numbers()
        gossip = federated.Gossip(model)
        for _ in range(40):
            for rank in range(2):  # In turn, so that a share has always come.
                if rank == instep.rank():
                    model.w.data += 1
                    gossip.step()
                instep.barrier()
        gossip.finish()
        together = model.value
        for _ in range(10 if instep.rank() == 0 else 0):
            model.w.data += 1
            gossip.step()
        return together, model.value - together, instep.barrier(), gossip.finish()

    together, alone, *_ = run(job, 2)[0]
    assert together == pytest.approx(40, rel=0.02) and alone == pytest.approx(10)


def test_a_diverged_model_is_not_passed_on():
    def job():
        model = Numbers(1)
        gossip = federated.Gossip(model)
        if instep.rank() == 1:
            model.w.data[0] = math.nan
            with pytest.raises(ValueError, match="'w' holds NaN"):
                gossip.step()
        with pytest.raises(ValueError if instep.rank() else instep.RemoteError, match="NaN"):
            gossip.finish()
        model.w.data[0] = 1
        gossip.finish()
        with pytest.raises(ValueError, match="topology must be"):
            federated.Gossip(model, topology="star")
        return model.value

    assert run(job, 2) == [1, 1]


def test_a_dead_peer_is_named_by_step():
    def job():
        gossip = federated.Gossip(Numbers())
        if instep.rank() == 1:
            die()
        while True:
            gossip.step()
            time.sleep(0.001)

    error = launch(job, 2, limit=20)[0].error
    assert isinstance(error, instep.PeerLostError) and error.ranks == [1]


@pytest.mark.parametrize(
    ("samples", "steps", "optimum"),
    [
        ((1, 1), (20, 1), 0.5),
        ((1, 3), (1, 1), 0.75),
        ((1, 3), (10, 1), 0.75),
        ((4, 1), (1, 5), 0.2),
    ],
)
def test_a_rank_counts_by_its_samples_at_any_pace(samples, steps, optimum):
    def job():
        rank, model = instep.rank(), Numbers(0.5)
        gossip = federated.Gossip(model, samples=samples[rank])
        for _ in range(100):
            for _ in range(steps[rank]):
                model.w.data += (rank - model.w.data) / 20  # Its own optimum is its rank.
                gossip.step()
            instep.barrier()
        gossip.finish()
        return model.value

    assert run(job, 2) == pytest.approx([optimum] * 2, abs=0.06)


@pytest.mark.parametrize(("samples", "steps"), [((1, 1), (0, 200)), ((1, 100), (5, 200))])
def test_a_rank_that_is_done_holds_back_none_with_more_samples(samples, steps):
    def job():
        rank, model = instep.rank(), Numbers()
        gossip = federated.Gossip(model, samples=samples[rank])
        for step in range(steps[rank]):
            time.sleep(0.3 * (step == 0 and rank == 1))
            model.w.data += 1
            gossip.step()
        reached = model.value
        gossip.finish()
        return reached

    assert run(job, 2)[1] > 150


def test_a_rank_that_goes_on_alone_does_not_outweigh_one_that_is_done():
    def job():
        rank, model = instep.rank(), Numbers(0.5)
        gossip = federated.Gossip(model)
        for step in range(400 if rank else 20):
            model.w.data += (rank - model.w.data) / 10
            gossip.step()
            instep.barrier() if step < 20 else time.sleep(0.5 * (step == 20))
        gossip.finish()
        return model.value

    assert run(job, 2) == pytest.approx([0.5] * 2, abs=0.1)
