"""A user's optimizer, described so that each rank can make it again over its own share of the weights."""

import glob
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from trainer_core.errors import UserError

_BY_GROUP = ("params", "param_names", "lr", "initial_lr", "weight_decay")


@dataclass(frozen=True)
class Group:
    names: list[str]
    lr: float
    weight_decay: float

    def rule(self) -> dict[str, Any]:
        # `[.]` ties a pattern to the start of a name.
        exact = [f"[.]{glob.escape(name)}" for name in self.names]
        return {"match": exact, "lr": self.lr, "weight_decay": self.weight_decay}


@dataclass(frozen=True)
class OwnOptimizer:
    kind: Callable[..., torch.optim.Optimizer]
    settings: dict[str, Any]
    groups: list[Group]

    @classmethod
    def of(cls, optimizer: Any, model: nn.Module | None) -> Self:
        if not isinstance(optimizer, torch.optim.Optimizer) or model is None:
            raise UserError("optimizer takes a torch optimizer, with its model; or describe one in the recipe")
        if any(state.get("step", 1) for state in optimizer.state.values() if state):
            raise UserError("the optimizer has taken steps already, and its state would be lost; make a new one")
        names = {parameter: name for name, parameter in model.named_parameters()}
        given = [group for group in optimizer.param_groups if group["params"]]
        if any(parameter not in names for group in given for parameter in group["params"]):
            raise UserError("the optimizer holds a tensor that is not the model's; make it from model.parameters()")
        accepted = inspect.signature(type(optimizer)).parameters
        for key in given[0].keys() & accepted.keys() - set(_BY_GROUP):
            if any(group[key] != given[0][key] for group in given):
                raise UserError(f"the optimizer's groups differ in {key}; let them differ in lr and weight_decay alone")
        groups = [
            Group([names[p] for p in g["params"]], float(g.get("initial_lr", g["lr"])), g.get("weight_decay", 0.0))
            for g in given
        ]
        known = vars(optimizer) | given[0]
        settings = {key: value for key, value in known.items() if key in accepted and key not in _BY_GROUP}
        return cls(type(optimizer), settings, groups)

    @property
    def is_plain_adamw(self) -> bool:
        """Whether this is standard AdamW, for which the engines have their own kernels."""
        return self.kind is torch.optim.AdamW and not (self.settings["amsgrad"] or self.settings["maximize"])

    def recipe_keys(self) -> dict[str, Any]:
        first = self.groups[0]
        keys = {"name": f"own {self.kind.__name__}", "lr": first.lr, "weight_decay": first.weight_decay}
        if self.is_plain_adamw:
            keys |= {"name": "adamw", "betas": self.settings["betas"], "eps": self.settings["eps"]}
        return keys

    def description(self) -> dict[str, Any]:
        """Returns the settings that must be unchanged when the run is resumed."""
        plain = {key: str(v) for key, v in self.settings.items() if isinstance(v, int | float | str | tuple)}
        return plain | {"groups": [f"{len(g.names)} tensors, lr {g.lr}, decay {g.weight_decay}" for g in self.groups]}

    def make(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        rate = {"lr": self.groups[0].lr} if "lr" in inspect.signature(self.kind).parameters else {}
        return self.kind(groups, **self.settings | rate)
