"""The output layer and cross-entropy in one, a chunk of rows at a time, so that no one holds all the logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_LOGITS_AT_ONCE = {"cpu": 50 << 20, "cuda": 128 << 20}


@dataclass(frozen=True)
class Squash:
    """What a model does to its logits: `cap * tanh(scale * x / cap)`, or `scale * x` with no cap."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def rows_in_chunk(device: str, vocabulary: int) -> int:
    return min(max(256, _LOGITS_AT_ONCE[device] // vocabulary // 256 * 256), 4096)


def chunked_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, squash: Squash) -> Tensor:
    """The fp32 sum of the rows' losses."""
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    if kind == "cpu" and (dtype == torch.float16 or not torch.cpu._is_avx512_bf16_supported()):
        dtype = torch.float32  # it would be computed in fp32 anyway
    with torch.autocast(kind, enabled=False):
        loss: Tensor = _ChunkedLoss.apply(hidden, weight, bias, labels, squash, dtype, torch.is_grad_enabled())
    return loss


class _ChunkedLoss(torch.autograd.Function):
    """Gradients are made in the forward pass, while a chunk's logits are at hand, and only scaled in the backward."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        squash: Squash,
        dtype: torch.dtype,
        training: bool,
    ) -> Tensor:
        inputs = (hidden, weight, bias)
        needed = [training and need for need in context.needs_input_grad[:3]]
        sums = [
            torch.zeros_like(t, dtype=torch.float32) if t is not None and n else None
            for t, n in zip(inputs, needed, strict=True)
        ]
        context.sums, context.dtypes = sums, [None if tensor is None else tensor.dtype for tensor in inputs]
        for_hidden, for_weight, for_bias = sums
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        size = rows_in_chunk(hidden.device.type, len(weight))
        buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
        total = hidden.new_zeros((), dtype=torch.float64)
        for start in range(0, len(hidden), size):
            rows, wanted = hidden[start : start + size], labels[start : start + size, None]
            logits = torch.mm(rows, weight.T, out=buffer[: len(rows)]).float()
            logits = squash.apply_(logits if bias is None else logits.add_(bias))
            slope = None if squash.cap is None or not any(needed) else (logits / squash.cap).square_().neg_().add_(1)
            logits = torch.log_softmax(logits, -1, out=logits) if logits.is_cpu else logits.log_softmax(-1)
            picked = logits.gather(1, wanted)
            total -= picked.sum(dtype=torch.float64)
            if not any(needed):
                continue
            gradient = logits.exp_().scatter_(1, wanted, picked.expm1())
            gradient = (gradient if slope is None else gradient.mul_(slope)).to(dtype)
            if for_hidden is not None:
                for_hidden[start : start + size] = gradient @ weight
            if for_weight is not None:
                _add_product(for_weight, gradient.T, rows)
            if for_bias is not None:
                for_bias += gradient.sum(0, dtype=torch.float32)
        context.scale = squash.scale
        return total.float()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        factor, sums = upstream * context.scale, vars(context).pop("sums")
        gradients = (None if s is None else s.mul_(factor).to(d) for s, d in zip(sums, context.dtypes, strict=True))
        return *gradients, None, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    elif left.dtype == torch.float16:
        total += torch.mm(left, right, out_dtype=torch.float32)  # unscaled, a chunk's sum may not fit in fp16
    else:
        total += left @ right
