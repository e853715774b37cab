"""The architectures that can be exported as GGUF, and how llama.cpp names and orders their weights."""

from typing import Any

import gguf
import torch
from torch import Tensor

from trainer_core.errors import UserError

_ARCHITECTURES = {
    "LlamaForCausalLM": gguf.MODEL_ARCH.LLAMA,
    "MistralForCausalLM": gguf.MODEL_ARCH.LLAMA,
    "Qwen2ForCausalLM": gguf.MODEL_ARCH.QWEN2,
    "Qwen3ForCausalLM": gguf.MODEL_ARCH.QWEN3,
}


def unsupported(what: str) -> UserError:
    return UserError(
        f"--format gguf cannot write {what}; export safetensors, and try llama.cpp's convert_hf_to_gguf.py"
    )


class Decoder:
    def __init__(self, config: Any) -> None:
        kind = (config.architectures or ["this model"])[0]
        if kind not in _ARCHITECTURES:
            raise unsupported(f"{kind}, only {', '.join(_ARCHITECTURES)}")
        self.config, self.architecture = config, _ARCHITECTURES[kind]
        self.head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._names = gguf.get_tensor_name_map(self.architecture, config.num_hidden_layers)
        self._is_llama = self.architecture == gguf.MODEL_ARCH.LLAMA
        self._rope = config.rope_parameters
        if self._rope["rope_type"] not in (("default", "llama3") if self._is_llama else ("default",)):
            raise unsupported(f"rope_type {self._rope['rope_type']}")
        if config.hidden_act != "silu":
            raise unsupported(f"hidden_act {config.hidden_act}")
        if (getattr(config, "sliding_window", None) or config.max_position_embeddings) < config.max_position_embeddings:
            raise unsupported("a sliding_window")
        if kind.startswith("Qwen") and getattr(config, "attention_bias", False):
            raise unsupported("Qwen with attention_bias")
        if kind == "Qwen2ForCausalLM" and self.head_size * config.num_attention_heads != config.hidden_size:
            raise unsupported("Qwen2 with its own head_dim")

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self._rope["rope_theta"])
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    def name_of(self, name: str) -> str:
        if (found := self._names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
            raise unsupported(f"the weight {name}")
        return str(found)

    def reordered(self, name: str, weight: Tensor) -> Tensor:
        """llama.cpp's Llama rotates neighbouring values of a head, where transformers pairs its two halves."""
        if self._is_llama and name.split(".")[-2] in ("q_proj", "k_proj"):
            return weight.unflatten(0, (-1, 2, self.head_size // 2)).transpose(1, 2).flatten(0, 2)
        return weight

    def constants(self) -> dict[str, Tensor]:
        if self._rope["rope_type"] == "default":
            return {}
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        plain = self._rope["rope_theta"] ** -(torch.arange(0, self.head_size, 2) / self.head_size)
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](self.config)
        return {"rope_freqs.weight": plain / scaled}
