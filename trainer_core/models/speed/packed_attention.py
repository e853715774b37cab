"""Attention within examples and windows, which skips the blocks that a mask would hide."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from trainer_core.models.speed.masks import Spans

whole_rows = sdpa_attention_forward
_SHARES_KEYS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # torch 2.11's does not


def packed_attention(spans: Spans, module: Any, tensors: Any, options: dict[str, Any]) -> Any:
    query = tensors[0]
    rows, length = query.shape[0], query.shape[2]
    if query.is_cpu and spans.offsets is not None:
        joined = _in_turn(spans, module, tensors, options)
    elif _suits_flash(tensors, options):
        joined = _in_one_kernel(spans, tensors, options.get("scaling"))
    else:  # on a GPU, one masked kernel beats many small ones
        return whole_rows(module, *tensors, spans.dense(rows, length, query.device), **options)
    return joined.unflatten(0, (rows, length)), None


@torch.compiler.disable
def _in_turn(spans: Any, module: Any, tensors: Any, options: dict[str, Any]) -> Tensor:
    sizes, outputs = spans.offsets.diff().tolist(), []
    for size, *parts in zip(sizes, *(_by_token(tensor).split(sizes) for tensor in tensors), strict=True):
        mask = Spans(None, spans.window).dense(1, size, parts[0].device) if size > (spans.window or size) else None
        parts = [part[None].transpose(1, 2) for part in parts]
        outputs.append(whole_rows(module, *parts, mask, **options | {"is_causal": True})[0])
    return torch.cat(outputs, 1)[0]


def _suits_flash(tensors: Any, options: dict[str, Any]) -> bool:
    """The values have the type to compute in; under autocast, rotating may have widened the others."""
    query, _, value = tensors
    if not value.is_cuda or value.dtype.itemsize != 2 or options.get("dropout"):
        return False
    if options.get("position_bias") is not None or options.get("softcap") is not None:
        return False
    return query.shape[-1] == value.shape[-1] in range(8, 129, 8) and torch.cuda.get_device_capability()[0] >= 8


def _in_one_kernel(spans: Spans, tensors: Any, scale: float | None) -> Any:
    rows, heads, length, _ = tensors[0].shape
    query, key, value = (_by_token(tensor.to(tensors[2].dtype)) for tensor in tensors)
    offsets = spans.offsets
    if offsets is None:
        offsets = torch.arange(rows + 1, dtype=torch.int32, device=query.device) * length
    settings: dict[str, Any] = {"scale": scale, "window_size": (-1 if spans.window is None else spans.window - 1, 0)}
    if _SHARES_KEYS:
        settings["enable_gqa"] = True
    else:
        key, value = (t[:, :, None].expand(-1, -1, heads // t.shape[1], -1).flatten(1, 2) for t in (key, value))
    return varlen_attn(query, key, value, offsets, offsets, length, length, **settings)


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)
