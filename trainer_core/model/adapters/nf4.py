"""Frozen linear layers in bitsandbytes' NF4.

A layer's codes and scales are the bytes of one parameter of the compute type. An engine then shards, gathers and frees
it as it does any frozen weight, and never casts it.
"""

import math
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DispatchKey
from torch.nn import functional

from trainer_core.errors import Problem, RunError, UserError
from trainer_core.model.quiet import import_bitsandbytes
from trainer_core.model.weights.slices import Box, Region, Shape, cut

_BLOCK = 64
_CODES, _SCALE = _BLOCK // 2, 4  # bytes in a block
_MOST_AT_ONCE = 1 << 30  # bitsandbytes counts elements in 32 bits

Read = Callable[[Region], Tensor]


class NF4Linear(nn.Linear):
    compute_dtype: torch.dtype

    def forward(self, inputs: Tensor) -> Tensor:
        check_dtype(self.weight, self.compute_dtype)
        shape = self.out_features, self.in_features
        output: Tensor = _Product.apply(inputs.to(self.compute_dtype), self.weight, shape)
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def values_of(self, stored: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return expanded(stored, (self.out_features, self.in_features), dtype or self.compute_dtype)


def check_dtype(stored: Tensor, dtype: torch.dtype) -> None:
    if stored.dtype != dtype:
        cause = "this backend casts frozen weights to another dtype, which corrupts 4-bit weights"
        raise RunError(f"model.quantize: {cause}; remove this key, or use another backend")


class _Product(torch.autograd.Function):
    """Dequantises the weight again in the backward pass, so that only one layer is dequantised at a time."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, packed: Tensor, shape: Shape) -> Tensor:
        context.save_for_backward(packed)
        context.shape = shape
        return functional.linear(inputs, expanded(packed, shape, inputs.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ expanded(context.saved_tensors[0], context.shape, gradient.dtype), None, None


def quantize_layers(
    model: Any,
    dtype: torch.dtype,
    readers: dict[Tensor, Read],
    chosen: Container[Tensor],
    device: Callable[[], torch.device],
) -> dict[str, Shape]:
    """Converts the `chosen` frozen linear layers of a meta-device model to NF4, except for the output layer.

    Returns the original shapes of the converted weights, by name.
    """
    import_bitsandbytes(is_used=True)  # it registers its operators, which a thread that reads weights must not do
    head, shapes = model.get_output_embeddings(), {}
    for name, layer in model.named_modules():
        if (
            type(layer) is nn.Linear
            and layer is not head
            and not layer.weight.requires_grad
            and layer.weight in readers
            and layer.weight in chosen
        ):
            shapes[f"{name}.weight"] = shape = tuple(layer.weight.shape)
            read = readers.pop(layer.weight)
            layer.weight = nn.Parameter(torch.empty(stored_shape(shape, dtype), device="meta"), requires_grad=False)
            changed: Any = layer
            changed.__class__, changed.compute_dtype = NF4Linear, dtype
            readers[layer.weight] = _packing(read, shape, dtype, device)
    if not shapes:
        raise UserError(
            Problem("this model has no frozen nn.Linear layer to hold in four bits; remove it", "model.quantize")
        )
    return shapes


def stored_shape(shape: Shape, dtype: torch.dtype) -> Shape:
    return math.ceil(math.prod(shape) / _BLOCK), (_CODES + _SCALE) // dtype.itemsize


def _packing(read: Read, shape: Shape, dtype: torch.dtype, device: Callable[[], torch.device]) -> Read:
    # A block may span two ranks' shards, so each quantises the whole tensor and then takes its part.
    return lambda region: cut(packed(read(Box.whole(shape)).to(device())).view(dtype), region)


def packed(weight: Tensor) -> Tensor:
    """Quantises a weight to a byte tensor with as many rows as blocks. All the codes come first, and then the
    scales."""
    # bitsandbytes' portable kernel, which it also uses on a CPU. Its CUDA kernel need not give the same codes.
    quantize = partial(torch.ops.bitsandbytes.quantize_4bit.default._op_dk, DispatchKey.CompositeExplicitAutograd)
    codes, scales = quantize(weight.float().reshape(-1, 1), _BLOCK, "nf4", torch.uint8)
    codes = functional.pad(codes.flatten(), (0, len(scales) * _CODES - codes.numel()))
    return torch.cat([codes, scales.view(torch.uint8)]).view(len(scales), -1)


def expanded(stored: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    """Dequantises a packed matrix of this `shape`, or a stack of them."""
    *stack, blocks, _ = stored.shape
    if stack and len(parts := stored.split(max(1, _MOST_AT_ONCE // (blocks * _BLOCK)))) > 1:
        return torch.cat([expanded(part, shape, dtype) for part in parts])
    raw = stored.detach().reshape(math.prod(stack), -1).view(torch.uint8)
    codes = raw[:, : blocks * _CODES].contiguous().view(-1, 1)
    scales = raw[:, blocks * _CODES :].flatten().clone()  # an engine's buffer need not be aligned for fp32
    size = len(raw) * blocks, _BLOCK
    values: Tensor = torch.ops.bitsandbytes.dequantize_4bit(
        codes, scales.view(torch.float32), _BLOCK, "nf4", size, dtype
    )
    return values.view(len(raw), -1)[:, : math.prod(shape)].contiguous().view(*stack, *shape)


def as_quantized(weight: Tensor) -> Tensor:
    """Returns the weight after quantising and dequantising it, which gives the values that QLoRA trained with."""
    import_bitsandbytes(is_used=True)
    if weight.ndim == 3:
        return torch.stack([as_quantized(expert) for expert in weight])
    return expanded(packed(weight), tuple(weight.shape), torch.float32)
