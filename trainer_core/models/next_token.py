"""The loss of predicting each next token, for any task that has labels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer_core.models.labels import NO_LABEL, Batch
from trainer_core.models.speed.attention import faster_attention
from trainer_core.models.speed.output_layer import fused_loss, is_fused


def with_places(batch: Batch) -> dict[str, Tensor]:
    """Adds where the labels are and where the examples end. Found on a device, each would keep the host waiting."""
    places = {"labelled": (batch["labels"].flatten() != NO_LABEL).nonzero().flatten()}
    if (positions := batch.get("position_ids")) is not None:
        starts = (positions.diff(prepend=positions[:, :1]) != 1).flatten().nonzero().flatten()
        places["offsets"] = functional.pad(starts, (0, 1), value=positions.numel()).int()
    return {**batch, **places}


def next_token_loss(model: nn.Module, batch: Batch) -> Tensor:
    """The sum over positions, in fp32. `labels[b, t]` is the token that follows position t, or NO_LABEL."""
    return _losses(model, batch, each=False)


def row_losses(model: nn.Module, batch: Batch) -> Tensor:
    """The same for each row, in fp64."""
    labels, losses = batch["labels"], _losses(model, batch, each=True)
    by_place = losses.new_zeros(labels.numel()).index_copy(0, batch["labelled"], losses)
    return by_place.view_as(labels).sum(1, dtype=torch.float64)


def hidden_states(model: Any, batch: Batch) -> Tensor:
    """A decoder's last ones, for rows of one example each."""
    with faster_attention(model, batch["input_ids"]) as arguments:
        hidden: Tensor = model.base_model(input_ids=batch["input_ids"], use_cache=False, **arguments).last_hidden_state
    return hidden


def _losses(model: nn.Module, batch: Batch, each: bool) -> Tensor:
    inputs: dict[str, Any] = {name: batch[name] for name in ("input_ids", "position_ids") if name in batch}
    labels, labelled = batch["labels"].flatten(), batch["labelled"]
    with faster_attention(model, batch["input_ids"], batch.get("offsets")) as arguments:
        inputs |= {"use_cache": False, **arguments}
        if is_fused(model):
            return fused_loss(model, labels, labelled, inputs, each)
        logits = model(**inputs).logits.flatten(0, 1)
    if each:
        logits, labels = logits.index_select(0, labelled), labels.index_select(0, labelled)
    return functional.cross_entropy(logits.float(), labels, reduction="none" if each else "sum")
