"""LoRA on experts whose weights are stacked in one tensor, with the names and layout of peft's `target_parameters`."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainer_core.model.computed_experts import Among, ComputedExperts, Weights

_ALL = slice(None)


def wrappers_of(model: nn.Module, targets: Collection[str]) -> dict[str, str]:
    """Maps each targeted weight of a model without adapters to the module that will hold its two LoRA matrices.

    Each weight adds one wrapper around its module, so the first weight's wrapper is the innermost.
    """
    found: dict[str, str] = {}
    for owner in dict.fromkeys(name.rpartition(".")[0] for name in targets):
        own = [name for name, _ in model.get_submodule(owner).named_parameters(owner, False) if name in targets]
        found |= {name: owner + ".base_layer" * depth for depth, name in enumerate(reversed(own))}
    return found


def adapt_experts(model: nn.Module, wrappers: dict[str, str], rank: int, scale: float) -> None:
    for name in sorted(wrappers, key=lambda name: -len(wrappers[name])):
        owner, _, key = name.rpartition(".")
        model.set_submodule(owner, AdaptedExperts(model.get_submodule(owner), key, rank, scale))
    for owner in {name.rpartition(".")[0] for name in wrappers}:
        outermost: Any = model.get_submodule(owner)
        ComputedExperts.of(outermost._experts).steps += [one._adapted for one in outermost._wrappers()]


def change_of(experts: nn.Module, count: int, down: Tensor, up: Tensor, among: Among = _ALL) -> Tensor:
    """Returns the product of the two LoRA matrices for each expert, in the layout of the stacked weight."""
    down, up = down.unflatten(0, (count, -1))[among], up.unflatten(1, (-1, count)).permute(2, 0, 1)[among]
    return down.mT @ up.mT if _is_transposed(experts) else up @ down


def _is_transposed(experts: nn.Module) -> bool:
    return bool(getattr(experts, "is_transposed", False))


class AdaptedExperts(nn.Module):
    def __init__(self, base_layer: nn.Module, key: str, rank: int, scale: float) -> None:
        super().__init__()
        self.base_layer, self._key, self._scale = base_layer, key, scale
        self._count, outputs, inputs = getattr(self._experts, key).shape
        if _is_transposed(self._experts):
            inputs, outputs = outputs, inputs
        self.lora_A = nn.ModuleDict({"default": _Matrix(rank * self._count, inputs)})
        self.lora_B = nn.ModuleDict({"default": _Matrix(outputs, rank * self._count)})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._experts(*args, **kwargs)

    def _adapted(self, weights: Weights, among: Among) -> Weights:
        weight = weights[self._key]
        change = change_of(self._experts, self._count, self.lora_A["default"](), self.lora_B["default"](), among)
        return {self._key: weight.add(change.to(weight.dtype), alpha=self._scale)}

    @property
    def _experts(self) -> Any:
        return list(self._wrappers())[-1].base_layer

    def _wrappers(self) -> Iterator["AdaptedExperts"]:
        yield self
        if isinstance(self.base_layer, AdaptedExperts):
            yield from self.base_layer._wrappers()


class _Matrix(nn.Module):
    """Returns its weight from `forward`, so that a hook can substitute the frozen reference's weight."""

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, columns, device="meta"))

    def forward(self) -> Tensor:
        return self.weight
