"""A step is dealt when it starts, and counted when it succeeds."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from harness import die, launch, run
from instep._job import job, lookup

DATA = torch.arange(12.0)[:, None]


def new_steps(**options):
    return instep.Steps(DATA, global_batch_size=4, micro_batch_size=1, seed=0, **options)


def first_id_after(state):
    steps = new_steps()
    steps.load_state_dict(state)
    return int(next(iter(steps)).ids[0])


@pytest.mark.parametrize("call", ["backward", "global_step"])
@pytest.mark.parametrize("fatal", [0, 4])
def test_after_a_lost_rank_the_state_goes_on_with_the_step_that_failed(call, fatal):
    def job():
        torch.manual_seed(0)
        steps, model = new_steps(), nn.Linear(1, 1)
        model.register_forward_pre_hook(lambda _, x: die() if x[0] == fatal + 3 else None)
        try:
            for step in steps:
                if call == "backward":
                    step.backward(model, lambda batch: model(batch).sum())
                else:
                    instep.global_step(model, step, torch.sum)
        except instep.PeerLostError:
            return steps.state_dict()

    assert first_id_after(launch(job, 2)[0].value) == fatal


def test_a_state_is_before_the_step_until_backward_has_returned():
    steps, model, states = new_steps(), nn.Linear(1, 1), []
    for step in itertools.islice(steps, 2):
        states.append(steps.state_dict())
        step.backward(model, lambda batch: model(batch).sum())
        states.append(steps.state_dict())
    assert list(map(first_id_after, states)) == [0, 4, 4, 8]


def test_a_step_that_is_read_ahead_does_not_count():
    steps, model = new_steps(), nn.Linear(1, 1)
    walk = iter(steps)
    first, _ = next(walk), next(walk)
    first.backward(model, lambda batch: model(batch).sum())
    next(walk)
    assert first_id_after(steps.state_dict()) == 4


def test_a_loop_that_trains_by_hand_counts_its_steps_too():
    steps, states = new_steps(), []
    for step in itertools.islice(steps, 2):
        assert len(list(step)) == 4
        states.append(steps.state_dict())
    assert list(map(first_id_after, states)) == [4, 8]


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}])
def test_a_pass_goes_on_in_a_group_that_has_replaced_the_jobs(workers):
    def losses(shrinks):
        torch.manual_seed(0)
        model, walk = nn.Sequential(nn.Linear(1, 9), nn.Dropout()), iter(new_steps(**workers))
        found = [next(walk).backward(model, lambda batch: model(batch).sum())]
        rest = dist.new_group([0, 1] if shrinks else [0])
        if instep.rank() < 2:
            with job.current().replaced_by(lookup.communicator_of(rest)):
                found += [step.backward(model, lambda batch: model(batch).sum()) for step in walk]
        return found

    (alone,) = run(losses, 1, False)
    assert len(alone) == 3 and run(losses, 3, True) == [alone, alone, alone[:1]]


def test_inside_once_calls_act_alone_and_the_rank_stays_the_jobs():
    def job():
        def inside():
            batches = [batch.tolist() for batch, _ in instep.Loader(range(3), global_batch_size=3)]
            return batches, instep.all_gather("own"), instep.world_size()

        return instep.once(inside), instep.all_gather(instep.rank())

    assert run(job, 2) == [(([[0, 1, 2]], ["own"], 2), [0, 1])] * 2
