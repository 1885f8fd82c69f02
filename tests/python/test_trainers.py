"""The programs of docs/trainers.md, and loaders that a trainer would shard again.

Importing the trainers takes most of the time, so three jobs do all the work and the tests judge it.
"""

import importlib.util
import sys

import pytest
import torch
from torch.testing import assert_close

from harness import command, run
from trainer_jobs import (
    JOBS,
    RECIPES,
    STEPS,
    STOPS,
    accelerate_recipe,
    exact_recipes,
    lightning_recipe,
    lightning_stream,
    masked_evaluation,
    metrics_recipe,
    resume_recipes,
    second_sharding,
    serial_classifier,
    serial_transformers,
    sharded_trainer,
    trainer_against_serial,
    trainer_refusals,
    trainer_sharded_by_accelerate,
    trainer_with_a_sampler,
    trainer_with_a_stream,
    work,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # The first test waits for all jobs.


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """`results(fn, ranks)` lists what `fn` returned on each rank."""
    for name in ("lightning", "accelerate", "transformers", "torchmetrics"):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"needs {name}")
    folder, jobs = tmp_path_factory.mktemp("trainers"), {}
    for ranks in JOBS:
        env = {
            "TORCHELASTIC_RUN_ID": "test",  # This and the next two are as under torchrun.
            "GROUP_RANK": "0",
            "LOCAL_WORLD_SIZE": str(ranks),
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            "INSTEP_REPLACE_GLOO": "1" if ranks == 2 else "",
        }
        jobs[ranks] = run(work, ranks, folder, backend=None, env=env, limit=200)
    return lambda fn, ranks: [each[fn.__name__] for each in jobs[ranks]]


def test_lightning_trains_as_one_process_and_validates_each_sample_once(results):
    want, right = serial_classifier()
    for got, accuracy, counts in results(lightning_recipe, 3):
        assert_close(got, want)
        assert_close(accuracy, right.float().mean())
        assert counts == [(right[:samples].sum(), samples) for samples in (21, 1, 19)]


def test_accelerate_trains_as_one_process_and_evaluates_each_sample_once(results):
    want, right = serial_classifier(decay=0.9)
    for got, accuracy in results(accelerate_recipe, 3):
        assert_close(got, want)
        assert_close(accuracy, right.float().mean())


@pytest.mark.parametrize("ranks", [2, 3])
def test_trainer_trains_and_predicts_as_one_process(results, ranks):
    (want,) = results(serial_transformers, 1)
    for got in results(trainer_against_serial, ranks):
        assert_close(got, want, rtol=1e-4, atol=5e-5)  # Rounding reaches 1.1e-5 on some CPUs.


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("name", RECIPES)
def test_a_job_stopped_on_three_ranks_ends_as_an_unbroken_one(results, name, stop, ranks):
    for resumed in results(resume_recipes, ranks):
        taken, got = resumed[name, stop]
        assert taken == STEPS - stop
        if name == "trainer":
            assert torch.equal(got, results(exact_recipes, 1)[0][name][1])
        else:
            assert_close(got, serial_classifier(0.9 if name == "accelerate" else 1)[0])


@pytest.mark.parametrize("name", ["lightning", "16-mixed", "accelerate", "trainer"])
def test_steps_give_the_same_bits_on_any_number_of_ranks(results, name):
    want = results(exact_recipes, 1)[0][name][1]
    for found in results(exact_recipes, 2) + results(exact_recipes, 3):
        assert found[name][0] == STEPS
        assert torch.equal(found[name][1], want)


def test_lightning_with_a_loader_or_a_scaler_trains_as_one_process(results):
    found, (want, _) = results(exact_recipes, 3)[0], serial_classifier()
    assert_close(found["loader"][1], want)
    assert_close(found["16-mixed"][1], want, rtol=0, atol=5e-3)


def test_trainer_resumes_a_sampler_that_has_its_own_generator(results):
    for unbroken, resumed in results(trainer_with_a_sampler, 2):
        assert torch.equal(resumed, unbroken)


def test_trainer_resumes_a_stream_without_a_length(results):
    for unbroken, *resumed in results(trainer_with_a_stream, 2):
        assert [torch.equal(each, unbroken) for each in resumed] == [True, True]


def test_lightning_resumes_a_stream_although_it_reads_ahead(results):
    (((_, unbroken), *resumed),) = results(lightning_stream, 1)
    assert [(taken, torch.equal(got, unbroken)) for taken, got in resumed] == [
        (7, True),
        (6, True),
        (5, True),
    ]


def test_trainer_evaluates_a_masked_model_alike_on_any_ranks(results):
    assert results(masked_evaluation, 3) == results(masked_evaluation, 1) * 3


@pytest.mark.parametrize("job", [sharded_trainer, trainer_sharded_by_accelerate])
def test_trainer_trains_saves_and_resumes_a_sharded_model_to_the_whole_ones_bits(results, job):
    ((want, loss),) = results(sharded_trainer, 1)
    for got, its_loss in results(job, 2):
        assert torch.equal(got, want) and its_loss == loss


def test_trainer_refuses_what_it_cannot_do_exactly(results):
    for other_size, stock, stock_anew, unsupported, zero, both in results(trainer_refusals, 2):
        assert "ValueError: the state was saved with global_batch_size=10" in other_size
        assert "ignore_data_skip=True" in stock
        assert stock_anew == "not refused"
        assert "does not support auto_find_batch_size" in unsupported
        assert "ValueError: global_batch_size" in zero
        assert "gradient_accumulation_steps makes it 8" in both


def test_torchmetrics_is_exact_with_an_empty_shard(results):
    assert results(metrics_recipe, 3) == [(0.5, 1.0)] * 3


def test_a_shard_sampler_is_not_sharded_again(results):
    found = results(second_sharding, 2)
    assert [each["fabric"] for each in found] == [[0, 1, 2, 3], [4, 5, 6]]
    for each in found:
        assert "ValueError: Accelerate would split" in each["prepare"]
        assert "ValueError: Accelerate would split" in each["stock"]


def test_a_loader_is_not_sharded_again(results):
    for found in results(second_sharding, 2):
        for is_unchanged, prepared, skipped, fabric in found["own"]:
            assert is_unchanged
            assert "cannot be rebuilt as a DataLoader" in prepared
            assert "cannot be rebuilt as a DataLoader" in skipped
            assert fabric.startswith("TypeError")


def test_importing_instep_imports_no_trainer():
    code = (
        "import instep, sys; print({'transformers', 'accelerate', 'lightning'} & set(sys.modules))"
    )
    assert command(sys.executable, "-c", code).stdout == "set()\n"
