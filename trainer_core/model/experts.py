"""Mixtures of experts, as transformers holds them: each layer's experts stacked in one tensor."""

from typing import Any

from torch import nn


def stacked_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: one for name, one in model.named_parameters() if one.ndim == 3 and "experts" in name.split(".")}


def true_shape(module: nn.Module, key: str) -> tuple[int, ...]:
    """Returns the shape of a module's parameter as the model computes with it, even if it is a stack in four bits."""
    return tuple(getattr(module, "expanded_shapes", {}).get(key) or getattr(module, key).shape)


def idle_expert_weights(model: Any) -> int:
    """Returns the number of weights in the experts that a token is not routed to."""
    chosen = _experts_per_token(model)
    return sum(one[0].numel() * (len(one) - chosen) for one in stacked_weights(model).values()) if chosen else 0


def expert_choices(model: Any) -> int:
    """Returns how many experts a token is routed to, in all layers together."""
    return _experts_per_token(model) * len({name.rpartition(".")[0] for name in stacked_weights(model)})


def _experts_per_token(model: Any) -> int:
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        return 0
    config = model.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    return chosen if isinstance(chosen, int) else 0
