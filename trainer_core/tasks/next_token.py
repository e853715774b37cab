"""The loss of predicting each next token, for any task that has labels."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainer_core.interfaces.task import NO_LABEL
from trainer_core.speed.attention import attention_arguments
from trainer_core.speed.output_layer import fused_loss, is_fused


def next_token_loss(model: nn.Module, labels: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """The sum over positions, in fp32. `labels[b, t]` is the token that follows position t, or NO_LABEL."""
    inputs |= {"use_cache": False, **attention_arguments(model, inputs.get("position_ids"))}
    if is_fused(model):
        # Found first, while the device has nothing to finish.
        return fused_loss(model, labels, (labels.flatten() != NO_LABEL).nonzero().flatten(), inputs)
    logits = model(**inputs).logits
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
