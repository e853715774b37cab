"""AdamW from operations that round once, so that an element's result is the same under any sharding.

A fused kernel may round a tensor's last elements differently from the rest, and a GPU differently from the host.
"""

import math
from typing import Any

import torch

_CPU_CHUNK = 1 << 16  # stays in the cache between the passes


class ExactAdamW(torch.optim.Optimizer):
    def __init__(self, params: Any, lr: float, betas: tuple[float, float], eps: float) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                if not (state := self.state[parameter]):
                    moments = {kind: torch.zeros_like(parameter) for kind in ("exp_avg", "exp_avg_sq")}
                    state.update(step=torch.zeros(()), **moments)
                state["step"] += 1
                tensors = (parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"])
                flat = [(one.to_local() if hasattr(one, "to_local") else one).view(-1) for one in tensors]
                for chunks in zip(*(one.split(_CPU_CHUNK if one.is_cpu else 1 << 25) for one in flat), strict=True):
                    update(group, float(state["step"]), *chunks)


def update(group: dict[str, Any], step: float, weight: Any, gradient: Any, mean: Any, square: Any) -> None:
    (first, second), lr = group["betas"], group["lr"]
    mean.mul_(first).add_(gradient * (1 - first))
    square.mul_(second).add_((gradient * gradient).mul_(1 - second))
    # A CPU's library may be a bit off in fp32's square root. fp64's, rounded, never is.
    root = square.double().sqrt_().float() if square.is_cpu else square.sqrt()
    root.mul_(1 / math.sqrt(1 - second**step)).add_(group["eps"])
    weight.mul_(1 - lr * group["weight_decay"]).sub_(torch.div(mean, root, out=root).mul_(lr / (1 - first**step)))
