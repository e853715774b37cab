"""The loss of predicting each next token, for any task that has labels."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

NO_LABEL = -100


def next_token_loss(model: nn.Module, labels: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """The sum over positions, in fp32. `labels[b, t]` is the token that follows position t, or NO_LABEL."""
    logits = model(**inputs, use_cache=False).logits
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
