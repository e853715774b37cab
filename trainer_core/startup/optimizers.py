"""The recipe's optimizer, by name or import path."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import torch

from trainer_core.errors import Problem, UserError, choose_from
from trainer_core.recipe import schema

# Decay is always decoupled, so adam and adamw are one optimizer.
_BY_NAME: dict[str, type[torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
    "adafactor": torch.optim.Adafactor,
}
_DECAY_DECOUPLED = (torch.optim.AdamW, torch.optim.Adafactor)


@dataclass(frozen=True)
class Traits:
    elementwise: bool
    """Whether it gives the same update when a tensor is flattened and cut, as sharding does."""
    state_per_weight: float
    """Numbers of state for each weight."""


def make_optimizer(section: schema.Optimizer, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    kind = _find(section.name)
    accepted = inspect.signature(kind).parameters
    settings: dict[str, Any] = {"lr": section.lr}
    if "betas" in accepted:
        settings["betas"] = section.betas
    if "eps" in accepted and isinstance(accepted["eps"].default, float):
        settings["eps"] = section.eps
    if kind is torch.optim.AdamW and "foreach" not in section.args:
        settings["fused"] = True
    if kind not in _DECAY_DECOUPLED:
        groups = [group | {"weight_decay": 0.0, "decoupled_decay": group["weight_decay"]} for group in groups]
    optimizer = kind(groups, **settings | section.args)
    if kind not in _DECAY_DECOUPLED:
        optimizer.register_step_pre_hook(_decay)
    return optimizer


def traits_of(section: schema.Optimizer, make: Callable[[list[dict[str, Any]]], torch.optim.Optimizer]) -> Traits:
    """Found by trying it on a small matrix, which also shows bad arguments before launch."""
    if taken := sorted(section.args.keys() & {"lr", "weight_decay", "betas"}):
        raise UserError(Problem(f"set it as optimizer.{taken[0]}", f"optimizer.args.{taken[0]}"))
    generator = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn(4, 32, 48, generator=generator) * torch.linspace(0.1, 3, 48)

    def trained(cut: Any) -> tuple[torch.Tensor, torch.optim.Optimizer]:
        parts = [torch.nn.Parameter(part.clone()) for part in cut(start)]
        optimizer = make([{"params": parts, "lr": 0.01, "weight_decay": 0.1}])
        for gradient in gradients:
            for part, piece in zip(parts, cut(gradient), strict=True):
                part.grad = piece.clone()
            optimizer.step()
        return torch.cat([part.detach().reshape(-1) for part in parts]), optimizer

    try:
        whole, optimizer = trained(lambda tensor: [tensor])
    except UserError:
        raise
    except Exception as error:
        key = "optimizer.args" if section.args else "optimizer.name"
        raise UserError(Problem(f"{section.name} cannot take a step: {error}; check its arguments", key)) from None
    try:
        elementwise = torch.allclose(whole, trained(lambda tensor: tensor.reshape(-1).split(500))[0], atol=1e-6)
    except Exception:
        elementwise = False
    held = [value for state in optimizer.state.values() for value in state.values() if isinstance(value, torch.Tensor)]
    return Traits(elementwise, sum(value.numel() for value in held) / start.numel())


def _find(name: str) -> type[torch.optim.Optimizer]:
    if name.lower() in _BY_NAME:
        return _BY_NAME[name.lower()]
    if "." not in name and ":" not in name:
        fix = f"{choose_from(name, _BY_NAME)}, or give an import path such as torch.optim.RMSprop"
        raise UserError(Problem(f"there is no optimizer {name}; {fix.replace('?,', '?')}", "optimizer.name"))
    try:
        found = resolve_name(name)
    except Exception as error:
        raise UserError(Problem(f"cannot import {name}: {error}; install it", "optimizer.name")) from None
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
        raise UserError(Problem(f"{name} is not a torch optimizer class; name one that is", "optimizer.name"))
    return found


@torch.no_grad()
def _decay(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        if group["decoupled_decay"] and group["params"]:
            torch._foreach_mul_(group["params"], 1 - group["lr"] * group["decoupled_decay"])
