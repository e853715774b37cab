"""Megatron's tensor parallelism, by the plan that transformers publishes for each model.

Embeddings and the output layer are not split, so tied weights stay one tensor.
"""

import re
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from trainer_core import api

_BY_COLUMN = ("colwise", "colwise_gather_output")
_BY_ROW = ("rowwise", "rowwise_split_input")
_WHOLE_ON_PARTS = "replicated_with_grad_allreduce"
_TABLE_BY_HEAD = "embedding_by_head"
FROZEN = "frozen_companions."  # where the core keeps companions, and the starting copy of a module that trains
# transformers publishes no plan for T5. This one is keyed by the last part of a module's name.
_T5_TYPES = ("t5", "mt5")
_T5_PLAN = {
    **dict.fromkeys(("q", "k", "v", "wi", "wi_0", "wi_1"), "colwise"),
    **dict.fromkeys(("o", "wo"), "rowwise"),
    "relative_attention_bias": _TABLE_BY_HEAD,
}


def plan_faults(model: Any, ways: int) -> list[str]:
    """Why this model cannot be split `ways` ways."""
    others = api.language_companions(model).items()
    return _faults(model, ways) or [f"in the {name}, {fault}" for name, one in others for fault in _faults(one, ways)]


def _faults(model: Any, ways: int) -> list[str]:
    plan, kind = _plan(model), type(model).__name__
    if not plan:
        return [f"transformers has no tensor-parallel plan for {kind}"]
    faults = []
    config = model.config.get_text_config()
    for key in ("num_attention_heads", "num_key_value_heads"):
        counts = {
            getattr(layer, key, None) or 0
            for layer in (config.per_layer_config if config.is_heterogeneous else [config])
        }
        faults += [f"{ways} does not divide the model's {key}, {heads}" for heads in sorted(counts) if heads % ways]
    for name, style in plan.items():
        module = model.get_submodule(name)
        if style == _TABLE_BY_HEAD or (style == _WHOLE_ON_PARTS and not _has_parts(module)):
            continue
        if style not in (*_BY_COLUMN, *_BY_ROW) or type(module) is not nn.Linear:
            faults.append(f"{kind}'s plan splits {name} in a way that is not supported ({style})")
        elif (size := module.out_features if style in _BY_COLUMN else module.in_features) % ways:
            faults.append(f"{ways} does not divide the {size} features of {name}")
    # Between a split by column and one by row, a weight that the plan omits would get part of its gradient.
    layers = _layer_plan(model)
    for parent in {name.rpartition(".")[0] for name, style in layers.items() if style == "colwise"}:
        for name, _ in model.get_submodule(parent).named_parameters(parent):
            if re.sub(r"(\.(base_layer|lora_[AB])\..*|\.\w+)$", "", name) not in layers:
                faults.append(f"{kind}'s tensor-parallel plan does not cover {name}")
    return faults


def split_model(model: Any, group: Any) -> dict[str, api.Box]:
    """Shrink the planned parameters, which have no storage yet. Returns this rank's part of each."""
    boxes, forks = dict[str, api.Box](), _Forks(group)
    for owner, companion in api.companions_of(model).items():
        if not _faults(companion, group.size()):  # a reward model that has no plan is not split
            boxes |= {f"{FROZEN}{owner}.{name}": box for name, box in split_model(companion, group).items()}
    for parent in {name.rpartition(".")[0] for name, style in _layer_plan(model).items() if style in _BY_COLUMN}:
        holder = model.get_submodule(parent)
        holder.forward = partial(forks.within, holder.forward)
    for name, style in _plan(model).items():
        module: Any = model.get_submodule(name)
        if style == _WHOLE_ON_PARTS:
            module.forward = partial(with_summed_gradients, module, module.forward, group)
            continue
        by_column = style in _BY_COLUMN
        for key, dimension in ({"weight": 0, "bias": 0} if by_column else {"weight": 1}).items():
            if (whole := getattr(module, key)) is not None:
                sizes, offsets = list(whole.shape), [0] * whole.ndim
                sizes[dimension] //= group.size()
                offsets[dimension] = sizes[dimension] * group.rank()
                boxes[f"{name}.{key}"] = api.Box(tuple(offsets), tuple(sizes))
                setattr(module, key, nn.Parameter(whole.new_empty(sizes), whole.requires_grad))
        if style != _TABLE_BY_HEAD:
            module.forward = partial(_by_column if by_column else _by_row, module, forks, "_" in style)
    if model.config.model_type in _T5_TYPES:
        for module in model.modules():
            if hasattr(module, "n_heads"):
                module.n_heads //= group.size()
    return boxes


