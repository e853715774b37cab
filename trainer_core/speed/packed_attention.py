"""Attention over a packed row one example at a time, which skips the blocks that its mask would hide."""

from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

whole_rows = AttentionInterface()["sdpa"]


class Examples:
    def __init__(self, position_ids: Tensor) -> None:
        self._starts = position_ids.diff(prepend=position_ids[:, :1]) != 1
        self.edges = [[*row.nonzero().flatten().tolist(), len(row)] for row in self._starts.cpu()]
        self.sizes = [end - start for edges in self.edges for start, end in pairwise(edges)]
        self._blocks: dict[Tensor, list[Tensor | None] | None] = {}
        self._causal: dict[Tensor, bool] = {}

    @cached_property
    def offsets(self) -> Tensor:
        """Where each example starts in the joined rows, and where the last ends."""
        return torch.tensor([0, *accumulate(self.sizes)], dtype=torch.int32, device=self._starts.device)

    def are_causal(self, mask: Tensor) -> bool:
        """Whether each token sees just what comes before it in its own example."""
        if mask not in self._causal:
            self._causal[mask] = bool((mask == self._same_example().tril()).all())
        return self._causal[mask]

    def blocks_of(self, mask: Tensor) -> list[Tensor | None] | None:
        """Each example's part of the mask, None where that is plainly causal; or None if the mask reaches outside."""
        if mask not in self._blocks:
            rows = mask.expand(len(self.edges), -1, -1, -1).split(1)
            parts = [row[..., a:b, a:b] for row, e in zip(rows, self.edges, strict=True) for a, b in pairwise(e)]
            blocks = [None if part.equal(torch.ones_like(part).tril()) else part for part in parts]
            self._blocks[mask] = None if (mask & ~self._same_example()).any() else blocks
        return self._blocks[mask]

    def _same_example(self) -> Tensor:
        numbers = self._starts.cumsum(1)
        return numbers[:, None, :, None] == numbers[:, None, None, :]


@torch.compiler.disable
def packed_attention(examples: Examples, module: Any, tensors: Any, mask: Tensor, options: dict[str, Any]) -> Any:
    if mask.dtype == torch.bool and mask.is_cpu and (blocks := examples.blocks_of(mask)) is not None:
        joined = _in_turn(examples, module, tensors, blocks, options)
    elif mask.dtype == torch.bool and _suits_flash(tensors, options) and examples.are_causal(mask):
        joined = _in_one_kernel(examples, tensors, options.get("scaling"))
    else:  # on a GPU, one masked kernel beats many small ones
        return whole_rows(module, *tensors, mask, **options)
    return joined.unflatten(0, (len(examples.edges), -1)), None


def _in_turn(examples: Examples, module: Any, tensors: Any, blocks: list[Tensor | None], options: Any) -> Tensor:
    pieces = (_by_token(tensor).split(examples.sizes) for tensor in tensors)
    outputs = [
        whole_rows(module, *(part[None].transpose(1, 2) for part in parts), block, **options | {"is_causal": True})[0]
        for block, *parts in zip(blocks, *pieces, strict=True)
    ]
    return torch.cat(outputs, 1)[0]


def _suits_flash(tensors: Any, options: dict[str, Any]) -> bool:
    """The values have the type to compute in; under autocast, rotating may have widened the others."""
    query, _, value = tensors
    if not value.is_cuda or value.dtype.itemsize != 2 or options.get("dropout"):
        return False
    return query.shape[-1] == value.shape[-1] in range(8, 129, 8) and torch.cuda.get_device_capability()[0] >= 8


def _in_one_kernel(examples: Examples, tensors: Any, scale: float | None) -> Any:
    query, key, value = (_by_token(tensor.to(tensors[2].dtype)) for tensor in tensors)
    if (sharing := query.shape[1] // key.shape[1]) > 1:
        key, value = (tensor[:, :, None].expand(-1, -1, sharing, -1).flatten(1, 2) for tensor in (key, value))
    offsets, longest = examples.offsets, max(examples.sizes)
    return varlen_attn(query, key, value, offsets, offsets, longest, longest, scale=scale, window_size=(-1, 0))


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)
