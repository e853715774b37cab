"""Attention over a packed row one example at a time, which skips the blocks that its mask would hide."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

_whole_rows = AttentionInterface()["sdpa"]


class _Examples:
    def __init__(self, position_ids: Tensor) -> None:
        self.edges = [[0, *((row.diff() != 1).nonzero().flatten() + 1).tolist(), len(row)] for row in position_ids]
        self._masks: dict[Tensor, list[list[Tensor | None]] | None] = {}

    def blocks_of(self, mask: Tensor) -> list[list[Tensor | None]] | None:
        """Each example's part of the mask, None where that is plainly causal; or None if the mask reaches outside."""
        if mask not in self._masks:
            rows = mask.expand(len(self.edges), -1, -1, -1).split(1)
            parts = [[row[..., a:b, a:b] for a, b in pairwise(e)] for row, e in zip(rows, self.edges, strict=True)]
            inside = sum(part.sum() for row in parts for part in row) == sum(row.sum() for row in rows)
            blocks = [[None if part.equal(torch.ones_like(part).tril()) else part for part in row] for row in parts]
            self._masks[mask] = blocks if inside else None
        return self._masks[mask]


def packing_arguments(model: Any, position_ids: Tensor | None) -> dict[str, Any]:
    """For the model's forward pass. On a GPU one masked kernel is kept, rather than many small ones."""
    if position_ids is None or not position_ids.is_cpu or not getattr(model, "_supports_attention_backend", False):
        return {}
    return {"packed_examples": _Examples(position_ids)} if model.config._attn_implementation == "sdpa" else {}


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    examples = options.pop("packed_examples", None)
    if examples is None or attention_mask is None or options.get("position_bias") is not None:
        return _whole_rows(module, query, key, value, attention_mask, **options)
    return _by_example(examples, module, (query, key, value), attention_mask, options)


@torch.compiler.disable
def _by_example(examples: _Examples, module: Any, tensors: Any, mask: Tensor, options: dict[str, Any]) -> Any:
    if mask.dtype != torch.bool or (blocks := examples.blocks_of(mask)) is None:
        return _whole_rows(module, *tensors, mask, **options)
    sizes = [end - start for edges in examples.edges for start, end in pairwise(edges)]
    pieces = (tensor.transpose(1, 2).flatten(0, 1).split(sizes) for tensor in tensors)
    outputs = [
        _whole_rows(module, *(part[None].transpose(1, 2) for part in parts), block, **options | {"is_causal": True})[0]
        for block, *parts in zip((block for row in blocks for block in row), *pieces, strict=True)
    ]
    return torch.cat(outputs, 1)[0].unflatten(0, (len(blocks), -1)), None


# Without our argument, it is the function that it replaces.
AttentionInterface.register("sdpa", _attention)
