"""Builds the transformers config that a recipe describes, and a causal language model from a config."""

import copy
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
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    PreTrainedConfig,
)

from indexed_data.tokenizer import Tokenizer
from trainer_core.errors import Problem, UserError, nearest, refuse
from trainer_core.model import config_changes
from trainer_core.model.adapters.adapter_files import StoredAdapter, base_config_file
from trainer_core.model.config_changes import construct
from trainer_core.model.families import layer_configs
from trainer_core.model.location import is_mistral_folder, model_folder
from trainer_core.model.repository_code import copy_code, own_config_class, save_registered_class
from trainer_core.model.towers import copy_processor, has_towers
from trainer_core.model.weights.mistral_weights import config_of
from trainer_core.model.weights.quantized_files import format_problems
from trainer_core.recipe.model import Model
from trainer_core.recipe.schema import Recipe


def build_config(recipe: Recipe, tokenizer: Tokenizer | None) -> Any:
    section = recipe.model
    published = published_config(section)
    config_class = _class_of(section, published)
    if quantization := published.pop("quantization_config", None):  # its tensors are dequantised as they are read
        refuse(format_problems(quantization, section.lora is not None))
    if section.path is None:
        refuse(config_changes.unknown_keys(config_class, section.config, {}))
        values = _of_tokenizer(tokenizer) | config_changes.by_own_names(config_class, section.config)
    else:
        values = _changed(section, config_class, published)
    if section.attention:
        values = values | {"attn_implementation": section.attention}
    config = construct(config_class, values)
    trained_type = (section._trained_config or {}).get("model_type", config.model_type)
    if has_towers(config) and trained_type == config.get_text_config().model_type != config.model_type:
        config = config.get_text_config()  # the checkpoint holds the language model alone
    if tokenizer is not None:
        text = config.get_text_config()
        if section.add_tokens or section.special_tokens or _adapter_has_rows_for(section, tokenizer):
            text.vocab_size = max(text.vocab_size, tokenizer.vocab_size)
        # Not the pad token, which would become the embeddings' `padding_idx` and stop that row from training.
        if "bos_token" in section.special_tokens:
            text.bos_token_id = tokenizer.bos_id
        if "eos_token" in section.special_tokens:
            text.eos_token_id = tokenizer.eos_id
    refuse(_untrainable(config, recipe))
    return config


def _class_of(section: Model, published: dict[str, Any]) -> Any:
    kind = section.config.get("model_type", published.get("model_type"))
    own_class = own_config_class(section, published, kind in CONFIG_MAPPING)
    if own_class is None and kind not in CONFIG_MAPPING:
        guess = nearest(str(kind), CONFIG_MAPPING.keys())
        fix = f"did you mean {guess}?" if guess else "upgrade transformers, or choose a model that it has"
        key = "model.config.model_type" if "model_type" in section.config else "model.path"
        raise UserError(Problem(f"transformers has no model type {kind}; {fix}", key))
    return own_class or CONFIG_MAPPING[kind]


