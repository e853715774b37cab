"""Estimates a vision tower's activations from its sizes. It reads tensors' values, so it cannot run on fake ones."""

from dataclasses import replace
from typing import Any

from trainer_core.estimate.activations import Activations
from trainer_core.model.towers import towers_of
from trainer_core.plugins.backend import Spec

_WIDTHS_SAVED = (
    8  # the inputs of two norms and of two projections, the queries, keys and values, and attention's output
)
_INNER_SAVED = 2  # the activation function's input and output


def with_tower(found: Activations, model: Any, spec: Spec, values: int) -> Activations:
    """Adds the memory for a row whose images have this many pixel values."""
    if not values:
        return found
    config, size = model.config.vision_config, spec.dtype.itemsize
    patches = values / (3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1))
    layer = patches * (_WIDTHS_SAVED * config.hidden_size + _INNER_SAVED * config.intermediate_size) * size
    kept = values * (4 + size)
    if spec.recipe.model.vision.train:
        layers, towers = getattr(config, "depth", None) or config.num_hidden_layers, tuple(towers_of(model))
        is_recomputed = spec.recipe.model.recompute_every == 1 and any(name.startswith(towers) for name in spec.blocks)
        kept += layer + layers * patches * config.hidden_size * size if is_recomputed else layers * layer
    return replace(found, outside=found.outside + kept, earlier_peak=max(found.earlier_peak, layer + 4 * values))
