"""The programs of docs/trainers.md, and loaders that a trainer would shard again.

Importing the trainers takes most of the time, so three jobs do all the work and the tests judge it.
"""

import contextlib
import importlib.util
import os
import re
import shutil
import sys

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close
from torch.utils.data import DataLoader, RandomSampler

import instep
from harness import ROOT, command, run

LIGHTNING, LIGHTNING_LOADER, ACCELERATE, TRAINER, METRICS = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/trainers.md").read_text(), re.DOTALL
)
RECIPES = {"lightning": LIGHTNING, "accelerate": ACCELERATE, "trainer": TRAINER}
pytestmark = pytest.mark.slow

STEPS = 9  # Three epochs, in batches of 10, 10 and 1.
STOPS = [3, 4]  # After an epoch's last step, and in mid-epoch.


class Stopped(Exception):
    pass


def execute(program, folder, stop=None):
    """Runs it in `folder` for at most `stop` optimiser steps, which its variable `taken` counts."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)  # As in a new process.
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    names = {"__name__": "recipe", "taken": 0}

    def count(*_):
        if names["taken"] == stop:
            raise Stopped
        names["taken"] += 1

    with register_optimizer_step_pre_hook(count), contextlib.suppress(Stopped):
        exec(program, names)
    instep.barrier()
    return names


def edited(program, old, new):
    assert old in program
    return program.replace(old, new)


def weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def trained(program, folder):
    names = execute(program, folder)
    return names["taken"], weights(names["model"])


def refusal(fn, *args, **kwargs):
    try:
        fn(*args, **kwargs)
    except (TypeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return "not refused"


def global_batches(data):
    loader = instep.Loader(data, global_batch_size=10, shuffle=True, seed=0)
    return [batch for _ in range(3) for batch, _ in loader]


def serial_classifier(decay=1):
    """The weights, and which samples they get right."""
    torch.manual_seed(0)
    inputs, labels = torch.randn(21, 4), torch.randint(3, (21,))
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for ids in global_batches(range(21)):
        cross_entropy(model(inputs[ids]), labels[ids]).backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= decay
    return weights(model), model(inputs).argmax(1) == labels


# What the ranks do. Each takes a folder that all jobs share.


def with_weight(samples):
    return torch.utils.data.default_collate(samples), 1.0


def lightning_recipe(folder):
    names = execute(LIGHTNING, folder / "lightning")
    model, trainer, data = names["model"], names["trainer"], names["data"]
    counts, compute = [], model.scores.compute
    model.scores.compute = lambda: counts.append(compute()) or counts[-1]
    accuracy = trainer.callback_metrics["accuracy"]
    for loader in (
        model.val_dataloader(),
        instep.Loader([data[0]], global_batch_size=10),
        DataLoader(data, 2, sampler=instep.ShardSampler(range(19)), collate_fn=with_weight),
    ):
        trainer.validate(model, loader)
    return weights(model), accuracy, [(int(each[0]), int(each[-1])) for each in counts]


def accelerate_recipe(folder):
    names = execute(ACCELERATE, folder / "accelerate")
    return weights(names["model"]), names["accuracy"]


def stop_recipes(folder):
    for name, program in RECIPES.items():
        for stop in STOPS:
            execute(program, folder / f"{name}-{stop}", stop)
            if instep.rank() == 0:
                shutil.copytree(folder / f"{name}-{stop}", folder / f"{name}-{stop}-on-3")
    instep.barrier()


def resume_recipes(folder):
    suffix = "-on-3" if instep.world_size() == 3 else ""
    return {
        (name, stop): trained(program, folder / f"{name}-{stop}{suffix}")
        for name, program in RECIPES.items()
        for stop in STOPS
    }


def exact_recipes(folder):
    """With dropout, which GPT-2 has anyway."""
    with_loader = edited(LIGHTNING, "model = C", f"{LIGHTNING_LOADER}\nmodel = DdpC")
    linear = "torch.nn.Linear(4, 3)"
    dropping = f"torch.nn.Sequential(torch.nn.Dropout(), {linear})"
    # On a CPU, Lightning takes "16-mixed" for "bf16-mixed", which has no scaler.
    mixed = 'L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0))'
    programs = {
        "lightning": edited(LIGHTNING, linear, dropping),
        "16-mixed": edited(LIGHTNING, "logger=False", f"logger=False, plugins=[{mixed}]"),
        "accelerate": edited(ACCELERATE, linear, dropping),
        "trainer": TRAINER,
        "loader": with_loader,
    }
    size = instep.world_size()
    return {name: trained(each, folder / f"{name}-exact-{size}") for name, each in programs.items()}


def tiny_task(kind):
    """A model without dropout, and its data. The first eight texts have no labels at all."""
    import transformers as hf

    torch.manual_seed(0)
    texts = torch.randint(16, (21, 8))
    labels = texts.masked_fill(torch.rand(21, 8) < 0.5, -100)
    labels[:8] = -100
    if kind == "causal":
        rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
        config = hf.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2, **rates)
        model = hf.GPT2LMHeadModel(config)
    else:
        sizes = dict.fromkeys(["hidden_size", "intermediate_size"], 8)
        rates = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0)
        config = hf.BertConfig(
            vocab_size=16, num_hidden_layers=1, num_attention_heads=2, **sizes, **rates
        )
        if kind == "masked":
            model = hf.BertForMaskedLM(config)
        else:
            model, labels = hf.BertForSequenceClassification(config), texts[:, 0] % 2
    columns = zip(texts, labels, strict=True)
    return model, [{"input_ids": text, "labels": label} for text, label in columns]


def tiny_trainer(folder, kind="causal", *, stock=False, global_batch_size=None, **settings):
    import transformers

    from instep.transformers import Trainer

    model, data = tiny_task(kind)
    settings = {"save_strategy": "no", "per_device_train_batch_size": 2, **settings}
    args = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        seed=0,
        per_device_eval_batch_size=3,
        disable_tqdm=True,
        **settings,
    )
    if stock:
        return transformers.Trainer(model, args, train_dataset=data)
    return Trainer(model, args, train_dataset=data, global_batch_size=global_batch_size)


def trainer_against_serial(folder):
    """On two ranks, the batch is 10 by gradient accumulation. On three, by global_batch_size."""
    by_accumulation = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 5}
    batch = by_accumulation if instep.world_size() == 2 else {"global_batch_size": 10}
    found = {}
    for kind in ("causal", "masked", "classes"):
        trainer = tiny_trainer(folder / kind, kind, **batch)
        loss = trainer.train().training_loss
        data = trainer.train_dataset
        outputs = [trainer.predict(each) for each in (data, data[-1:])]
        found[kind] = [weights(trainer.model), loss] + [
            (torch.from_numpy(each.predictions), each.metrics["test_loss"]) for each in outputs
        ]
    return found


def serial_transformers(folder):
    found = {}
    for kind in ("causal", "masked", "classes"):
        model, data = tiny_task(kind)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for batch in global_batches(data):
            (loss := model(**batch).loss).backward()
            losses.append(loss.nan_to_num().item())
            optimizer.step()
            optimizer.zero_grad()
        outputs = [model(**torch.utils.data.default_collate(each)) for each in (data, data[-1:])]
        found[kind] = [weights(model), sum(losses) / STEPS] + [
            (each.logits.detach(), each.loss.item()) for each in outputs
        ]
    return found


def trainer_with_a_sampler(folder):
    """Its generator's state has to pass through JSON."""
    found = []
    for checkpoint in (None, str(folder / "sampled/checkpoint-4")):
        trainer = tiny_trainer(
            folder / "sampled",
            global_batch_size=10,
            save_strategy="steps",
            save_steps=4,
            restore_callback_states_from_checkpoint=True,
        )
        generator = torch.Generator().manual_seed(1)
        sampler = RandomSampler(range(21), replacement=True, generator=generator)
        trainer._get_train_sampler = lambda _, sampler=sampler: sampler
        trainer.train(checkpoint)
        found.append(weights(trainer.model))
    return found


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def trainer_with_a_stream(folder):
    found, settings = [], {"max_steps": 8, "save_strategy": "steps", "save_steps": 1}
    for stop in (None, *STOPS):
        trainer = tiny_trainer(folder / "stream", global_batch_size=10, **settings)
        trainer.train_dataset = Stream(trainer.train_dataset)
        trainer.train(stop and str(folder / f"stream/checkpoint-{stop}"))
        found.append(weights(trainer.model))
    return found


