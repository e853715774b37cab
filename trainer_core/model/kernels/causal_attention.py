"""Causal attention over long rows on a CPU. It uses torch's kernels, but gives the backward kernel less work.

By default, that kernel computes masked blocks of up to 512 keys, and parallelises only over key heads.
"""

from typing import Any

import torch
from torch import Tensor

KEYS_AT_ONCE = 256


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    output: Tensor = _Causal.apply(query, key, value, scale)
    return output


class _Causal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Any:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, normaliser = kernel(query, key, value, 0.0, True, scale=scale)
        context.save_for_backward(query, key, value, output, normaliser)
        context.scale = scale
        return output

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> Any:
        return *_gradients(upstream, *context.saved_tensors, context.scale), None


# This is a custom operator, so that a compiled block does not depend on the number of loop iterations.
@torch.library.custom_op("envtrainer::causal_attention_gradients", mutates_args=())
def _gradients(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, normaliser: Tensor, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    sharing = query.shape[1] // key.shape[1]
    for_query, for_key, for_value = torch.zeros_like(query), torch.empty_like(key), torch.empty_like(value)
    for start in range(0, key.shape[2], KEYS_AT_ONCE):
        own, later = (slice(None), slice(None), slice(start, start + KEYS_AT_ONCE)), slice(start, None)
        keys, values = (tensor[own].repeat_interleave(sharing, 1) for tensor in (key, value))
        seeing, queries, outputs, normalisers = (t[:, :, later] for t in (upstream, query, output, normaliser))
        found = kernel(seeing, queries, keys, values, outputs, normalisers, 0.0, True, scale=scale)
        for_query[:, :, later] += found[0]
        for_key[own], for_value[own] = (part.unflatten(1, (-1, sharing)).sum(2) for part in found[1:])
    return for_query, for_key, for_value


@_gradients.register_fake
def _shapes(upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)