def _layer_plan(model: Any) -> dict[str, str]:
    """Return the tensor-parallel style of each module inside the model's layers, by module name."""
    published = getattr(model, "_tp_plan", None) or {}
    is_t5 = getattr(getattr(model, "config", None), "model_type", None) in _T5_TYPES
    plan = {}
    for name in (name for name, _ in model.named_modules() if not name.startswith(FROZEN)):
        pattern = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", f"{name}.".replace(FROZEN, "")[:-1])
        style = _T5_PLAN.get(pattern.rpartition(".")[2]) if is_t5 else published.get(pattern)
        if style and "*" in pattern and "experts" not in pattern.split("."):  # they are for expert parallelism
            plan[name] = style
    return plan


def _plan(model: Any) -> dict[str, str]:
    """Return `_layer_plan`, with each LoRA layer replaced by its base layer and the adapter matrix that is split."""
    plan = {}
    for name, style in _layer_plan(model).items():
        if not hasattr(layer := model.get_submodule(name), "lora_A"):
            plan[name] = style
            continue
        side = "lora_B" if style in _BY_COLUMN else "lora_A"
        matrices = [key for key, one in layer.get_submodule(side).named_modules(prefix=side) if type(one) is nn.Linear]
        plan |= {f"{name}.{part}": style for part in ("base_layer", *matrices)}
    return plan


def _has_parts(module: nn.Module) -> bool:
    return any(f"{name}." != FROZEN for name, _ in module.named_children())


class _Forks:
    """Projections of one tensor, such as the query, key and value, share one all-reduce of its gradient."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self._made: list[tuple[torch.Tensor, torch.Tensor]] = []

    def within(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        self._made = []
        return result

    def of(self, inputs: torch.Tensor) -> torch.Tensor:
        for original, forked in self._made:
            if original is inputs:
                return forked
        kind = inputs.device.type
        # Cast first, so that the gradient travels in half precision.
        narrow = inputs.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else inputs
        self._made = [*self._made, (inputs, Fork.apply(narrow, self.group))]
        return self._made[-1][1]


def _by_column(linear: nn.Linear, forks: _Forks, gather: bool, inputs: torch.Tensor) -> torch.Tensor:
    outputs = functional.linear(forks.of(inputs), linear.weight, linear.bias)
    return _Gather.apply(outputs, forks.group) if gather else outputs


def _by_row(linear: nn.Linear, forks: _Forks, split: bool, inputs: torch.Tensor) -> torch.Tensor:
    group = forks.group
    if split:
        inputs = Fork.apply(inputs, group).chunk(group.size(), -1)[group.rank()]
    outputs = Join.apply(functional.linear(inputs, linear.weight), group)
    return outputs if linear.bias is None else outputs + linear.bias.to(outputs.dtype)


def with_summed_gradients(module: Any, forward: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    own = dict(module._parameters)
    module._parameters.update({key: Fork.apply(value, group) for key, value in own.items() if value is not None})
    try:
        return forward(*args, **kwargs)
    finally:
        module._parameters.update(own)


def _summed(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class Fork(torch.autograd.Function):
    """The identity in the forward pass, and an all-reduce of the gradient in the backward pass."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, group: Any) -> torch.Tensor:
        context.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _summed(gradient, context.group), None


class Join(torch.autograd.Function):
    """An all-reduce of the ranks' partial results in the forward pass, and the identity in the backward pass."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, group: Any) -> torch.Tensor:
        return _summed(tensor, group)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, group: Any) -> torch.Tensor:
        context.group = group
        parts = [tensor.new_empty(tensor.shape) for _ in range(group.size())]
        dist.all_gather(parts, tensor.contiguous(), group=group)
        return torch.cat(parts, -1)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.chunk(context.group.size(), -1)[context.group.rank()], None
