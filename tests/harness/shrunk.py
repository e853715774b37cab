"""A tiny config of any of transformers' families, made from its default one."""

from transformers import AutoConfig

_SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd"), 32),
    **dict.fromkeys(("num_attention_heads", "n_heads", "n_head", "linear_num_value_heads"), 4),
    **dict.fromkeys(("num_key_value_heads", "kv_n_heads", "linear_num_key_heads"), 2),
    **dict.fromkeys(("num_hidden_layers", "n_layers", "n_layer"), 4),
    **dict.fromkeys(("head_dim", "kv_channels", "linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "index_head_dim"), 8),
    **dict.fromkeys(("intermediate_size", "ffn_hidden_size", "intermediate_size_mlp"), 48),
    **dict.fromkeys(("moe_intermediate_size", "shared_intermediate_size", "shared_expert_intermediate_size"), 24),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "o_lora_rank"), 16),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 6),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_top_k"), 2),
    **dict.fromkeys(("n_group", "topk_group"), 1),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 256),
    **{"vocab_size": 257, "initializer_range": 0.1},
}


def shrunk(model_type, **changes):
    """As the keys of `model.config`. A model that has towers gives its language model."""
    default = AutoConfig.for_model(model_type).get_text_config()
    sizes = {key: value for key, value in _SIZES.items() if key in vars(default)}
    return {"model_type": default.model_type} | sizes | changes
