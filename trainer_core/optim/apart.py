"""Splits fused tensors into their parts for an optimizer that needs whole tensors, as if they were not fused."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer_core.model.fused import Parts
from trainer_core.optim.combined import Group, Make

_MEMBERS = ("params", "param_names")


def make_apart(make: Make, fused: Mapping[str, Parts], groups: list[Group]) -> torch.optim.Optimizer:
    if any(name in fused for group in groups for name in group.get("param_names", ())):
        return Apart(groups, make, fused)
    return make(groups)


class Apart(torch.optim.Optimizer):
    """An optimizer whose groups and state use the model's tensors. Part 3's `row_var` is stored as `row_var/3`."""

    def __init__(self, groups: list[Group], make: Make, fused: Mapping[str, Parts]) -> None:
        self._fused: dict[Tensor, tuple[Parts, list[nn.Parameter]]] = {}
        inner_groups = []
        for group in groups:
            tensors, names = [], []
            for name, tensor in zip(group["param_names"], group["params"], strict=True):
                own = [tensor]
                if name in fused:
                    own = [nn.Parameter(part) for stack in _stacks(fused[name], tensor.detach()) for part in stack]
                    self._fused[tensor] = fused[name], own
                tensors += own
                names += [name] * len(own)
            inner_groups.append(group | {"params": tensors, "param_names": names})
        self._inner = make(inner_groups)
        outer = [group | _settings(inner) for group, inner in zip(groups, self._inner.param_groups, strict=True)]
        super().__init__(outer, self._inner.defaults)
        for tensor in self._tensors():
            self._take_back(tensor)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for outer, inner in zip(self.param_groups, self._inner.param_groups, strict=True):
            inner.update(_settings(outer))
        stacks = {tensor: self._hand_over(tensor) for tensor in self._tensors()}
        self._inner.step()
        for tensor, own in stacks.items():
            if own:
                parts, parameters = self._fused[tensor]
                # An optimizer may have replaced a part's data, and not written to it.
                for given, parameter in zip((one for stack in own for one in stack), parameters, strict=True):
                    given.copy_(parameter)
                for (block, _), stack in zip(parts.blocks(tensor), own, strict=True):
                    if stack.data_ptr() != block.data_ptr():
                        block.copy_(stack.view(block.shape))
            self._take_back(tensor)
        for outer, inner in zip(self.param_groups, self._inner.param_groups, strict=True):
            outer.update(_settings(inner))

    def _tensors(self) -> list[Tensor]:
        return [tensor for group in self.param_groups for tensor in group["params"]]

    def _hand_over(self, tensor: Tensor) -> list[Tensor]:
        """Returns the stacks in which a fused tensor's parts are updated."""
        if tensor not in self._fused:
            self._inner.state[tensor] = self.state[tensor]
            return []
        parts, parameters = self._fused[tensor]
        for key, value in self.state[tensor].items():
            kind, _, number = key.rpartition("/")
            self._inner.state[parameters[int(number)]][kind] = value
        if tensor.grad is None:
            return []
        stacks = _stacks(parts, tensor.detach())
        weights, gradients = ([one for stack in own for one in stack] for own in (stacks, _stacks(parts, tensor.grad)))
        for parameter, weight, gradient in zip(parameters, weights, gradients, strict=True):
            parameter.data, parameter.grad = weight, gradient
        return stacks

    def _take_back(self, tensor: Tensor) -> None:
        if tensor not in self._fused:
            self.state[tensor] = self._inner.state.pop(tensor, {})
            return
        state = self.state[tensor] = {}
        for number, parameter in enumerate(self._fused[tensor][1]):
            state |= {f"{kind}/{number}": value for kind, value in self._inner.state.pop(parameter, {}).items()}
            parameter.data, parameter.grad = parameter.new_zeros(()).expand(parameter.shape), None


def _stacks(parts: Parts, tensor: Tensor) -> list[Tensor]:
    """Returns a fused tensor's parts as contiguous stacks. They are views unless the parts are interleaved."""
    return [block.reshape(shape).contiguous() for block, shape in parts.blocks(tensor)]


def _settings(group: Group) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _MEMBERS}
