"""Expert parallelism, by the plan that transformers publishes for each model.

Each rank keeps some of a layer's experts. Tokens go to their experts' ranks in one all-to-all, pass through the model's
own code for the experts, and come back in another.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from trainer_backends.pytorch.tensor_parallel import FROZEN, Fork, Join, with_summed_gradients
from trainer_core import api

_BY_EXPERT = "grouped_gemm"


def expert_faults(model: Any, ways: int) -> list[str]:
    """Why this model's experts cannot be divided among `ways` ranks."""
    if not (layers := _planned(model)):
        if any("experts" in name.split(".") for name, _ in model.named_parameters()):
            return [f"transformers has no expert-parallel plan for {type(model).__name__} that we support"]
        return [f"{type(model).__name__} has no experts"]
    faults = []
    for name, weights in layers.items():
        experts = _unadapted(model.get_submodule(name))
        if not hasattr(experts, "has_gate") or weights != {key for key, _ in experts.named_parameters()}:
            faults.append(f"the expert-parallel plan of {type(model).__name__} does not cover all of {name}")
        elif counts := {len(weight) for weight in experts.parameters() if len(weight) % ways}:
            faults.append(f"{ways} does not divide the model's {min(counts)} experts")
    return faults


def split_experts(model: Any, group: Any, tensor_group: Any) -> dict[str, dict[str, api.Box]]:
    """Shrinks the experts' weights, which have no storage yet. Returns this rank's part of each, by their modules.

    The ranks of `tensor_group` have the same tokens, so each sends only a share of them.
    """
    names, found = {module: name for name, module in model.named_modules()}, {}
    for adapted in _divisible(model, group.size()):
        experts = _unadapted(adapted)
        found[names[experts]] = boxes = dict[str, api.Box]()
        for key, whole in list(experts.named_parameters()):
            sizes = len(whole) // group.size(), *whole.shape[1:]
            experts.num_experts, experts.first_expert = sizes[0], sizes[0] * group.rank()
            boxes[f"{names[experts]}.{key}"] = api.Box((experts.first_expert, *[0] * (whole.ndim - 1)), sizes)
            setattr(experts, key, nn.Parameter(whole.new_empty(sizes), whole.requires_grad))
        experts.forward = partial(_dispatched, experts.forward, experts.num_experts, group, tensor_group)
        for module in adapted.modules() if tensor_group else ():
            if module is not experts and any(one.requires_grad for one in module.parameters(recurse=False)):
                module.forward = partial(with_summed_gradients, module, module.forward, tensor_group)
    return found


def _planned(model: Any) -> dict[str, set[str]]:
    """Returns the names of the weights that the plan divides, by the names of their modules."""
    patterns: dict[str, set[str]] = {}
    for pattern, style in (getattr(model, "_ep_plan", None) or {}).items():
        if style == _BY_EXPERT:
            owner, _, key = pattern.rpartition(".")
            patterns.setdefault(owner, set()).add(key)
    names = (name for name, _ in model.named_modules() if not name.startswith(FROZEN))
    return {name: keys for name in names if (keys := patterns.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)))}


def _divisible(model: Any, ways: int) -> Iterator[nn.Module]:
    for whole in (model, *api.companions_of(model).values()):
        if not expert_faults(whole, ways):  # a companion whose experts cannot be divided is only sharded
            yield from map(whole.get_submodule, _planned(whole))


def _unadapted(module: Any) -> Any:
    return _unadapted(module.base_layer) if hasattr(module, "base_layer") else module


@torch.compiler.disable  # the number of tokens that arrive is new each time
def _dispatched(
    forward: Any, own: int, group: Any, tensor_group: Any, hidden_states: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    if tensor_group is None:
        return _through_experts(forward, own, group, hidden_states, chosen, weights)
    tokens, ways, place = len(chosen), tensor_group.size(), tensor_group.rank()
    start, stop = tokens * place // ways, tokens * (place + 1) // ways
    hidden_states, weights = (Fork.apply(one, tensor_group)[start:stop] for one in (hidden_states, weights))
    share = _through_experts(forward, own, group, hidden_states, chosen[start:stop], weights)
    joined: Tensor = Join.apply(functional.pad(share, (0, 0, start, tokens - stop)), tensor_group)
    return joined


def _through_experts(forward: Any, own: int, group: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    ways, choices = group.size(), chosen.flatten()
    order = choices.argsort(stable=True)
    counts = choices.new_zeros(ways * own).scatter_add_(0, choices, torch.ones_like(choices))
    dist.all_to_all_single(coming := torch.empty_like(counts), counts, group=group)
    sent, received = torch.stack([counts, coming]).view(2, ways, own).sum(2).tolist()  # the one wait for the device
    arrived = _AllToAll.apply(hidden[order // chosen.shape[1]], group, sent, received)
    experts = torch.arange(own, device=hidden.device).repeat(ways).repeat_interleave(coming, output_size=len(arrived))
    # With one more row, a rank that gets no token still has a graph, and joins the backward pass's collectives.
    arrived, experts = functional.pad(arrived, (0, 0, 0, 1)), functional.pad(experts, (0, 1))[:, None]
    outputs = forward(arrived, experts, weights.new_ones(experts.shape))[:-1]
    returned = _AllToAll.apply(outputs, group, received, sent)[order.argsort()]
    return (returned.view(*chosen.shape, hidden.shape[1]) * weights[..., None]).sum(1).to(hidden.dtype)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, group: Any, sent: list[int], received: list[int]) -> Tensor:
        context.back = group, received, sent
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return _AllToAll.apply(gradient, *context.back), None, None, None
