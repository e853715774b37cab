"""Takes the place of transformers' `sdpa` attention, and chooses a faster way where a forward pass allows one."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from trainer_core.speed.causal_attention import KEYS_AT_ONCE, causal_attention
from trainer_core.speed.packed_attention import Examples, packed_attention, whole_rows


def attention_arguments(model: Any, position_ids: Tensor | None) -> dict[str, Any]:
    """For the model's forward pass. Without them, attention is transformers' own."""
    if not getattr(model, "_supports_attention_backend", False) or model.config._attn_implementation != "sdpa":
        return {}
    return {"faster_attention": True, "packed_examples": None if position_ids is None else Examples(position_ids)}


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    allowed, examples = options.pop("faster_attention", False), options.pop("packed_examples", None)
    if allowed and options.get("position_bias") is None and options.get("softcap") is None:
        if attention_mask is not None and examples is not None:
            return packed_attention(examples, module, (query, key, value), attention_mask, options)
        if attention_mask is None and _is_plainly_causal(module, options) and _is_long_on_a_cpu(query, key, value):
            return causal_attention(query, key, value, options.get("scaling")).transpose(1, 2).contiguous(), None
    return whole_rows(module, query, key, value, attention_mask, **options)


def _is_plainly_causal(module: Any, options: dict[str, Any]) -> bool:
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    return bool(causal) and not options.get("dropout")


def _is_long_on_a_cpu(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not query.is_cpu or not query.dtype == key.dtype == value.dtype == torch.float32:
        return False
    return query.shape[2:] == key.shape[2:] == value.shape[2:] and query.shape[2] > 2 * KEYS_AT_ONCE


AttentionInterface.register("sdpa", _attention)
