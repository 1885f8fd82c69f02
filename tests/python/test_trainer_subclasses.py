"""instep's Trainer mixed into Seq2SeqTrainer and TRL's SFTTrainer, with pretrained models."""

import pytest
import torch

import instep
from harness import die, launch, run
from instep._torch.objects import checksum

ENV = {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0", "TOKENIZERS_PARALLELISM": "false"}
MODELS = {"seq2seq": "google-t5/t5-small", "sft": "distilbert/distilgpt2"}
TEXTS = [f"Rank {n} waits {'very ' * (n % 4)}patiently." for n in range(10)]


def new_trainer(kind, folder):
    """Of the pretrained model, only an adapter of its first layer is trained."""
    import datasets
    import peft
    import transformers as hf
    import trl

    from instep.transformers import Trainer

    torch.manual_seed(0)
    settings = {"use_cpu": True, "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    settings |= {"max_steps": 3, "save_steps": 1, "logging_steps": 1, "learning_rate": 0.01}
    tokenizer, data = (
        hf.AutoTokenizer.from_pretrained(MODELS[kind]),
        datasets.Dataset.from_dict({"text": TEXTS}),
    )
    if kind == "sft":

        class Sft(trl.SFTTrainer, Trainer):
            pass

        model = hf.AutoModelForCausalLM.from_pretrained(MODELS[kind], n_layer=1)
        args = trl.SFTConfig(folder, bf16=False, **settings)
        options = {
            "peft_config": peft.LoraConfig(fan_in_fan_out=True, task_type="CAUSAL_LM"),
            "processing_class": tokenizer,
        }
        return Sft(model, args, train_dataset=data, global_batch_size=7, **options)

    class Seq2Seq(Trainer, hf.Seq2SeqTrainer):
        pass

    model = hf.AutoModelForSeq2SeqLM.from_pretrained(
        MODELS[kind], num_layers=1, num_decoder_layers=1
    )
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM"))
    data = data.map(lambda row: tokenizer(row["text"], text_target=row["text"][5:]))
    args = hf.Seq2SeqTrainingArguments(
        folder, predict_with_generate=True, generation_max_length=3, **settings
    )
    collator = hf.DataCollatorForSeq2Seq(tokenizer)
    return Seq2Seq(model, args, collator, data, processing_class=tokenizer, global_batch_size=7)


def trained(kind, folder, fatal=None):
    trainer = new_trainer(kind, folder / kind)
    if fatal:  # In the middle of a save.
        saves_rng = trainer._save_rng_state
        trainer._save_rng_state = lambda path: (
            die() if trainer.state.global_step == fatal else saves_rng(path)
        )
    trainer.train(resume_from_checkpoint=any((folder / kind).glob("checkpoint-*")))
    last = trainer.state.log_history[-2]
    output = trainer.predict(trainer.train_dataset.select(range(3)))
    return (
        [checksum(each) for each in trainer.model.parameters() if each.requires_grad],
        [last.get(name) for name in ("grad_norm", "mean_token_accuracy", "entropy")],
        output.metrics["test_loss"],
        output.predictions.tolist() if kind == "seq2seq" else None,
    )


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_they_train_to_the_same_bits_on_1_and_3_ranks_across_a_kill(tmp_path):
    for name in ("trl", "peft"):
        pytest.importorskip(name)
    hub = pytest.importorskip("huggingface_hub")
    try:
        for name in MODELS.values():
            hub.hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"needs the model hub: {error}")

    def job(folder):
        return [trained(kind, folder) for kind in MODELS]

    def until_killed(folder):
        new_trainer("seq2seq", folder / "seq2seq").train()
        instep.barrier()
        if instep.rank() == 0:
            for step in (2, 3):
                (folder / f"seq2seq/checkpoint-{step}/trainer_state.json").write_text("{")
        trained("sft", folder, fatal=2)

    options = {"backend": None, "limit": 400}
    (alone,) = run(job, 1, tmp_path / "one", env=ENV | {"LOCAL_WORLD_SIZE": "1"}, **options)
    (killed,) = launch(
        until_killed, 1, tmp_path / "many", env=ENV | {"LOCAL_WORLD_SIZE": "1"}, **options
    )
    assert killed.exit_code == -9, killed.traceback
    assert (
        run(job, 3, tmp_path / "many", env=ENV | {"LOCAL_WORLD_SIZE": "3"}, **options)
        == [alone] * 3
    )
