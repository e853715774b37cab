"""The recipe's optimizer, by name or import path."""

import inspect
from pkgutil import resolve_name
from typing import Any

import torch

from trainer_core.errors import Problem, UserError, choose_from
from trainer_core.optim.adamw_8bit import AdamW8bit
from trainer_core.optim.exact_adamw import ExactAdamW
from trainer_core.recipe import schema
from trainer_core.recipe.optimizer import is_muon

# Decay is always decoupled, so adam and adamw are one optimizer.
_BY_NAME: dict[str, type[torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.AdamW,
    "adamw_8bit": AdamW8bit,
    "sgd": torch.optim.SGD,
    "adafactor": torch.optim.Adafactor,
}
_DECAY_DECOUPLED = (torch.optim.AdamW, AdamW8bit, torch.optim.Adafactor)


def make_optimizer(
    section: schema.Optimizer, groups: list[dict[str, Any]], exact: bool = False
) -> torch.optim.Optimizer:
    kind = _find(section.name)
    if exact and kind is torch.optim.AdamW and not section.args:
        return ExactAdamW(groups, section.lr, section.betas, section.eps)
    if kind not in _DECAY_DECOUPLED:
        groups = [group | {"weight_decay": 0.0, "decoupled_decay": group["weight_decay"]} for group in groups]
    optimizer = kind(groups, **_settings(kind, section, fused=not exact) | section.args)
    if kind not in _DECAY_DECOUPLED:
        optimizer.register_step_pre_hook(_decay)
    return optimizer


def unused_keys(section: schema.Optimizer) -> list[str]:
    """Returns the optimizer keys that the recipe changes but that none of its optimizers accepts."""
    names = [section.name, *(rule.optimizer for rule in section.groups if rule.optimizer)]
    taken = {key for name in names for key in _settings(_find("adamw" if is_muon(name) else name), section)}
    changed = (key for key in ("betas", "eps") if getattr(section, key) != type(section).model_fields[key].default)
    return [key for key in changed if key not in taken]


def _settings(kind: type[torch.optim.Optimizer], section: schema.Optimizer, fused: bool = True) -> dict[str, Any]:
    accepted = inspect.signature(kind).parameters
    settings: dict[str, Any] = {"lr": section.lr}
    if "betas" in accepted:
        settings["betas"] = section.betas
    if "eps" in accepted and isinstance(accepted["eps"].default, float):
        settings["eps"] = section.eps
    if fused and kind is torch.optim.AdamW and "foreach" not in section.args:
        settings["fused"] = True
    return settings


def _find(name: str) -> type[torch.optim.Optimizer]:
    if name.lower() in _BY_NAME:
        return _BY_NAME[name.lower()]
    if "." not in name and ":" not in name:
        fix = f"{choose_from(name, [*_BY_NAME, 'muon'])}, or give an import path such as torch.optim.RMSprop"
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