def _of_tokenizer(tokenizer: Tokenizer | None) -> dict[str, Any]:
    if tokenizer is None:
        return {}
    ids = {"pad_token_id": None, "bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    return {"vocab_size": tokenizer.vocab_size, **ids}


def _changed(section: Model, config_class: Any, published: dict[str, Any]) -> dict[str, Any]:
    """Returns the published config with the changes that `model.lora.adapter` was trained with, then the recipe's."""
    brought = {}
    if (file := base_config_file(section)) is not None:
        brought = config_changes.without_head(changes_in(section, file))
    if (trained := section._trained_config) is not None and (brought or section.config):
        return config_changes.as_trained(config_class, published, brought | section.config, trained)
    if brought:
        published = config_changes.overlaid(construct(config_class, published), published, brought)
    return config_changes.with_changes(config_class, published, section.config)


def changes_in(section: Model, file: Path) -> dict[str, Any]:
    """Returns how a saved config differs from that of `model.path`, whichever transformers version wrote each."""
    try:
        saved = dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(Problem(f"cannot read {file}: {error}; copy it again", "model.lora.adapter")) from None
    published = published_config(section)
    config_class = _class_of(section, published)
    if saved.get("model_type") not in (config_class.model_type, published.get("model_type")):
        message = (
            f"the adapter in {file.parent} is for a {saved.get('model_type')}; name the model that it was trained on"
        )
        raise UserError(Problem(message, "model.path"))
    return config_changes.differences(construct(config_class, published), construct(config_class, saved))


def _adapter_has_rows_for(model: Model, tokenizer: Tokenizer) -> bool:
    """Whether the adapter in `model.lora.adapter` includes embeddings that were resized to the tokenizer's size."""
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


def starting_config(model: Model) -> dict[str, Any]:
    file = base_config_file(model)
    return published_config(model) if file is None else dict(PreTrainedConfig.get_config_dict(file)[0])


def _untrainable(config: Any, recipe: Recipe) -> Iterator[Problem]:
    text = config.get_text_config()
    if getattr(config, "quantization_config", None):
        yield Problem(
            "is not used here; remove it. For a 4-bit base, set model.quantize", "model.config.quantization_config"
        )
    if (
        getattr(text, "hidden_size_per_layer_input", 0)
        and text.vocab_size > text.vocab_size_per_layer_input
        and recipe.model.add_tokens
    ):
        yield Problem("this model's per-layer embeddings cannot grow; use tokens that it has", "model.add_tokens")
    for key in ("layerdrop", "encoder_layerdrop", "decoder_layerdrop"):
        if getattr(config if config.is_encoder_decoder else text, key, 0):
            yield Problem("ranks that drop different layers would get out of sync; set it to 0", f"model.config.{key}")
    for layer in layer_configs(config):
        heads, shared = getattr(layer, "num_attention_heads", None), getattr(layer, "num_key_value_heads", None)
        if isinstance(heads, int) and isinstance(shared, int) and (shared < 1 or heads % shared):
            message = f"{shared} does not divide the {heads} attention heads; choose a number that does"
            yield Problem(message, "model.config.num_key_value_heads")
            break
    positions = getattr(text, "max_position_embeddings", None)
    if isinstance(positions, int) and 0 < positions < recipe.data.seq_len:
        fix = f"set it to {positions} or less"
        if recipe.model.path is None or getattr(text, "rope_parameters", None):  # learned positions cannot grow
            fix += ", or raise model.config.max_position_embeddings"
        yield Problem(f"{recipe.data.seq_len} is more than the model's {positions} positions; {fix}", "data.seq_len")


def causal_model(config: Any) -> nn.Module:
    kind, config = type(config), copy.deepcopy(config)
    if getattr(config.get_text_config(), "output_router_logits", False):
        # transformers' term depends on how rows are batched, so `train.balance_loss` takes its place.
        config.get_text_config().output_router_logits = False
    if hasattr(kind, "own_model_class"):
        return kind.own_model_class._from_config(config, dtype=torch.float32)
    sees_ahead = kind in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    sees_images = has_towers(config) and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not sees_images and (kind not in MODEL_FOR_CAUSAL_LM_MAPPING or sees_ahead):
        raise UserError(Problem(f"{config.model_type} is not a causal language model; choose one that is", "model"))
    try:
        maker = AutoModelForImageTextToText if sees_images else AutoModelForCausalLM
        model: nn.Module = maker.from_config(config, dtype=torch.float32)
    except (ValueError, ImportError, KeyError, AssertionError) as error:
        key = "model.attention" if config._attn_implementation and "att" in str(error).lower() else "model.config"
        raise UserError(Problem(f"transformers cannot build this model: {error}", key)) from None
    return model


def seq2seq_model(config: Any) -> nn.Module:
    if type(config) not in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        raise UserError(
            Problem(f"{config.model_type} does not turn text into text; choose a model such as T5", "model")
        )
    try:
        model: nn.Module = AutoModelForSeq2SeqLM.from_config(copy.deepcopy(config), dtype=torch.float32)
    except (ValueError, ImportError, KeyError, AssertionError) as error:
        raise UserError(Problem(f"transformers cannot build this model: {error}", "model.config")) from None
    return model


def save_config(model: Any, section: Model, folder: Path) -> None:
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        return
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    save_registered_class(model, config, folder)
    config.save_pretrained(folder)
    copy_code(section, config, folder)
    copy_processor(section, config, folder)