def trainer_refusals(folder):
    saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 1}
    tiny_trainer(folder / "own", global_batch_size=10, **saving).train()
    tiny_trainer(folder / "stock", stock=True, **saving).train()
    return [
        refusal(tiny_trainer(folder / "own", global_batch_size=21).train, True),
        refusal(tiny_trainer(folder / "stock").train, True),
        refusal(tiny_trainer(folder / "stock", ignore_data_skip=True, max_steps=2).train, True),
        refusal(tiny_trainer, folder, auto_find_batch_size=True),
        refusal(tiny_trainer, folder, global_batch_size=0),
        refusal(tiny_trainer, folder, global_batch_size=10, gradient_accumulation_steps=2),
    ]


def masked_evaluation(folder):
    """Its collator draws the masks, from one generator for the whole batch."""
    trainer = tiny_trainer(folder, "masked")

    def collate(samples):
        texts = torch.stack([each["input_ids"] for each in samples])
        return {
            "input_ids": texts,
            "labels": texts.masked_fill(torch.rand(texts.shape) < 0.5, -100),
        }

    trainer.data_collator = collate
    return trainer.evaluate(trainer.train_dataset)["eval_loss"]


def sharded_trainer(folder):
    """One rank has the whole model. Three stop and two go on, past an unfinished checkpoint."""
    from torch.distributed.fsdp import fully_shard
    from transformers import GPT2LMHeadModel, TrainingArguments

    from instep.transformers import Trainer

    size, (model, data) = instep.world_size(), tiny_task("causal")
    folder /= "sharded" if size > 1 else "whole"
    saving = {"save_steps": 2, "max_steps": 2 if size == 3 else 4, "lr_scheduler_type": "constant"}
    args = TrainingArguments(folder, use_cpu=True, per_device_train_batch_size=2, **saving)
    for part in (*model.transformer.h, model) if size > 1 else ():
        fully_shard(part)
    (folder / "checkpoint-3").mkdir(parents=True, exist_ok=True)
    trainer = Trainer(model, args, train_dataset=data, global_batch_size=10)
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model(folder / "final")
    instep.barrier()
    return weights(GPT2LMHeadModel.from_pretrained(folder / "final")), trainer.evaluate(data)[
        "eval_loss"
    ]


