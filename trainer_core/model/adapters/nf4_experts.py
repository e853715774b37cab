"""Frozen stacks of experts in NF4.

Each expert is packed as a linear layer is, so no block spans two, and the stack can still be divided by expert.
"""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer_core.model.adapters.nf4 import Read, check_dtype, expanded, packed, stored_shape
from trainer_core.model.computed_experts import Among, ComputedExperts, Weights
from trainer_core.model.experts import stacked_weights
from trainer_core.model.weights.slices import Box, Region, Shape


def quantize_experts(
    model: nn.Module,
    dtype: torch.dtype,
    readers: dict[Tensor, Read],
    chosen: Container[Tensor],
    device: Callable[[], torch.device],
) -> dict[str, Shape]:
    """Converts the `chosen` frozen stacks of a meta-device model, and returns their original shapes by name."""
    shapes = {}
    for name, stack in stacked_weights(model).items():
        if stack.requires_grad or stack not in readers or stack not in chosen or min(stack.shape[1:]) == 1:
            continue
        owner, _, key = name.rpartition(".")
        experts: Any = model.get_submodule(owner)
        shapes[name] = shape = tuple(stack.shape)
        stored = torch.empty(len(stack), *stored_shape(shape[1:], dtype), device="meta")
        setattr(experts, key, nn.Parameter(stored, requires_grad=False))
        experts.expanded_shapes = getattr(experts, "expanded_shapes", {}) | {key: shape}
        readers[getattr(experts, key)] = partial(_read_packed, readers.pop(stack), shape, dtype, device)
        ComputedExperts.of(experts).steps.insert(0, partial(_expand, key, shape[1:], dtype))  # before any adapter
    return shapes


def _expand(key: str, matrix: Shape, dtype: torch.dtype, weights: Weights, _: Among) -> Weights:
    check_dtype(weights[key], dtype)
    return {key: expanded(weights[key], matrix, dtype)}


def _read_packed(
    read: Read, shape: Shape, dtype: torch.dtype, device: Callable[[], torch.device], region: Region
) -> Tensor:
    """Reads and quantises only the experts that `region` touches, one at a time."""
    stored, parts = stored_shape(shape[1:], dtype), []
    for box in region.boxes((shape[0], *stored)):
        own = Box(box.offsets[1:], box.sizes[1:]).within(Box.whole(stored))
        for number in range(box.offsets[0], box.offsets[0] + box.sizes[0]):
            expert = packed(read(Box((number, 0, 0), (1, *shape[1:]))).to(device()))
            parts.append(expert.view(*stored, dtype.itemsize)[own].flatten())
    joined = torch.cat(parts).view(dtype)
    return joined.view(region.sizes if isinstance(region, Box) else (region.numel,))
