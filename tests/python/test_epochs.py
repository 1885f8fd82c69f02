"""`Steps.epochs` with a checkpoint, under any launcher; and the deal by the ranks' speeds."""

import os
import signal
import time

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import instep
from harness import launch, run
from steps_kit import assert_same_bits, whole_state

DATA = torch.randn(36, 4, generator=torch.Generator().manual_seed(0))


def train(folder, stop=None, shards=False, data=DATA, lr=0.01, count=3, **options):
    """It steps after every second batch, draws in each epoch, and changes what is trained."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
    optimizer = torch.optim.Adam((fully_shard(model) if shards else model).parameters(), lr)
    steps, checks = (
        instep.Steps(data, **{"global_batch_size": 12, "micro_batch_size": 3} | options)
        for _ in "ab"
    )
    state, made = {"model": model, "optimizer": optimizer, "seen": []}, 0

    def loss(batch):
        return (model(batch) - batch).square().mean()

    for epoch in steps.epochs(count, state, checkpoint=folder):
        state["seen"].append((epoch, torch.rand(()).item()))
        for step in steps:
            state["seen"].append(step.backward(model, loss))
            made += 1
            if made == stop and instep.rank() == instep.world_size() - 1:
                os.kill(os.getpid(), signal.SIGTERM)
            if len(state["seen"]) % 2:
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            state["seen"] += [step.backward(model, loss) for step in checks]
        model[1].eval()
        model[0].bias.requires_grad_(False)
    return made, state["seen"], whole_state(model)


def test_sigterm_saves_and_ends_all_ranks_and_the_run_goes_on_to_the_same_bits(tmp_path):
    (unbroken,) = run(train, 1, None)
    for ranks, stop, shards in ((3, 1, False), (2, 2, True), (1, 1, False), (2, 3, True)):
        assert [x.exit_code for x in launch(train, ranks, tmp_path, stop, shards)] == [143] * ranks
    assert_same_bits((2, *unbroken[1:]), *run(train, 2, tmp_path))
    assert_same_bits((0, *unbroken[1:]), *run(train, 1, tmp_path))


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"data": DATA.flip(0)}, "other data"),
        ({"data": DATA[:30]}, "samples was 36"),
        ({"lr": 0.1}, "optimizer's lr was 0.01"),
        ({"micro_batch_size": 4}, "micro_batch_size was 3"),
        ({"seed": 1}, "seed="),
        ({"count": 1}, "has done 2 epochs"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(tmp_path, change, text):
    train(tmp_path, count=2)
    with pytest.raises(ValueError, match=text):
        train(tmp_path, **{"count": 2} | change)
    assert train(tmp_path, count=3)[0] == 3


def test_each_loop_counts_from_0_and_has_new_orders():
    steps = instep.Steps(range(9), global_batch_size=9, micro_batch_size=9, shuffle=True, seed=0)
    found = [(n, next(iter(steps)).ids.tolist()) for _ in range(2) for n in steps.epochs(2, {})]
    assert [n for n, _ in found] == [0, 1, 0, 1] and len({str(ids) for _, ids in found}) == 4


def test_a_slow_rank_is_dealt_less_and_the_bits_stay():
    def job(pause):
        torch.manual_seed(0)
        model, counts = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), []

        def loss(batch):
            time.sleep(pause * (instep.rank() == 1))
            return model(batch).square().mean()

        for step in instep.Steps(
            DATA.repeat(2, 1), global_batch_size=12, micro_batch_size=2, seed=0
        ):
            step.backward(model, loss)
            counts.append(len(list(step)))
        return counts, model[0].weight.grad

    (_, alone), (fast, gradient), (slow, _) = *run(job, 1, 0), *run(job, 2, 0.2)
    assert (fast[0], slow[0]) == (3, 3) and slow[-1] < 2
    assert_same_bits(alone, gradient)
