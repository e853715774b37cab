"""The transformers config that a recipe describes, and the causal model of a config."""

import copy
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from indexed_data.tokenizer import Tokenizer
from trainer_core.errors import Problem, UserError, nearest, refuse
from trainer_core.models.adapter_files import StoredAdapter
from trainer_core.models.location import is_mistral_folder, model_folder
from trainer_core.models.repository_code import copy_code, own_config_class
from trainer_core.models.towers import copy_processor, has_towers
from trainer_core.models.weights.mistral_weights import config_of
from trainer_core.models.weights.quantized_files import format_problems
from trainer_core.recipe.model import Model
from trainer_core.recipe.schema import Recipe

# Configs take these without listing them.
_UNLISTED_KEYS = (
    *("model_type", "attn_implementation", "experts_implementation", "num_labels", "tie_word_embeddings"),
    *("rope_theta", "rope_scaling", "partial_rotary_factor", "head_dim", "pad_token_id"),
)


def build_config(recipe: Recipe, tokenizer: Tokenizer | None) -> Any:
    published = published_config(recipe.model)
    changes = copy.deepcopy(recipe.model.config)
    kind = changes.get("model_type", published.get("model_type"))
    own_class = own_config_class(recipe.model, published, kind in CONFIG_MAPPING)
    if own_class is None and kind not in CONFIG_MAPPING:
        guess = nearest(str(kind), CONFIG_MAPPING.keys())
        fix = f"did you mean {guess}?" if guess else "upgrade transformers, or choose a model that it has"
        key = "model.config.model_type" if "model_type" in changes else "model.path"
        raise UserError(Problem(f"transformers has no model type {kind}; {fix}", key))
    config_class = own_class or CONFIG_MAPPING[kind]
    refuse(_unknown_keys(config_class, changes, published))
    if quantization := published.pop("quantization_config", None):  # its tensors are expanded as they are read
        refuse(format_problems(quantization, recipe.model.lora is not None))
    for key in changes.keys() & published.keys() & config_class.sub_configs.keys():
        if isinstance(changes[key], dict) and isinstance(inner := published[key], dict):
            if inner.get("model_type") in CONFIG_MAPPING:
                refuse(_unknown_keys(CONFIG_MAPPING[inner["model_type"]], changes[key], inner, f"{key}."))
            changes[key] = inner | changes[key]
    if recipe.model.attention:
        changes["attn_implementation"] = recipe.model.attention
    changes = {config_class.attribute_map.get(key, key): value for key, value in changes.items()}
    if "rope_theta" in changes and isinstance(published.get("rope_parameters"), dict):
        published["rope_parameters"]["rope_theta"] = changes.pop("rope_theta")
    if not published and tokenizer is not None:
        published = {"vocab_size": tokenizer.vocab_size, "pad_token_id": None}
        published |= {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    try:
        config = config_class(**{key: value for key, value in (published | changes).items() if key != "model_type"})
    except Exception as error:
        raise UserError(Problem(" ".join(str(error).split()), "model.config")) from None
    if tokenizer is not None and (recipe.model.add_tokens or _adapter_has_rows_for(recipe.model, tokenizer)):
        config.get_text_config().vocab_size = max(config.get_text_config().vocab_size, tokenizer.vocab_size)
    refuse(_untrainable(config, recipe))
    return config


def _adapter_has_rows_for(model: Model, tokenizer: Tokenizer) -> bool:
    """Whether the adapter to start from brings embeddings that have grown to the tokenizer's size."""
    if model.lora is None or model.lora.adapter is None:
        return False
    start = StoredAdapter(model)
    return any(start.tensors[name].shape[:1] == (tokenizer.vocab_size,) for name in start.whole)


def published_config(model: Model) -> dict[str, Any]:
    if model.path is None:
        return {}
    path = model_folder(model, model.path) / "config.json"
    if is_mistral_folder(path.parent):
        return config_of(path.parent)
    try:
        return dict(PreTrainedConfig.get_config_dict(path.parent)[0])
    except (OSError, json.JSONDecodeError) as error:
        raise UserError(Problem(f"cannot read {path}: {error}; copy the model again", "model.path")) from None


def _unknown_keys(
    config_class: Any, changes: dict[str, Any], published: dict[str, Any], under: str = ""
) -> Iterator[Problem]:
    # transformers keeps any key without a word, so a slip would train a model of the default size.
    known = {name for base in config_class.__mro__ for name in inspect.signature(base.__init__).parameters}
    known |= {*config_class.attribute_map, *published, *_UNLISTED_KEYS}
    for key in changes:
        if key not in known:
            guess = nearest(key, known)
            fix = f"did you mean {guess}?" if guess else f"see transformers' {config_class.__name__}"
            yield Problem(f"a {config_class.model_type} config has no such key; {fix}", f"model.config.{under}{key}")


def _untrainable(config: Any, recipe: Recipe) -> Iterator[Problem]:
    text = config.get_text_config()
    if getattr(config, "quantization_config", None):
        yield Problem(
            "is not used here; remove it. For a 4-bit base, set model.quantize", "model.config.quantization_config"
        )
    if getattr(text, "output_router_logits", False):
        yield Problem(
            "the router's balancing loss depends on how rows are batched, and is not trained on; set this to false",
            "model.config.output_router_logits",
        )
    if (
        getattr(text, "hidden_size_per_layer_input", 0)
        and text.vocab_size > text.vocab_size_per_layer_input
        and recipe.model.add_tokens
    ):
        yield Problem("this model's per-layer embeddings cannot grow; use tokens that it has", "model.add_tokens")
    if getattr(text, "layerdrop", 0):
        yield Problem("ranks that drop different layers would fall out of step; set it to 0", "model.config.layerdrop")
    heads, shared = getattr(text, "num_attention_heads", None), getattr(text, "num_key_value_heads", None)
    if isinstance(heads, int) and isinstance(shared, int) and (shared < 1 or heads % shared):
        message = f"{shared} does not divide the {heads} attention heads; choose a number that does"
        yield Problem(message, "model.config.num_key_value_heads")
    positions = getattr(text, "max_position_embeddings", None)
    if isinstance(positions, int) and 0 < positions < recipe.data.seq_len:
        yield Problem(
            f"{recipe.data.seq_len} is more than the model's {positions} positions; "
            "lower it, or raise model.config.max_position_embeddings",
            "data.seq_len",
        )


def causal_model(config: Any, keeps_towers: bool = True) -> nn.Module:
    kind = type(config)
    if hasattr(kind, "own_model_class"):
        return kind.own_model_class._from_config(copy.deepcopy(config), dtype=torch.float32)
    sees_ahead = kind in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    sees_images = keeps_towers and has_towers(config) and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not sees_images and (kind not in MODEL_FOR_CAUSAL_LM_MAPPING or sees_ahead):
        raise UserError(Problem(f"{config.model_type} is not a causal language model; choose one that is", "model"))
    try:
        maker = AutoModelForImageTextToText if sees_images else AutoModelForCausalLM
        model: nn.Module = maker.from_config(copy.deepcopy(config), dtype=torch.float32)
    except (ValueError, ImportError, KeyError, AssertionError) as error:
        key = "model.attention" if config._attn_implementation and "att" in str(error).lower() else "model.config"
        raise UserError(Problem(f"transformers cannot build this model: {error}", key)) from None
    return model


def save_config(model: Any, section: Model, folder: Path) -> None:
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        return
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    copy_code(section, config, folder)
    copy_processor(section, config, folder)
