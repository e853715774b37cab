"""The monkey patch that lets a transformers model run inside BMTrain's blocks."""

from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from trainer_backends.bmtrain.library import bmt


def replace_llama_attn_with_bmt() -> ExitStack:
    """Pass masks and positions through BMTrain's blocks, and make Llama's plain attention use the fused kernel.

    The backend does this itself. To undo it, close the result or use it in a `with`.
    """
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.models.llama import modeling_llama

    undo = patch_blocks()
    undo.callback(setattr, modeling_llama, "eager_attention_forward", modeling_llama.eager_attention_forward)
    modeling_llama.eager_attention_forward = sdpa_attention_forward
    return undo


def patch_blocks() -> ExitStack:
    """Patch only the blocks' forward pass. Unlike the attention patch, this does not change any result."""
    undo = ExitStack()
    undo.callback(setattr, bmt.Block, "forward", bmt.Block.forward)
    bmt.Block.forward = _block_forward
    return undo


def _block_forward(block: Any, *args: Any, **kwargs: Any) -> Any:
    """Replace `Block.forward`, which drops keyword arguments and accepts only tensors as results."""
    args, kwargs = _through(bmt.hook_func.PreHookFunc, block, (args, kwargs))
    run = partial(checkpoint, block._module, use_reentrant=False) if block._use_checkpoint else block._module
    with _not_keeping_weights(block) if block._zero_level == 3 else nullcontext():
        result = run(*args, **kwargs)
    return _through(bmt.hook_func.PostHookFunc, block, result)


def _through(hook: Any, block: Any, values: Any) -> Any:
    """Route the tensors that need gradients through a hook, which gathers or frees the weights in both passes."""
    leaves, structure = tree_flatten(values)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    for place, routed in zip(places, hook.apply(block, *(leaves[place] for place in places)), strict=True):
        leaves[place] = routed
    return tree_unflatten(leaves, structure)


def _not_keeping_weights(block: Any) -> Any:
    """Keep autograd from saving the gathered weights, because the backward pass gathers them again."""
    gathered = block._forward_block_ctx._param_tensor
    keys = {tensor.untyped_storage()._cdata: key for key, tensor in gathered.items()}

    def pack(tensor: torch.Tensor) -> Any:
        key = keys.get(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else None
        return tensor.detach() if key is None else (key, tensor.size(), tensor.stride(), tensor.storage_offset())

    def unpack(saved: Any) -> torch.Tensor:
        if isinstance(saved, torch.Tensor):
            return saved
        weight: torch.Tensor = block._backward_block_ctx._param_tensor[saved[0]].as_strided(*saved[1:])
        return weight

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
