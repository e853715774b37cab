"""Passes long rows through a block's MLP, experts and norms a tile of positions at a time.

Tiles change the order in which a weight's gradient is summed. So long rows are always cut, and only the recomputing of
each tile, which is what saves memory, depends on the recipe.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer_core.model.blocks import checkpointed
from trainer_core.model.computed_experts import ComputedExperts, takes_routed_tokens
from trainer_core.recipe.phases import in_phase
from trainer_core.recipe.schema import Recipe

TILE = 8192
"""The most positions in a tile."""
_BY_POSITION = ("MLP", "DenseActDense", "DenseGatedActDense", "RMSNorm")
_ACROSS_POSITIONS = ("Router", "Gating", "Experts", "Conv1d", "Conv2d", "Attention", "BatchNorm1d")


def has_long_rows(recipe: Recipe) -> bool:
    return any(in_phase(recipe, number).data.seq_len > TILE for number in range(len(recipe.phases) + 1))


def cut_into_tiles(block: nn.Module, recompute: bool) -> None:
    for module in _by_position(block):
        is_recomputed = isinstance(module.forward, ComputedExperts)
        forward = partial(checkpointed, module.forward) if recompute and not is_recomputed else module.forward
        module.forward = partial(_in_tiles, module.forward, forward, takes_routed_tokens(module))


def _by_position(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the outermost modules that are known to treat each position alone. A router must see the whole row."""
    for child in module.children():
        kind = type(child)
        is_known = kind.__module__.startswith("transformers.") and kind.__name__.endswith(_BY_POSITION)
        mixes = any(type(one).__name__.endswith(_ACROSS_POSITIONS) for one in child.modules())
        if takes_routed_tokens(child) or (is_known and not mixes):
            yield child
        else:
            yield from _by_position(child)


def _in_tiles(whole: Any, of_tile: Any, is_routed: bool, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != (3 if is_routed else 1) or not isinstance(args[0], Tensor) or args[0].ndim < 2:
        return whole(*args, **kwargs)
    axis = 0
    for other in range(1, args[0].ndim - 1):  # the longest, since a norm may have heads before or after the positions
        axis = other if args[0].shape[other] > args[0].shape[axis] else axis
    if args[0].shape[axis] <= TILE:
        return whole(*args)
    tiles = zip(*(one.split(TILE, axis) for one in args), strict=True)
    return torch.cat([of_tile(*tile) for tile in tiles], axis)
