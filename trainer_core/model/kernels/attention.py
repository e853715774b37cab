"""Replaces transformers' `sdpa` attention with one that uses a faster kernel when the forward pass allows it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from trainer_core.errors import RunError
from trainer_core.model.context_parallel import by_heads, by_positions
from trainer_core.model.kernels.causal_attention import KEYS_AT_ONCE, causal_attention
from trainer_core.model.kernels.masks import Spans, masks_as_spans, spans_or_mask, takes_spans
from trainer_core.model.kernels.packed_attention import maskless_attention, packed_attention, whole_rows

_WHOLE_ROWS = Spans(None)


@contextmanager
def own_attention() -> Iterator[None]:
    """Registers our `sdpa` around a run's forward and backward passes, unless the user has registered their own."""
    with ExitStack() as undo:
        if (AttentionInterface()["sdpa"], AttentionMaskInterface()["sdpa"]) == (whole_rows, sdpa_mask):
            for interface, ours in ((AttentionInterface, _attention), (AttentionMaskInterface, spans_or_mask)):
                undo.callback(interface.register, "sdpa", interface()["sdpa"])
                interface.register("sdpa", ours)
        yield


def is_own_attention() -> bool:
    return AttentionInterface()["sdpa"] is _attention


@contextmanager
def faster_attention(model: Any, input_ids: Tensor, spans: Spans = _WHOLE_ROWS) -> Iterator[dict[str, Any]]:
    """Wraps a causal model's forward pass, and yields extra arguments for it."""
    ours = getattr(model, "_supports_attention_backend", False) and model.config._attn_implementation == "sdpa"
    if spans.group is not None and not (ours and is_own_attention() and takes_spans(model)):
        raise RunError(
            "context parallelism cannot be used with a plugin that replaces sdpa attention; remove one of them"
        )
    if not ours or not is_own_attention():
        yield {}
    elif not takes_spans(model):
        yield {"faster_attention": True}
    else:
        with masks_as_spans(input_ids, spans) as attention_mask:
            yield {"faster_attention": True, "attention_mask": attention_mask}


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """For passes whose length changes each time. cuDNN would build a plan for each, and has given wrong tokens."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    allowed = options.pop("faster_attention", False)
    if isinstance(attention_mask, Spans) and attention_mask.group is not None:
        return _across_ranks(attention_mask, (query, key, value), options), None
    if isinstance(attention_mask, Spans):
        return packed_attention(attention_mask, module, (query, key, value), options)
    allowed = allowed and attention_mask is options.get("position_bias") is options.get("softcap") is None
    if allowed and _is_plainly_causal(module, options) and _is_long_on_a_cpu(query, key, value):
        return causal_attention(query, key, value, options.get("scaling")).transpose(1, 2).contiguous(), None
    return whole_rows(module, query, key, value, attention_mask, **options)


@torch.compiler.disable
def _across_ranks(spans: Any, tensors: Any, options: dict[str, Any]) -> Tensor:
    return by_positions(maskless_attention(spans, by_heads(tensors, spans.group), options), spans.group)


def _is_plainly_causal(module: Any, options: dict[str, Any]) -> bool:
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    return bool(causal) and not options.get("dropout")


def _is_long_on_a_cpu(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not query.is_cpu or not query.dtype == key.dtype == value.dtype == torch.float32:
        return False
    return query.shape[2:] == key.shape[2:] == value.shape[2:] and query.shape[2] > 2 * KEYS_AT_ONCE
