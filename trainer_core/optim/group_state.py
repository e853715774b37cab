"""Saves and restores state that an optimizer keeps in its `param_groups`, as Prodigy does. Engines do not save it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch


class GroupState:
    def __init__(self, make: Callable[..., torch.optim.Optimizer]) -> None:
        self._make = make
        self._groups: list[dict[str, Any]] = []
        self._first: list[dict[str, Any]] = []

    def make(self, groups: list[dict[str, Any]], **options: bool) -> torch.optim.Optimizer:
        optimizer = self._make(groups, **options)
        self._groups, self._first = optimizer.param_groups, list(map(numbers_in, optimizer.param_groups))
        return optimizer

    def changed(self) -> list[dict[str, Any]]:
        """Returns, for each group, the numbers that steps have changed. A scalar tensor is given as `[value,
        dtype]`."""
        return [
            {key: value for key, value in numbers_in(group).items() if key != "lr" and value != first.get(key)}
            for group, first in zip(self._groups, self._first, strict=False)
        ]

    def restore(self, changed: Sequence[Mapping[str, Any]]) -> None:
        for number, group in enumerate(self._groups if changed else ()):
            for key, value in changed[min(number, len(changed) - 1)].items():
                if isinstance(value, list):
                    device = group["params"][0].device if group["params"] else None
                    value = torch.tensor(value[0], dtype=getattr(torch, value[1]), device=device)
                group[key] = value


def numbers_in(values: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, torch.Tensor) and value.ndim == 0:
            found[key] = [value.item(), str(value.dtype).removeprefix("torch.")]
        elif isinstance(value, int | float):
            found[key] = value
    return found
