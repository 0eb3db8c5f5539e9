"""Each text family of transformers on the meta device, at its default sizes but with few layers."""

import copy
import inspect
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from benchmarks.survey.cut import drop_repeated_layers

# A family in several mappings takes the last, which runs the most of its code.
FAMILIES = {
    family: auto_class
    for names, auto_class in [
        (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM),
        (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, transformers.AutoModelForMaskedLM),
        (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForSeq2SeqLM),
    ]
    for family in names
}
WARM_UP = "llama"
LENGTH = 16  # short, since recurrent layers are unrolled along it
ROWS_ON_ZEROS = 512  # what is not a matrix product is really computed, and scans take much memory
_SLIDING_AND_FULL = ["sliding_attention", "full_attention"]
_GEMMA_LAYERS = {"num_hidden_layers": 4, "layer_types": _SLIDING_AND_FULL * 2, "num_kv_shared_layers": 2}
_GEMMA_ASSISTANT = {"num_hidden_layers": 2, "layer_types": _SLIDING_AND_FULL, "hidden_size_per_layer_input": 0}
_QWEN_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_QWEN_INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
# What a default config lacks or contradicts. Some Gemmas size their embeddings by depth, so they cannot be cut later.
REPAIRS: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 6, "moe_intermediate_size": 1408},
    "dots1": {"n_shared_experts": 2, "n_routed_experts": 128, "num_experts_per_tok": 6},
    "encoder-decoder": {
        "encoder": {"model_type": "bert"},
        "decoder": {"model_type": "bert", "is_decoder": True, "add_cross_attention": True},
    },
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "gemma3n_text": _GEMMA_LAYERS,
    "gemma4": {"text_config": _GEMMA_LAYERS},
    "gemma4_assistant": {"text_config": _GEMMA_ASSISTANT | {"vocab_size_per_layer_input": 0}},
    "gemma4_text": _GEMMA_LAYERS,
    "gemma4_unified_assistant": {"text_config": {"num_hidden_layers": 2, "layer_types": _SLIDING_AND_FULL}},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"n_routed_experts": 32},  # its 512 do not fit in memory, even untouched
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _QWEN_INDEXER},
    "qwen4_exp_text": _QWEN_INDEXER,
    "xmod": {"default_language": "en_XX"},
}
# These do not run in bf16, even in eager mode.
IN_FLOAT32 = "deberta", "fnet", "reformer", "xlnet"
# The causal models of these are one part of the family's config.
_DECODER_CONFIGS = {"musicgen": "MusicgenDecoderConfig", "musicgen_melody": "MusicgenMelodyDecoderConfig"}


def build(family: str) -> nn.Module:
    with torch.device("meta"):
        if family in _DECODER_CONFIGS:
            config = getattr(transformers, _DECODER_CONFIGS[family])()
            model = getattr(transformers, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family])(config).bfloat16()
        else:
            config = transformers.AutoConfig.for_model(family, **copy.deepcopy(REPAIRS.get(family, {})))
            model = FAMILIES[family].from_config(
                config, dtype=torch.float32 if family in IN_FLOAT32 else torch.bfloat16
            )
    drop_repeated_layers(model)
    return model.eval()


def inputs(model: Any, rows: int, device: str) -> dict[str, Any]:
    batch = rows // LENGTH
    accepted = inspect.signature(model.forward).parameters
    given: dict[str, Any] = {"input_ids": torch.full((batch, LENGTH), 5, device=device)}
    if "decoder_input_ids" in accepted:
        given["decoder_input_ids"] = given["input_ids"].clone()
    if "shared_kv_states" in accepted and hasattr(model, "pre_projection"):
        given |= _from_the_main_model(model, batch, device)
    if "encoder_inputs_embeds" in accepted:  # a model that always listens
        shape = batch, LENGTH * model.config.downsample_factor, model.config.audio_config.hidden_size
        given["encoder_inputs_embeds"] = torch.zeros(shape, dtype=model.dtype, device=device)
    return given | ({"use_cache": False} if "use_cache" in accepted else {})


def _from_the_main_model(assistant: Any, batch: int, device: str) -> dict[str, Any]:
    """Gemma's assistants read another model's hidden states, keys and values."""

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(batch, *shape, dtype=torch.bfloat16, device=device)

    text = assistant.config.get_text_config()
    shared = {}
    for kind, layer in zip(text.layer_types, assistant.model.layers, strict=True):
        heads = text.num_attention_heads // layer.self_attn.num_key_value_groups
        shared[kind] = tuple(zeros(heads, LENGTH, layer.self_attn.head_dim) for _ in "kv")
    return {"inputs_embeds": zeros(LENGTH, assistant.pre_projection.in_features), "shared_kv_states": shared}
