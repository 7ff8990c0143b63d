"""Tiny models of many architectures, and what their libraries make of a folder."""

import json
import warnings
from pathlib import Path

import torch
import transformers as hf
from helpers import assert_same
from safetensors.torch import load_file

VOCABULARY = 64
TOKENS = torch.arange(3, 19).view(2, 8)

SMALL = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
LAYERS |= {"num_attention_heads": 2}
ENCODER = SMALL | LAYERS
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
SEQ2SEQ = SMALL | {"d_model": 16, "decoder_start_token_id": 1}
SEQ2SEQ |= {
    f"{s}_{k}": n
    for s in ("encoder", "decoder")
    for k, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
VISION = LAYERS | {"image_size": 8, "patch_size": 4}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
LATENT |= {
    "v_head_dim": 8,
    "head_dim": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


TEXT, PIXELS = {"input_ids": TOKENS}, {"pixel_values": noise(2, 3, 8, 8)}
TRANSLATION = TEXT | {"decoder_input_ids": TOKENS}

# The class, its config and its inputs.
TRANSFORMERS = {
    "llama": ("LlamaForCausalLM", DECODER, TEXT),
    "qwen3-tied": ("Qwen3ForCausalLM", DECODER | {"tie_word_embeddings": True}, TEXT),
    "gemma2": ("Gemma2ForCausalLM", DECODER, TEXT),
    "gpt2": (
        "GPT2LMHeadModel",
        SMALL | {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16},
        TEXT,
    ),
    "gpt-neox": ("GPTNeoXForCausalLM", ENCODER, TEXT),
    "phi3": ("Phi3ForCausalLM", DECODER, TEXT),
    "mamba": ("MambaForCausalLM", SMALL | {"hidden_size": 16, "num_hidden_layers": 1}, TEXT),
    "bert": ("BertForMaskedLM", ENCODER, TEXT),
    "roberta": ("RobertaForSequenceClassification", ENCODER, TEXT),
    "nomic-bert": ("NomicBertModel", ENCODER, TEXT),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 3}, TEXT),
    "qwen3-moe": ("Qwen3MoeForCausalLM", EXPERTS | {"num_experts": 11}, TEXT),
    "deepseek-v3": ("DeepseekV3ForCausalLM", EXPERTS | LATENT | {"n_routed_experts": 4}, TEXT),
    "gpt-oss": (
        "GptOssForCausalLM",
        DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
        TEXT,
    ),
    "t5": (
        "T5ForConditionalGeneration",
        SMALL | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2},
        TRANSLATION,
    ),
    "bart": (
        "BartForConditionalGeneration",
        SEQ2SEQ | {"max_position_embeddings": 16},
        TRANSLATION,
    ),
    "marian": ("MarianMTModel", SEQ2SEQ | {"max_position_embeddings": 16}, TRANSLATION),
    "vit": ("ViTForImageClassification", VISION, PIXELS),
    "resnet": ("ResNetModel", {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}, PIXELS),
    "clip": (
        "CLIPModel",
        {"text_config": ENCODER, "vision_config": VISION, "projection_dim": 8},
        TEXT | PIXELS,
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": DECODER | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "image_token_index": 63,
        },
        {"input_ids": torch.tensor([[63] * 4 + [5, 6]] * 2)} | PIXELS,
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": DECODER, "vision_config": VISION, "mm_tokens_per_image": 4},
        TEXT,
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        SEQ2SEQ | {"num_mel_bins": 4, "max_source_positions": 4, "max_target_positions": 16},
        {"input_features": noise(2, 4, 8), "decoder_input_ids": TOKENS},
    ),
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        ENCODER
        | {
            "conv_dim": [4],
            "conv_stride": [2],
            "conv_kernel": [4],
            "num_conv_pos_embeddings": 4,
            "num_conv_pos_embedding_groups": 2,
        },
        {"input_values": noise(2, 40)},
    ),
}
BLOCKS = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
DIFFUSERS = {
    "unet": (
        "UNet2DModel",
        BLOCKS | {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("UpBlock2D",)},
        {"sample": noise(1, 3, 8, 8), "timestep": 1},
    ),
    "vae": ("AutoencoderKL", BLOCKS, {"sample": noise(1, 3, 8, 8)}),
}
ARCHITECTURES = [*TRANSFORMERS, *DIFFUSERS]


def build(name, seed=1, **changes):
    torch.manual_seed(seed)
    if name in DIFFUSERS:
        import diffusers

        return getattr(diffusers, DIFFUSERS[name][0])(**DIFFUSERS[name][1])
    kind = getattr(hf, TRANSFORMERS[name][0])
    config = json.loads(json.dumps(TRANSFORMERS[name][1] | changes))
    return trained(kind(kind.config_class(**config)))


@torch.no_grad()
def trained(model):
    """No bias stays zero, and no norm stays one."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


@torch.no_grad()
def outputs(name, model):
    return model.eval()(**(TRANSFORMERS | DIFFUSERS)[name][2])[0]


def loaded(kind, folder, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def read_folder(folder, but=()):
    """Tensors and JSON by their values, and any other file by its bytes."""

    def read(file):
        if file.suffix == ".safetensors":
            return load_file(file)
        return (
            _unordered(json.loads(file.read_text()))
            if file.suffix == ".json"
            else file.read_bytes()
        )

    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {str(f.relative_to(folder)): read(f) for f in files if f.name not in but}


def _unordered(document):
    """PEFT writes sets as lists."""
    if isinstance(document, dict):
        is_set = {"target_modules", "target_parameters", "modules_to_save"}.__contains__
        return {
            k: sorted(v) if is_set(k) and isinstance(v, list) else v for k, v in document.items()
        }
    return document


def assert_same_folder(actual, expected, but=(), close=False):
    actual, expected = read_folder(actual, but), read_folder(expected, but)
    assert actual.keys() == expected.keys()
    for name, content in expected.items():
        if name.endswith(".safetensors"):
            (torch.testing.assert_close if close else assert_same)(actual[name], content)
        else:
            assert (name, actual[name]) == (name, content)


def save_with_dcp(model, folder):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings(action="ignore"):
        dcp.save({"model": model.state_dict()}, checkpoint_id=folder, no_dist=True)
