"""Gives a vision-language model the images of a batch.

The tower runs apart from the language model, once for each pass and even if there is no image. Every rank then gathers
the same weights and reduces the same gradients, whichever rows it has.
"""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trainer_core.errors import Problem, UserError
from trainer_core.model.labels import Batch
from trainer_core.model.processor import PREFIX

_FEATURES = ("pooler_output", "deepstack_features")
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


def images_in(batch: Batch) -> dict[str, Tensor]:
    """Returns the tensors that `Processor.inputs` added to a batch, without their prefix."""
    return {name.removeprefix(PREFIX): tensor for name, tensor in batch.items() if name.startswith(PREFIX)}


def has_images(batch: Batch) -> bool:
    return len(batch.get(f"{PREFIX}order", ())) > 0


def image_features(model: Any, batch: Batch) -> dict[str, Any]:
    """Runs the tower, and returns the model's argument that holds a feature for each image token."""
    pixels = images_in(batch)
    places, expected, _ = (pixels.pop(name) for name in ("places", "expected", "order"))
    encoded = model.base_model.get_image_features(**pixels, return_dict=True)

    def selected(rows: Tensor) -> Tensor:
        if len(expected) not in (0, len(rows)):
            cause = f"the tower gives {len(rows)} features for images that the processor gives {len(expected)} tokens"
            raise UserError(
                Problem(f"{cause}; change the images' size and their tokens together", "model.vision.processor")
            )
        return rows.index_select(0, places)

    def taken(features: Any) -> Any:
        if isinstance(features, Tensor):
            return selected(features.flatten(0, -2))[None]
        if features and isinstance(features[0], Tensor):  # one for each image
            return [selected(torch.cat(list(features)))]
        return list(map(taken, features))  # one for each layer that gets some

    kept = {name: taken(getattr(encoded, name)) for name in _FEATURES if getattr(encoded, name, None) is not None}
    return {"mm_encoder_outputs": {"image": type(encoded)(**kept)}}


def token_types(model: Any, ids: Tensor) -> dict[str, Tensor]:
    """Returns the model's argument that marks the image tokens. In Gemma, an image's tokens all see each other."""
    name = _token_types_name(model.__class__)
    return {name: (ids == model.config.image_token_id).long()} if name else {}


@cache
def _token_types_name(kind: Any) -> str | None:
    return next(filter(inspect.signature(kind.forward).parameters.__contains__, _TOKEN_TYPES), None)


def has_grid_positions(model: Any) -> bool:
    """Whether an image token's position is its place in the image's grid, as in Qwen."""
    return hasattr(model.base_model, "get_rope_index")


def grid_positions(model: Any, batch: Batch, ids: Tensor, positions: Tensor, mask: Tensor | None = None) -> Tensor:
    """Returns the text's `positions`, followed by those along the three axes. All restart where `positions` do."""
    images = images_in(batch)
    grids, types = images["image_grid_thw"].index_select(0, images["order"]), (ids == model.config.image_token_id).int()
    axes = model.base_model.get_rope_index(ids, mm_token_type_ids=types, image_grid_thw=grids, attention_mask=mask)[0]
    starts = torch.arange(ids.shape[1], device=ids.device) - positions
    return torch.cat([positions[None], axes - axes[0].gather(1, starts)])


def image_inputs(model: Any, batch: Batch, keeps_examples_apart: bool) -> dict[str, Any]:
    """Runs the tower, and returns the model's arguments for a training batch that has tensors for images.

    `keeps_examples_apart` says whether our attention separates a packed row's examples, whatever the model's mask.
    """
    inputs, ids = image_features(model, batch), batch["input_ids"]
    if not has_images(batch):
        return inputs
    positions = batch.get("position_ids", torch.arange(ids.shape[1], device=ids.device).expand_as(ids))
    if has_grid_positions(model):
        return inputs | {"position_ids": grid_positions(model, batch, ids, positions)}
    types = token_types(model, ids)
    if types and "position_ids" in batch and not keeps_examples_apart:
        return inputs | {"attention_mask": _packed_masks(model, positions, types)}
    return inputs | types


def _packed_masks(model: Any, positions: Tensor, types: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers' own masks for packed rows look for an image by its position in the example, and not in the row."""
    numbers = (positions == 0).cumsum(1)
    same = (numbers[:, :, None] == numbers[:, None, :])[:, None]
    embeddings = torch.empty(*positions.shape, 0, dtype=model.dtype, device=positions.device)
    masks = model.create_masks_for_generate(model.config, embeddings, torch.ones_like(positions), None, None, **types)

    def apart(mask: Tensor | None) -> Tensor:
        if mask is None:  # which means a plain causal one
            return same.tril()
        return mask & same if mask.dtype == torch.bool else mask.masked_fill(~same, torch.finfo(mask.dtype).min)

    return {kind: apart(mask) for kind, mask in masks.items()}
