"""A tiny model of each recent family, with the features that set it apart."""

import copy

from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.harness.runs import TINY

_TEXT = {key: value for key, value in TINY.items() if key != "model_type"} | {"head_dim": 8, "initializer_range": 0.1}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_TOWER = {"hidden_size": 16, "intermediate_size": 24}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 5e5}
_QWEN_TOWER = _TOWER | {
    "depth": 2,
    "num_heads": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
    "patch_size": 2,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_QWEN_VL = {
    "text_config": _TEXT | {"rope_parameters": _MROPE},
    "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
}
_DELTA_NET = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_DELTA_NET |= {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": _MROPE, "head_dim": 32}
_GEMMA_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
_SMOLVLM = {
    "text_config": _TEXT | {"model_type": "llama"},
    "vision_config": _GEMMA_TOWER | {"image_size": 8},
    "pad_token_id": None,
}
_GEMMA4 = (
    _TEXT | _WINDOWS | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 257}
)
_GEMMA4 |= {
    "num_hidden_layers": 4,
    "layer_types": _WINDOWS["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "pad_token_id": 0,
}
_GEMMA4 |= {"initializer_range": 0.02}  # its attention is not scaled down, and magnifies rounding as it is
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}

FAMILIES = {
    "Llama 3": _TEXT | {"model_type": "llama", "rope_parameters": _LLAMA3, "tie_word_embeddings": True},
    "Qwen3": _TEXT | {"model_type": "qwen3"},
    "Qwen3 MoE": _TEXT | _EXPERTS | {"model_type": "qwen3_moe", "num_experts": 12},
    "Qwen3.5": {"model_type": "qwen3_5", "text_config": _TEXT | _DELTA_NET, "vision_config": _QWEN_TOWER},
    "Qwen3-VL": _QWEN_VL | {"model_type": "qwen3_vl"},
    "Qwen3-VL MoE": _QWEN_VL
    | {"model_type": "qwen3_vl_moe", "text_config": _QWEN_VL["text_config"] | _EXPERTS | {"num_experts": 4}},
    "SmolVLM": _SMOLVLM | {"model_type": "idefics3"},
    "SmolVLM2": _SMOLVLM | {"model_type": "smolvlm"},
    "Gemma 3": {
        "model_type": "gemma3",
        "text_config": _TEXT | _WINDOWS,
        "vision_config": _GEMMA_TOWER | {"image_size": 8},
        "mm_tokens_per_image": 4,
    },
    "Gemma 4": {
        "model_type": "gemma4",
        "text_config": _GEMMA4,
        "vision_config": _GEMMA_TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    },
    "Gemma 4 MoE": _GEMMA4 | _GEMMA4_EXPERTS | {"model_type": "gemma4_text"},
    "gpt-oss": _TEXT
    | _WINDOWS
    | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    "Phi-3, Phi-4": _TEXT | {"model_type": "phi3"},
    "GLM-4.5": _TEXT | _EXPERTS | {"model_type": "glm4_moe", "n_routed_experts": 4, "num_hidden_layers": 5},
    "Mixtral": _TEXT | {"model_type": "mixtral", "num_local_experts": 4},
    "LFM2": _TEXT
    | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}


def class_for(config):
    return AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM


def tiny_model(config, **options):
    return class_for(config).from_config(AutoConfig.for_model(**copy.deepcopy(config)), **options)
