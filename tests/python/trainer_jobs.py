"""What the ranks of test_trainers.py do, and the serial programs that they must equal."""

import contextlib
import os
import re
import shutil
from unittest import mock

import torch
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, RandomSampler

import instep
from harness import ROOT

LIGHTNING, LIGHTNING_LOADER, ACCELERATE, TRAINER, METRICS = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/trainers.md").read_text(), re.DOTALL
)
RECIPES = {"lightning": LIGHTNING, "accelerate": ACCELERATE, "trainer": TRAINER}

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


def sharded_trainer(folder, **fsdp):
    """One rank has the whole model. Three stop and two go on, past an unfinished checkpoint."""
    from torch.distributed.fsdp import fully_shard
    from transformers import GPT2LMHeadModel, TrainingArguments

    from instep.transformers import Trainer

    size, (model, data) = instep.world_size(), tiny_task("causal")
    folder /= "sharded" if size > 1 else "whole"
    saving = {"save_steps": 2, "max_steps": 2 if size == 3 else 4, "lr_scheduler_type": "constant"}
    args = TrainingArguments(folder, use_cpu=True, per_device_train_batch_size=2, **saving, **fsdp)
    for part in (*model.transformer.h, model) if size > 1 and not fsdp else ():
        fully_shard(part)
    (folder / "checkpoint-3").mkdir(parents=True, exist_ok=True)
    trainer = Trainer(model, args, train_dataset=data, global_batch_size=10)
    trainer.train(resume_from_checkpoint=True)
    assert hasattr(model.lm_head.weight, "placements") == (size > 1)
    trainer.save_model(folder / "final")
    instep.barrier()
    loss = trainer.evaluate(data)["eval_loss"]
    return weights(GPT2LMHeadModel.from_pretrained(folder / "final")), loss


def trainer_sharded_by_accelerate(folder):
    """Accelerate shards only on accelerators, so it is told to do so here too."""
    from accelerate.state import AcceleratorState, DistributedType

    def initialise(self, *args, fsdp_plugin=None, **kwargs):
        original(self, *args, **kwargs)
        if fsdp_plugin:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    original = AcceleratorState.__init__
    with mock.patch.object(AcceleratorState, "__init__", initialise), mock.patch.dict(os.environ):
        return sharded_trainer(folder / "by-accelerate", fsdp=True)


def lightning_stream(folder):
    stream = "Stream(data)"
    program = edited(LIGHTNING, "Steps(data,", f"Steps({stream},").replace(", shuffle=True", "")
    program = edited(
        program, "class Classifier", "from trainer_jobs import Stream\nclass Classifier"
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
        trainer_sharded_by_accelerate,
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
        trainer_sharded_by_accelerate,
    ],
    1: [exact_recipes, serial_transformers, masked_evaluation, sharded_trainer, lightning_stream],
}


def work(folder):
    return {fn.__name__: fn(folder) for fn in JOBS[instep.world_size()]}