def lightning_stream(folder):
    stream = "Stream(data)"
    program = edited(LIGHTNING, "Steps(data,", f"Steps({stream},").replace(", shuffle=True", "")
    program = edited(
        program, "class Classifier", "from test_trainers import Stream\nclass Classifier"
    )
    found = [trained(program, folder / "unbroken-stream")]
    for stop in (2, 3, 4):
        execute(program, folder / f"stream-{stop}", stop)
        found.append(trained(program, folder / f"stream-{stop}"))
    return found


def second_sharding(folder):
    from accelerate import Accelerator, skip_first_batches
    from lightning import Fabric

    data = torch.arange(7)
    shard = DataLoader(data, 2, sampler=instep.ShardSampler(data))
    stock = tiny_trainer(folder, stock=True)
    stock._get_train_sampler = instep.ShardSampler
    found = {"stock": refusal(stock.train)}
    accelerator = Accelerator(cpu=True)
    found["prepare"] = refusal(list, accelerator.prepare(shard))
    fabric = Fabric(accelerator="cpu", devices=instep.world_size())
    fabric.launch()
    found["fabric"] = torch.cat(list(fabric.setup_dataloaders(shard))).tolist()
    found["own"] = [
        (
            accelerator.prepare(loader) is loader,
            refusal(list, accelerator.prepare_data_loader(loader)),
            refusal(list, skip_first_batches(loader, 1)),
            refusal(fabric.setup_dataloaders, loader),
        )
        for loader in (
            instep.Loader(data, global_batch_size=4),
            instep.Steps(data, global_batch_size=4, micro_batch_size=2),
        )
    ]
    return found


def metrics_recipe(folder):
    names = execute(METRICS, folder)
    return names["accuracy"].compute().item(), names["auroc"].compute().item()


JOBS = {
    3: [
        lightning_recipe,
        accelerate_recipe,
        stop_recipes,
        resume_recipes,
        exact_recipes,
        trainer_against_serial,
        metrics_recipe,
        masked_evaluation,
        sharded_trainer,
    ],
    2: [
        resume_recipes,
        exact_recipes,
        trainer_against_serial,
        trainer_with_a_sampler,
        trainer_with_a_stream,
        trainer_refusals,
        second_sharding,
        sharded_trainer,
    ],
    1: [exact_recipes, serial_transformers, masked_evaluation, sharded_trainer, lightning_stream],
}


def work(folder):
    return {fn.__name__: fn(folder) for fn in JOBS[instep.world_size()]}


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


def test_trainer_trains_saves_and_resumes_a_sharded_model_to_the_whole_ones_bits(results):
    ((want, loss),) = results(sharded_trainer, 1)
    for got, its_loss in results(sharded_trainer, 2):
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
