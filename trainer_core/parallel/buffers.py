"""Keeps a model's buffers the same on every rank, and independent of how many there are."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainer_core.errors import UserError
from trainer_core.parallel.world import World, gather_unless_alike


class SharedBatchNorm(TorchFunctionMode):
    """Batch norm over the rows of all ranks. torch's SyncBatchNorm needs GPUs, and would count a dummy batch."""

    def __init__(self, world: World, is_dummy: bool) -> None:
        super().__init__()
        self._share = 0.0 if is_dummy else 1 / world.ranks_per_replica

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._normalised if func is functional.batch_norm else func)(*args, **kwargs or {})

    def _normalised(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return functional.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
        values = x.movedim(1, -1).float()
        flat = values.reshape(-1, values.shape[-1])
        sums = _Summed.apply(functional.pad(flat.sum(0), (0, 1), value=len(flat)) * self._share)
        count = sums[-1].detach()
        mean = sums[:-1] / count
        variance = _Summed.apply((flat - mean).square().sum(0) * self._share) / count
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                running_mean.copy_(running_mean.float().lerp(mean, momentum))
                running_var.copy_(running_var.float().lerp(variance * count / (count - 1).clamp(min=1), momentum))
        values = (values - mean) * (variance + eps).rsqrt()
        values = values if weight is None else values * weight
        values = values if bias is None else values + bias
        return values.to(x.dtype).movedim(-1, 1).contiguous()


class _Summed(torch.autograd.Function):
    """A differentiable sum over the ranks. Each rank has its own loss, so the gradients are summed too."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return _Summed.apply(gradient)


def refuse_differing(buffers: Mapping[str, Tensor], world: World) -> None:
    """Raise UserError if a buffer differs between ranks, since we cannot tell how its values should be combined."""
    if world.size == 1 or not buffers:
        return
    own = [hashlib.sha256(_bytes_of(buffer)).hexdigest() for buffer in buffers.values()]
    for name, *digests in zip(buffers, *gather_unless_alike(world, own), strict=True):
        if len(set(digests)) > 1:
            raise UserError(
                f"the model changes its buffer {name} based on its inputs, so the number of ranks would change "
                "the model; train on one rank, or all-reduce that change in the model's forward pass"
            )


def _bytes_of(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
