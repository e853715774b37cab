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
    if spans.keys is not None:
        attend = maskless_attention if query.is_cpu or _suits_flash(tensors, options) else _as_whole_rows
        return attend(spans, tensors, options), None
    if query.is_cpu and spans.offsets is not None:
        joined = _in_turn(spans, module, tensors, options)
    elif _suits_flash(tensors, options):
        joined = _in_one_kernel(spans, tensors, options)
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


def _as_whole_rows(spans: Any, tensors: Any, options: dict[str, Any]) -> Tensor:
    """Computes the shared tokens' attention again for each row, since a loop over the rows would wait for the GPU."""
    (rows, length), heads = spans.keys.sources.shape, tensors[0].shape[1]
    whole = [_copies(one, spans.keys.sources.flatten()).view(rows, length, one.shape[1], -1) for one in tensors]
    whole = [one.repeat_interleave(heads // one.shape[2], 2).transpose(1, 2) for one in whole]
    mask = Spans(None, spans.window).dense(rows, length, whole[0].device) if length > (spans.window or length) else None
    output: Tensor = whole_rows(None, *whole, mask, **options)[0]
    return output.flatten(0, 1).index_select(0, spans.keys.own)[None]


def _copies(tensor: Tensor, places: Tensor) -> Tensor:
    """Goes through fp32, because the backward pass adds up the gradients of a token's copies."""
    return _by_token(tensor).float().index_select(0, places).to(tensor.dtype)


def maskless_attention(spans: Spans, tensors: Any, options: dict[str, Any]) -> Tensor:
    """Computes attention within examples on any device, with no mask wider than a window plus a few queries."""
    rows, heads, length, _ = tensors[0].shape
    if spans.keys is not None:
        tensors = tensors[0], *(_copies(one, spans.keys.places)[None].transpose(1, 2) for one in tensors[1:])
    attend = _in_one_kernel if _suits_flash(tensors, options) else _example_by_example
    joined: Tensor = attend(spans, tensors, options)
    return joined.view(rows, length, heads, -1)


@torch.compiler.disable
def _example_by_example(spans: Any, tensors: Any, options: dict[str, Any]) -> Tensor:
    rows, heads, length, _ = tensors[0].shape
    sizes, outputs = [length] * rows if spans.offsets is None else spans.offsets.diff().tolist(), []
    seen = sizes if spans.keys is None else spans.keys.offsets.diff().tolist()
    module = SimpleNamespace(num_key_value_groups=heads // tensors[1].shape[1], is_causal=True)
    if not tensors[0].is_cpu:  # on a GPU, grouped heads would select the kernel that stores every score
        tensors = tensors[0], *(one.repeat_interleave(module.num_key_value_groups, 1) for one in tensors[1:])
        module.num_key_value_groups = 1
    for parts in zip(*map(Tensor.split, map(_by_token, tensors), (sizes, seen, seen)), strict=True):
        example, keys = [part[None].transpose(1, 2) for part in parts], len(parts[1])
        if len(parts[0]) == keys <= (spans.window or keys):
            outputs.append(whole_rows(module, *example, None, **options)[0])
        else:
            outputs += _in_windows(min(spans.window or keys, keys), module, example, options)
    return torch.cat(outputs, 1)


def _in_windows(window: int, module: Any, example: list[Tensor], options: dict[str, Any]) -> Iterator[Tensor]:
    """The queries are those of the example's last tokens."""
    query, key, value = example
    at_once, skipped = min(_QUERIES_AT_ONCE, query.shape[2]), key.shape[2] - query.shape[2]
    if module.num_key_value_groups > 1:  # once, or each iteration would keep a copy
        key, value = (one.repeat_interleave(module.num_key_value_groups, 1) for one in (key, value))
    mask = torch.full((at_once, window - 1 + at_once), -torch.inf, dtype=query.dtype, device=query.device)
    mask = mask.triu(window) + mask.tril(-1)
    for number, queries in enumerate(query.split(at_once, 2)):
        first, count = skipped + number * at_once + 1 - window, queries.shape[2]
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


def _in_one_kernel(spans: Spans, tensors: Any, options: dict[str, Any]) -> Any:
    rows, heads, length, _ = tensors[0].shape
    query, key, value = (_by_token(tensor.to(tensors[2].dtype)) for tensor in tensors)
    offsets = spans.offsets
    if offsets is None:
        offsets = torch.arange(rows + 1, dtype=torch.int32, device=query.device) * length
    window = -1 if spans.window is None else spans.window - 1
    settings: dict[str, Any] = {"scale": options.get("scaling"), "window_size": (window, 0)}
    if _SHARES_KEYS:
        settings["enable_gqa"] = True
    else:
        key, value = (t[:, :, None].expand(-1, -1, heads // t.shape[1], -1).flatten(1, 2) for t in (key, value))
    # With fewer queries than keys, FlashAttention takes the queries to be the last tokens.
    key_offsets, longest = (
        (offsets, length) if spans.keys is None else (spans.keys.offsets, spans.keys.sources.shape[1])
    )
    return varlen_attn(query, key, value, offsets, key_offsets, longest, longest, **settings)


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)
