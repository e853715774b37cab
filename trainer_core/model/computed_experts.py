"""Runs a layer's experts on weights that are computed from those it holds: expanded from four bits, or adapted."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainer_core.model.blocks import checkpointed

Weights = dict[str, Tensor]
Among = slice | Tensor


class ComputedExperts:
    """Takes the place of the experts' forward, since an engine may gather their weights only for that call.

    The backward pass computes the weights again, or those of every layer would stay in memory on every rank.
    """

    def __init__(self, experts: Any) -> None:
        self._experts, self._forward = experts, experts.forward
        self.steps: list[Callable[[Weights, Among], Weights]] = []
        """Each gets the weights so far and the numbers of their experts, and returns those that it changes."""

    @classmethod
    def of(cls, experts: nn.Module) -> "ComputedExperts":
        if not isinstance(computed := experts.forward, cls):
            experts.forward = computed = cls(experts)
        return computed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return checkpointed(self._run, *args, **kwargs)

    @torch.compiler.disable
    def _run(self, *args: Any, **kwargs: Any) -> Any:
        experts = self._experts
        held, attributes = experts._parameters, dict(vars(experts))
        count = max(len(one) for one in held.values() if one is not None and one.ndim == 3)
        first = getattr(experts, "first_expert", 0)  # on this rank
        weights, among = dict(held), slice(first, first + count)
        try:
            if self._uses_few(count, args):
                # One place for each choice, so that the host need not ask the device how many differ.
                used = args[1].flatten().sort().values
                args = args[0], torch.searchsorted(used, args[1].contiguous()), args[2]
                weights, among = {key: _rows(one, used) for key, one in held.items()}, first + used
                experts.num_experts = len(used)
            for step in self.steps:
                weights |= step(weights, among)
            experts._parameters = weights
            return self._forward(*args, **kwargs)
        finally:
            vars(experts).update(attributes)

    def _uses_few(self, count: int, args: tuple[Any, ...]) -> bool:
        """Whether the tokens make fewer choices than there are experts, as in decoding."""
        experts = self._experts
        if torch.is_grad_enabled() or not takes_routed_tokens(experts) or len(args) != 3:
            return False
        is_by_expert = all(one.shape[:1] == (count,) and "." not in key for key, one in experts.named_parameters())
        return is_by_expert and 0 < args[1].numel() < count


def takes_routed_tokens(module: nn.Module) -> bool:
    """Whether it has transformers' interface for experts, which takes tokens, their experts' numbers and shares."""
    return hasattr(module, "has_gate")


def _rows(stack: Tensor | None, numbers: Tensor) -> Tensor | None:
    """Selects experts by their bytes, since packed weights are not numbers."""
    return None if stack is None else stack.detach().view(torch.uint8).index_select(0, numbers).view(stack.dtype)
