"""Stage 3 gathers a block's weights at once, with no hook inside it, so that the block can be compiled."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from deepspeed.runtime.zero import stage3
from deepspeed.runtime.zero.partition_parameters import GatheredParameters
from deepspeed.utils import set_z3_leaf_module
from torch import nn


@contextmanager
def gathered_whole(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Make stage 3 gather each block as one unit. Create the DeepSpeed engine inside this context."""
    for block in blocks:
        set_z3_leaf_module(block, True)
        block.forward = partial(_not_keeping_weights, block, block.forward)
    # Its own hook on such a block reduces before the backward pass when no input needs a gradient, as under LoRA.
    with patch.object(stage3, "z3_leaf_parameter", lambda _: False):
        yield


@contextmanager
def held_whole(offload: Any, parameters: list[nn.Parameter]) -> Iterator[None]:
    """Keep `parameters` gathered, with DeepSpeed's hooks removed: they would free them and compare ranks' passes."""
    offload.partition_all_parameters()
    handles = [*offload.forward_hooks, *offload.backward_hooks]
    before = {id(hooks): (hooks, hooks.copy()) for hooks in (handle.hooks_dict_ref() for handle in handles)}
    for handle in handles:
        del handle.hooks_dict_ref()[handle.id]
    with GatheredParameters(parameters):
        yield
    for hooks, all_of_them in before.values():
        hooks.clear()
        hooks.update(all_of_them)


def _not_keeping_weights(block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run `forward` without letting autograd save the gathered weights, which the backward pass gathers again."""
    owners: dict[int, list[nn.Parameter]] = {}
    for weight in block.parameters():
        owners.setdefault(weight.untyped_storage()._cdata, []).append(weight)

    def pack(tensor: torch.Tensor) -> Any:
        for weight in owners.get(tensor.untyped_storage()._cdata, ()) if tensor.layout == torch.strided else ():
            if 0 <= (offset := tensor.storage_offset() - weight.storage_offset()) < weight.numel():
                return weight, tensor.size(), tensor.stride(), offset
        return tensor.detach()

    def unpack(saved: Any) -> torch.Tensor:
        if isinstance(saved, torch.Tensor):
            return saved
        weight, size, stride, offset = saved
        view: torch.Tensor = weight.detach().as_strided(size, stride, weight.storage_offset() + offset)
        return view

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return forward(*args, **kwargs)
