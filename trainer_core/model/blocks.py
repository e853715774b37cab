"""A model's repeated layers: the units for sharding and for activation checkpointing."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer_core.model.frozen import CHILD, companions_of
from trainer_core.model.losses.balance import forget_choices


def find_blocks(model: nn.Module) -> list[str]:
    layers: dict[str, nn.Module] = {}
    models = {"": model} | {f"{CHILD}.{name}.": other for name, other in companions_of(model).items()}
    for prefix, whole in models.items():  # each model has its own layer classes
        own = {prefix + name: layer for name, layer in _list_members(whole, "") if not name.startswith(f"{CHILD}.")}
        declared = getattr(whole, "_no_split_modules", None) or ()
        layers |= {name: layer for name, layer in own.items() if type(layer).__name__ in declared} or own
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return [
        name
        for name, layer in layers.items()
        if (held := Counter(parameter for _, parameter in layer.named_parameters(remove_duplicate=False)))
        and all(uses[parameter] == count for parameter, count in held.items())
    ]


def _list_members(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield prefix + name, child
        else:
            yield from _list_members(child, f"{prefix}{name}.")


def recompute_activations(block: nn.Module) -> None:
    # Inside the block's call, so that the hooks by which an engine gathers its weights do not run twice.
    block.forward = recomputing(block)


def recomputing(block: nn.Module) -> Any:
    return partial(checkpointed, partial(_leaving_nothing, block, block.forward))


def _leaving_nothing(block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return forward(*args, **kwargs)
    finally:  # torch ends a recomputation with an exception
        if torch._C._current_graph_task_id() != -1:  # in the backward pass
            forget_choices(block)


def checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # No shape check: a sharded weight has another shape when it is saved than when it is used again.
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, determinism_check="none")
