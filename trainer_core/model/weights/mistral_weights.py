"""Mistral's own model folders, with `params.json` and `consolidated.safetensors`, read as transformers' model."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainer_core.errors import Problem, UserError
from trainer_core.model.weights.tensor_files import Derived, Readable, StoredTensor, whole

FILE = "consolidated.safetensors"
_SIZES = {
    **{"dim": "hidden_size", "hidden_dim": "intermediate_size", "n_layers": "num_hidden_layers"},
    **{"n_heads": "num_attention_heads", "n_kv_heads": "num_key_value_heads", "head_dim": "head_dim"},
    **{"norm_eps": "rms_norm_eps", "vocab_size": "vocab_size"},
}
_OPTIONAL = {"rope_theta": 1e6, "sliding_window": None, "max_position_embeddings": 131072}
_PARTS = {
    **{"tok_embeddings": "embed_tokens", "attention": "self_attn", "feed_forward": "mlp"},
    **{"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"},
    **{"wq": "q_proj", "wk": "k_proj", "wv": "v_proj", "wo": "o_proj"},
    **{"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"},
}


def config_of(folder: Path) -> dict[str, Any]:
    path = folder / "params.json"
    try:
        params = {key: value for key, value in json.loads(path.read_bytes()).items() if value is not None}
    except (OSError, ValueError) as error:
        raise UserError(Problem(f"cannot read {path}: {error}; copy the model again", "model.path")) from None
    lacking, beyond = _SIZES.keys() - params.keys(), params.keys() - {*_SIZES, *_OPTIONAL, "max_seq_len"}
    if isinstance(params.get("sliding_window"), list):
        beyond.add("a sliding_window for each layer")
    if lacking or beyond:
        raise UserError(
            Problem(
                f"{path} {'lacks' if lacking else 'has'} {', '.join(sorted(lacking or beyond))}, and only Mistral's "
                "dense text models open in this layout. Use the model's transformers version, or convert it with the "
                "script for its family in a checkout of transformers, such as: python src/transformers/models/mistral/"
                f"convert_mistral_weights_to_hf.py {folder} OUTPUT",
                "model.path",
            )
        )
    config = {theirs: params[ours] for ours, theirs in _SIZES.items()}
    return config | {key: params.get(key, default) for key, default in _OPTIONAL.items()} | {"model_type": "mistral"}


def renamed(stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    def new_name(name: str) -> str:
        parts = [_PARTS.get(part, part) for part in name.split(".")]
        return "lm_head.weight" if name == "output.weight" else ".".join(["model", *parts])

    return {new_name(name): tensor for name, tensor in stored.items()}


def reordered(stored: Mapping[str, Readable], head_size: int) -> dict[str, Readable]:
    """Permutes the query and key rows, as Mistral's RoPE pairs adjacent features and transformers' pairs the halves."""

    def rows(weight: Readable, start: int, stop: int) -> torch.Tensor:
        pairs = whole(weight).view(-1, head_size // 2, 2, weight.shape[1])
        return pairs.transpose(1, 2).reshape(weight.shape)[start:stop]

    rotary = {name: one for name, one in stored.items() if name.endswith(("q_proj.weight", "k_proj.weight"))}
    return {**stored, **{name: Derived(t.path, t.dtype, t.shape, partial(rows, t)) for name, t in rotary.items()}}
