"""Balances a router by the bias that it adds to its scores when it chooses experts, as DeepSeek-V3 does."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer_core.model.losses.balance import routers_in, routers_of

_BUFFER = "e_score_correction_bias"
_DEEPSEEKS_RATE = 1e-3


def defaults(config: Any) -> dict[str, float]:
    """Returns the default `train.balance_bias` of a run that pretrains all the weights."""
    routers = routers_in(config).values()
    return {"train.balance_bias": _DEEPSEEKS_RATE} if routers and all(map(_has_bias, routers)) else {}


def can_balance_by_bias(model: nn.Module) -> bool:
    return bool(routers := routers_of(model).values()) and all(map(_has_bias, routers))


def update_biases(model: nn.Module, counts: Tensor, rate: float) -> None:
    """`counts` has the whole step's tokens by layer and expert. They are integers, so every layout agrees."""
    biases = [router.get_buffer(_BUFFER) for router in routers_of(model).values()]
    directions = (counts.sum(1, keepdim=True) - counts * counts.shape[1]).sign()
    torch._foreach_add_(biases, list((rate * directions).float().to(biases[0].device, non_blocking=True)))


def _has_bias(router: nn.Module) -> bool:
    return _BUFFER in router._buffers
