"""Attention within examples and windows, which skips the blocks that a mask would hide."""

import inspect
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from trainer_core.model.kernels.masks import Spans

whole_rows = sdpa_attention_forward
_QUERIES_AT_ONCE = 256
_FLASH_HEADS = (*range(8, 193, 8), 256)  # consumer cards have no backward kernel for some sizes in between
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


def maskless_attention(spans: Spans, tensors: Any, options: dict[str, Any]) -> Tensor:
    """Computes attention within examples on any device, with no mask wider than a window plus a few queries."""
    rows, heads, length, _ = tensors[0].shape
    if _suits_flash(tensors, options):
        joined: Tensor = _in_one_kernel(spans, tensors, options.get("scaling"))
        return joined.view(rows, length, heads, -1)
    sizes, outputs = [length] * rows if spans.offsets is None else spans.offsets.diff().tolist(), []
    module = SimpleNamespace(num_key_value_groups=heads // tensors[1].shape[1], is_causal=True)
    if not tensors[0].is_cpu:  # on a GPU, grouped heads would select the kernel that stores every score
        tensors = tensors[0], *(one.repeat_interleave(module.num_key_value_groups, 1) for one in tensors[1:])
        module.num_key_value_groups = 1
    for parts in zip(*(_by_token(tensor).split(sizes) for tensor in tensors), strict=True):
        example = [part[None].transpose(1, 2) for part in parts]
        if len(parts[0]) <= (spans.window or length):
            outputs.append(whole_rows(module, *example, None, **options)[0])
        else:
            outputs += _in_windows(spans.window or length, module, example, options)
    return torch.cat(outputs, 1).view(rows, length, heads, -1)


def _in_windows(window: int, module: Any, example: list[Tensor], options: dict[str, Any]) -> Iterator[Tensor]:
    query, key, value = example
    if module.num_key_value_groups > 1:  # once, or each iteration would keep a copy
        key, value = (one.repeat_interleave(module.num_key_value_groups, 1) for one in (key, value))
    mask = torch.full(
        (_QUERIES_AT_ONCE, window - 1 + _QUERIES_AT_ONCE), -torch.inf, dtype=query.dtype, device=query.device
    )
    mask = mask.triu(window) + mask.tril(-1)
    for number, queries in enumerate(query.split(_QUERIES_AT_ONCE, 2)):
        first, count = number * _QUERIES_AT_ONCE + 1 - window, queries.shape[2]
        seen = slice(max(first, 0), first + window - 1 + count)
        own = mask[None, None, :count, seen.start - first : seen.stop - first]
        yield whole_rows(None, queries, key[:, :, seen], value[:, :, seen], own, **options)[0]


def _suits_flash(tensors: Any, options: dict[str, Any]) -> bool:
    """Whether FlashAttention applies. It checks the values' dtype, as RoPE may upcast the others under autocast."""
    query, _, value = tensors
    if not value.is_cuda or value.dtype.itemsize != 2 or options.get("dropout"):
        return False
    if options.get("position_bias") is not None or options.get("softcap") is not None:
        return False
    return query.shape[-1] == value.shape[-1] in _FLASH_HEADS and torch.cuda.get_device_capability()[0] >= 8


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
