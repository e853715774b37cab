"""Mixtures of experts, as transformers holds them: each layer's experts stacked in one tensor."""

from typing import Any

from torch import nn


def stacked_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: one for name, one in model.named_parameters() if one.ndim == 3 and "experts" in name.split(".")}


def idle_expert_weights(model: Any) -> int:
    """Returns the number of weights in the experts that a token is not routed to."""
    if not (stacked := stacked_weights(model)) or not hasattr(getattr(model, "config", None), "get_text_config"):
        return 0
    config = model.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    return sum(one[0].numel() * (len(one) - chosen) for one in stacked.values()) if isinstance(chosen, int) else 0
