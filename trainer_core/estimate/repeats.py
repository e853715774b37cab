"""Leaves out of a trial pass the blocks that repeat an earlier one, since fake tensors are slow."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


class Repeats:
    def __init__(self) -> None:
        self._ran: dict[Any, list[nn.Module]] = defaultdict(list)
        self.stood_for: list[nn.Module] = []
        """For each call that was left out, the block that it repeats."""

    def call(self, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = tree_leaves((args, kwargs))
        alike = self._ran[_kind_of(block), tuple(map(_form_of, inputs)), torch.is_grad_enabled()]
        if len(alike) > 1:  # the first also saves what all blocks share, such as the positions
            self.stood_for.append(alike[-1])
            return inputs[0].clone()
        output = forward(*args, **kwargs)
        if isinstance(output, Tensor) and _form_of(output) == _form_of(inputs[0]):
            alike.append(block)
        return output


def _kind_of(block: nn.Module) -> Any:
    """Its classes, weights and switches. Numbers are left out, as one of them is the block's place."""
    switches = [
        (type(module), *(item for item in vars(module).items() if isinstance(item[1], bool | str)))
        for module in block.modules()
    ]
    return *switches, *map(_form_of, block.parameters())


def _form_of(value: Any) -> Any:
    return (tuple(value.shape), value.dtype, value.requires_grad) if isinstance(value, Tensor) else type(value)
