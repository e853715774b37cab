"""The architectures that can be exported as GGUF, and how llama.cpp names and orders their weights."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers
from torch import Tensor

from trainer_core.errors import UserError
from trainer_core.model.adapters.adapter_files import BASE_CONFIG

_GEMMA_WITH_TOWER = "Gemma3ForConditionalGeneration"
_ARCHITECTURES = {
    "LlamaForCausalLM": gguf.MODEL_ARCH.LLAMA,
    "MistralForCausalLM": gguf.MODEL_ARCH.LLAMA,
    "Qwen2ForCausalLM": gguf.MODEL_ARCH.QWEN2,
    "Qwen3ForCausalLM": gguf.MODEL_ARCH.QWEN3,
    "Gemma3ForCausalLM": gguf.MODEL_ARCH.GEMMA3,
    _GEMMA_WITH_TOWER: gguf.MODEL_ARCH.GEMMA3,
}


def unsupported(what: str) -> UserError:
    return UserError(
        f"--format gguf cannot write {what}; export safetensors, and try llama.cpp's convert_hf_to_gguf.py"
    )


def decoder_in(folder: Path) -> "Decoder":
    """Returns the decoder of a checkpoint's assets, or of an exported model or adapter."""
    file = folder / BASE_CONFIG if (folder / BASE_CONFIG).is_file() else folder / "config.json"
    if not file.is_file():
        raise unsupported("a model without a transformers config")
    config = transformers.AutoConfig.from_pretrained(file, trust_remote_code=False)
    kind = (config.architectures or ["this model"])[0]
    if kind not in _ARCHITECTURES:
        raise unsupported(f"{kind}, only {', '.join(_ARCHITECTURES)}")
    return (Gemma3 if _ARCHITECTURES[kind] == gguf.MODEL_ARCH.GEMMA3 else Llama)(config, kind)


class Decoder(ABC):
    def __init__(self, config: Any, kind: str) -> None:
        self.config, self.architecture = config, _ARCHITECTURES[kind]
        """The config with which transformers computes what llama.cpp does."""
        self.head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.context: int = config.max_position_embeddings
        self.notices: list[str] = []
        self._names = gguf.get_tensor_name_map(self.architecture, config.num_hidden_layers)

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(self.context)
        writer.add_embedding_length(config.hidden_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    def name_of(self, name: str) -> str | None:
        """Returns llama.cpp's name for a weight, or None if the file leaves it out."""
        if (found := self._names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
            raise unsupported(f"the weight {name}")
        return str(found)

    @abstractmethod
    def stored(self, name: str, weight: Tensor) -> Tensor:
        """Returns a weight as llama.cpp expects it."""

    def constants(self) -> dict[str, Tensor]:
        return {}


class Llama(Decoder):
    """Llama, Mistral and Qwen."""

    def __init__(self, config: Any, kind: str) -> None:
        super().__init__(config, kind)
        self._is_llama, self._rope = self.architecture == gguf.MODEL_ARCH.LLAMA, config.rope_parameters
        if self._rope["rope_type"] not in (("default", "llama3") if self._is_llama else ("default",)):
            raise unsupported(f"rope_type {self._rope['rope_type']}")
        if config.hidden_act != "silu":
            raise unsupported(f"hidden_act {config.hidden_act}")
        if kind.startswith("Qwen") and getattr(config, "attention_bias", False):
            raise unsupported("Qwen with attention_bias")
        if kind == "Qwen2ForCausalLM" and self.head_size * config.num_attention_heads != config.hidden_size:
            raise unsupported("Qwen2 with its own head_dim")
        if (window := getattr(config, "sliding_window", None) or self.context) < self.context:
            self.context = window
            self.notices.append(
                f"llama.cpp has no sliding window for this family, so the file's context length is the window's "
                f"{window:,} tokens. In a longer context, it would answer differently"
            )
        if config.model_type == "mistral":
            self.config = transformers.LlamaConfig(**{k: v for k, v in config.to_dict().items() if k != "model_type"})

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        writer.add_rope_freq_base(self._rope["rope_theta"])

    def stored(self, name: str, weight: Tensor) -> Tensor:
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


class Gemma3(Decoder):
    def __init__(self, config: Any, kind: str) -> None:
        super().__init__(text := config.get_text_config(), kind)
        if kind == _GEMMA_WITH_TOWER:
            text.final_logit_softcapping = None  # this class ignores it
            text.tie_word_embeddings = config.tie_word_embeddings
            self.notices.append(
                "the GGUF file holds only the language model, so it reads no images. For the vision tower, export "
                "safetensors and run llama.cpp's convert_hf_to_gguf.py --mmproj on them"
            )
        for key in ("attention_bias", "attn_logit_softcapping", "use_bidirectional_attention"):
            if getattr(text, key, None):
                raise unsupported(f"Gemma 3 with {key}")
        if text.hidden_activation != "gelu_pytorch_tanh":
            raise unsupported(f"hidden_activation {text.hidden_activation}")
        # The file has no key for it. llama.cpp knows the 27B, whose scale differs, by its number of layers.
        layers = text.num_hidden_layers
        scalar = text.hidden_size // text.num_attention_heads if layers == 62 else self.head_size
        if text.query_pre_attn_scalar != scalar:
            raise unsupported(f"query_pre_attn_scalar {text.query_pre_attn_scalar}, only {scalar} for this model")
        self._full, self._sliding = (text.rope_parameters[key] for key in ("full_attention", "sliding_attention"))
        for rope, known in ((self._full, ("default", "linear")), (self._sliding, ("default",))):
            if rope["rope_type"] not in known:
                raise unsupported(f"rope_type {rope['rope_type']}")
        is_full = [one == "full_attention" for one in text.layer_types]
        self._period = [*is_full, True].index(True) + 1
        if is_full != [(number + 1) % self._period == 0 for number in range(layers)]:
            raise unsupported("layer_types in which full attention does not come at even intervals")

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        writer.add_rope_freq_base(self._full["rope_theta"])
        if self._full["rope_type"] == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self._full["factor"])
        if self._period > 1:
            writer.add_sliding_window(self.config.sliding_window)
            writer.add_rope_freq_base_swa(self._sliding["rope_theta"])
            writer.add_float32("gemma3.rope.local.freq_base", self._sliding["rope_theta"])  # Ollama's name for it
        if self._period not in (1, 6):  # six is llama.cpp's default
            writer.add_sliding_window_pattern(self._period)
        if self.config.final_logit_softcapping:
            writer.add_final_logit_softcapping(self.config.final_logit_softcapping)

    def name_of(self, name: str) -> str | None:
        if name.startswith(("model.vision_tower.", "model.multi_modal_projector.")):
            return None
        return super().name_of(name.replace("model.language_model.", "model."))

    def stored(self, name: str, weight: Tensor) -> Tensor:
        """transformers' Gemma adds one to a norm's weight as it runs, and llama.cpp does not."""
        return weight + 1 if name.endswith("norm.weight") else weight
