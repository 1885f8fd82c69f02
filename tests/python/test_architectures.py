"""Models that others have written, three steps each on 1 and 3 ranks, with check=True."""

import pytest
import torch
from torch import nn

import instep
from harness import run
from instep._torch.objects import checksum

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
DECODER = SMALL | {"vocab_size": 32, "num_key_value_heads": 2, "max_position_embeddings": 8}
SEQ2SEQ = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16}
SEQ2SEQ |= {"decoder_ffn_dim": 16, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
IMAGE = {"image_size": 16, "patch_size": 8}
RESNET = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic"}
ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}


def text(ids):
    """Of a length that follows the micro-batch, with some labels masked."""
    tokens = torch.randint(3, 32, (len(ids), 6 + int(ids[0]) % 7))
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens > 24, -100)}


def images(ids):
    return {"pixel_values": torch.randn(len(ids), 3, 16, 16), "labels": ids % 2}


def boxes(ids):
    labels = [{"class_labels": each[None] % 2, "boxes": torch.rand(1, 4) / 2 + 0.1} for each in ids]
    return images(ids) | {"labels": labels}


def speech(name, *shape):
    return lambda ids: {
        name: torch.randn(len(ids), *shape),
        "labels": torch.randint(3, 32, (len(ids), 3)),
    }


def pairs(ids):
    return {
        "input_ids": text(ids)["input_ids"],
        "pixel_values": images(ids)["pixel_values"],
        "return_loss": True,
    }


def of_transformers():
    import transformers as hf

    experts = {"num_local_experts": 4, "num_experts_per_tok": 1, "output_router_logits": True}
    tokens = dict.fromkeys(
        ["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1
    )
    t5 = {
        "vocab_size": 32,
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 16,
        "num_layers": 2,
        "num_heads": 2,
    } | tokens
    convolutions = {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [8], "mask_time_length": 2}
    convolutions |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    whisper = {"vocab_size": 32, "num_mel_bins": 4, "max_source_positions": 8} | tokens
    backbone = hf.ResNetConfig(**RESNET, out_features=["stage2"])
    table = {
        "GPT2LMHeadModel": (DECODER | {"max_position_embeddings": 16}, text),
        "LlamaForCausalLM": (DECODER | {"rope_parameters": ROPE}, text),
        "MixtralForCausalLM": (DECODER | experts, text),
        "Qwen2MoeForCausalLM": (
            DECODER
            | {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
            text,
        ),
        "MambaForCausalLM": ({"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 1}, text),
        "BertForMaskedLM": (SMALL | {"vocab_size": 32}, text),
        "T5ForConditionalGeneration": (t5, text),
        "BartForConditionalGeneration": (
            SEQ2SEQ | {"vocab_size": 32, "encoder_layerdrop": 0.3},
            text,
        ),
        "ViTForImageClassification": (SMALL | IMAGE, images),
        "ResNetForImageClassification": (RESNET, images),
        "CLIPModel": (
            {"text_config": SMALL | {"vocab_size": 32}, "vision_config": SMALL | IMAGE},
            pairs,
        ),
        "WhisperForConditionalGeneration": (SEQ2SEQ | whisper, speech("input_features", 4, 16)),
        "Wav2Vec2ForCTC": (SMALL | convolutions, speech("input_values", 100)),
        "YolosForObjectDetection": (
            SMALL | {"image_size": [16, 16], "patch_size": 8, "num_detection_tokens": 4},
            boxes,
        ),
        "DetrForObjectDetection": (
            SEQ2SEQ | {"backbone_config": backbone, "num_queries": 4},
            boxes,
        ),
    }
    for name, (settings, inputs) in table.items():
        torch.manual_seed(0)
        model = (kind := getattr(hf, name))(kind.config_class(**settings)).train()
        yield name, model, lambda ids, model=model, inputs=inputs: model(**inputs(ids)).loss


def of_monai_and_torch():
    from monai.networks import nets

    def noise(ids):
        return torch.randn(len(ids), 1, 16, 16)

    def sequence(ids):
        return torch.randn(5, len(ids), 8)

    one = {"channels": [8], "num_res_blocks": 1, "attention_levels": [True], "norm_num_groups": 4}
    table = {
        "UNet": (
            lambda: nets.UNet(2, 1, 1, (4, 8), (2,), norm="batch", dropout=0.1),
            lambda m, x: m(noise(x)),
        ),
        "SegResNet": (lambda: nets.SegResNet(2, dropout_prob=0.1), lambda m, x: m(noise(x))),
        "DiffusionModelUNet": (
            lambda: nets.DiffusionModelUNet(2, 1, 1, **one),
            lambda m, x: m(y := noise(x), x) - y,
        ),
        "AutoencoderKL": (lambda: nets.AutoencoderKL(2, **one), lambda m, x: m(noise(x))[0]),
        "VQVAE": (
            lambda: nets.VQVAE(
                2, 1, 1, (4,), 1, (4,), ((2, 4, 1, 1),), ((2, 4, 1, 1, 0),), ddp_sync=False
            ),
            lambda m, x: m(noise(x))[0],
        ),
        "Transformer": (
            lambda: nn.Transformer(8, 2, 1, 1, 8),
            lambda m, x: m(sequence(x), sequence(x)),
        ),
        "LSTM": (lambda: nn.LSTM(8, 8, 2, dropout=0.2), lambda m, x: m(sequence(x))[0]),
        "Embedding with max_norm": (lambda: nn.Embedding(99, 8, max_norm=1), lambda m, x: m(x)),
    }
    for name, (make, output) in table.items():
        torch.manual_seed(0)
        model = make()
        yield (
            name,
            model,
            lambda ids, model=model, output=output: output(model, ids).square().mean(),
        )


def outcomes():
    found = {}
    for name, model, loss in (*of_transformers(), *of_monai_and_torch()):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
        try:
            for step in instep.Steps(
                range(24), global_batch_size=8, micro_batch_size=2, seed=0, check=True
            ):
                losses.append(step.backward(model, loss))
                optimizer.step()
                optimizer.zero_grad()
            assert all(each == each for each in losses), name
            found[name] = losses, [checksum(each) for each in model.state_dict().values()]
        except (ValueError, instep.RemoteError) as error:
            found[name] = str(error).rpartition("ValueError: ")[2]
    return found


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_each_has_the_same_bits_or_is_refused_by_name():
    for name in ("transformers", "monai", "scipy"):
        pytest.importorskip(name)
    (alone,), many = run(outcomes, 1, limit=400), run(outcomes, 3, limit=400)
    refused = {name: each for name, each in alone.items() if isinstance(each, str)}
    print(len(alone), "architectures; refused:", refused)
    for name, outcome in alone.items():
        assert name in refused or [each[name] for each in many] == [outcome] * 3, name
    assert all(isinstance(each[name], str) for each in many for name in refused)
    assert list(refused) == ["VQVAE", "Embedding with max_norm"], refused
    assert "writes the parameter quantizer." in refused["VQVAE"]
    assert "weight" in refused["Embedding with max_norm"]
