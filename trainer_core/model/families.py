"""Which of transformers' model types support packing, and which cannot be trained correctly."""

from importlib.metadata import version
from typing import Any

from trainer_core.errors import Problem, UserError

# transformers masks attention where positions restart, but only some of its models ask it to, and the others would
# silently attend across documents. A test runs each of these against its documents alone.
SEPARATING_MODELS = (
    *("cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo", "olmo2", "olmo3", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "starcoder2"),
    *("gemma3", "gemma4", "gemma4_text", "glm4_moe", "qwen3_vl", "qwen3_vl_moe", "idefics3", "smolvlm"),
    *(["gpt_oss"] if tuple(map(int, version("transformers").split(".")[:2])) >= (5, 27) else []),
)


def why_rows_mix(config: Any) -> Problem | None:
    """Returns a problem if the model makes a row's loss depend on its padding or on other rows in the batch."""
    kind = config.model_type
    sees_ahead = (kind == "xlnet" and config.attn_type != "uni") or (
        kind == "bert-generation" and not config.is_decoder
    )
    if sees_ahead or kind in ("cpmant", "prophetnet"):
        cause = f"a {kind} model's prediction at a position depends on the positions after it, padding included"
        return Problem(f"{cause}; choose a causal language model", "model")
    if kind == "doge" and config.is_moe:
        cause = "Doge's experts route each token by the scores of others, in later positions and other rows"
        return Problem(f"{cause}, so the loss would depend on the batch; set it to false", "model.config.is_moe")
    if kind == "nllb-moe":
        cause = "NLLB-MoE's experts drop tokens by the load of the whole micro-batch"
        return Problem(f"{cause}, so a row's loss would depend on its neighbours; choose another model", "model")
    return None


def layer_configs(config: Any) -> list[Any]:
    """Returns a config for each layer. Gemma 4's layers differ, and its own config refuses to say how wide a head
    is."""
    text = config.get_text_config()
    return list(text.per_layer_config) if text.is_heterogeneous else [text] * getattr(text, "num_hidden_layers", 1)


def decoder_start(config: Any) -> int | None:
    """Returns the token that an encoder-decoder's decoder reads first, or None for any other model."""
    if not getattr(config, "is_encoder_decoder", False):
        return None
    if (token := getattr(config, "decoder_start_token_id", None)) is None:
        message = "the decoder needs a first token; set it, for T5 to the pad token's id"
        raise UserError(Problem(message, "model.config.decoder_start_token_id"))
    return int(token)


def separates(config: Any) -> bool:
    return config.model_type in SEPARATING_MODELS and config._attn_implementation in (None, "sdpa", "eager")


def check_separates(config: Any) -> None:
    if config.model_type not in SEPARATING_MODELS:
        message = f"{config.model_type} models are not known to keep documents apart; turn it off, or use one of"
        raise UserError(Problem(f"{message} {', '.join(SEPARATING_MODELS)}", "data.separate_documents"))
    if not separates(config):
        message = f"needs the attention sdpa or eager, not {config._attn_implementation}"
        raise UserError(Problem(f"{message}; change model.attention", "data.separate_documents"))
