"""Passes gradients to ZeRO in the same order on every rank.

By default ZeRO reduces them as they arrive, so ranks whose rows used different weights hang or sum unrelated ones.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from deepspeed.runtime.utils import count_used_parameters_in_backward
from torch import nn
from torch.utils._pytree import tree_leaves


class OrderedGradients:
    """Reduces a block's gradients when its backward pass ends, and all other gradients when the whole pass ends."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], zero: Any, cut: bool) -> None:
        groups = zero.fp16_groups if cut else zero.bit16_groups
        self._arguments = {p: () if cut else (number,) for number, group in enumerate(groups) for p in group}
        self._units = {unit: self._trained(unit) for unit in reversed(blocks)}
        in_blocks = {parameter for unit in self._units.values() for parameter in unit}
        self._units[model] = [parameter for parameter in self._trained(model) if parameter not in in_blocks]
        self._arrived: set[nn.Parameter] = set()
        self._sent: set[nn.Module] = set()
        method = "reduce_ready_partitions_and_remove_grads" if cut else "process_gradients"
        self._reduce = getattr(zero, method)
        setattr(zero, method, lambda parameter, *_: self._arrived.add(parameter))
        for block in blocks:
            block.register_forward_pre_hook(self._watch, with_kwargs=True)

    def finish(self) -> None:
        for unit in self._units:
            self._send(unit)
        self._sent.clear()
        self._arrived.clear()

    def _trained(self, module: nn.Module) -> list[nn.Parameter]:
        return [parameter for parameter in module.parameters() if parameter in self._arguments][::-1]

    def _watch(self, block: nn.Module, *inputs: Any) -> None:
        # Autograd runs later nodes first, so it reaches the one that made an input after all of the block's.
        made = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None]
        if made and torch.is_grad_enabled():
            made[0].register_hook(partial(self._send_if_whole, block))

    def _send_if_whole(self, block: nn.Module, _gradient: torch.Tensor) -> None:
        awaited = [parameter for parameter in self._units[block] if parameter not in self._arrived]
        if not awaited or not count_used_parameters_in_backward(awaited):
            self._send(block)

    def _send(self, unit: nn.Module) -> None:
        for parameter in self._units[unit] if unit not in self._sent else ():
            if parameter.grad is None:
                held = parameter.data  # a gradient must have its weight's shape, and stage 3's weights have none
                parameter.data = zeros = held.new_zeros(getattr(parameter, "ds_shape", held.shape))
                parameter.grad, parameter.data = zeros, held
            self._reduce(parameter, *self._arguments[parameter])
        self._sent.add(unit)
