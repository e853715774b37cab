"""The output layer and cross-entropy in one, a chunk of rows at a time, so that no one holds all the logits."""

from collections.abc import Callable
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


def score_chunk(
    logits: Tensor, bias: Tensor | None, wanted: Tensor, squash: Squash, training: bool
) -> tuple[Tensor, Tensor | None]:
    """The sum of the losses, and its gradient short of the squash's scale. `logits` may be written over."""
    wide = squash.apply_(logits.float() if bias is None else logits.float().add_(bias))
    slope = (wide / squash.cap).square_().neg_().add_(1) if training and squash.cap is not None else None
    wide = torch.log_softmax(wide, -1, out=wide) if wide.is_cpu else wide.log_softmax(-1)
    picked = wide.gather(1, wanted)
    total = -picked.sum(dtype=torch.float64)
    if not training:
        return total, None
    gradient, at_label = wide.exp_(), picked.expm1()
    if slope is not None:
        gradient, at_label = gradient.mul_(slope), at_label * slope.gather(1, wanted)
    return total, gradient.to(logits.dtype).scatter_(1, wanted, at_label.to(logits.dtype))


@dataclass(frozen=True)
class Scoring:
    """How one model's logits become losses."""

    squash: Squash
    score: Callable[..., tuple[Tensor, Tensor | None]] = score_chunk


def rows_in_chunk(device: str, vocabulary: int) -> int:
    return min(max(256, _LOGITS_AT_ONCE[device] // vocabulary // 256 * 256), 4096)


def chunked_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, scoring: Scoring) -> Tensor:
    """The fp32 sum of the rows' losses."""
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    if kind == "cpu" and (dtype == torch.float16 or not torch.cpu._is_avx512_bf16_supported()):
        dtype = torch.float32  # it would be computed in fp32 anyway
    with torch.autocast(kind, enabled=False):
        loss: Tensor = _ChunkedLoss.apply(hidden, weight, bias, labels, scoring, dtype, torch.is_grad_enabled())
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
        scoring: Scoring,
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
        score = scoring.score if any(needed) else score_chunk
        for start in range(0, len(hidden), size):
            rows, wanted = hidden[start : start + size], labels[start : start + size, None]
            logits = torch.mm(rows, weight.T, out=buffer[: len(rows)])
            loss, gradient = score(logits, bias, wanted, scoring.squash, any(needed))
            total += loss
            if gradient is None:
                continue
            if for_hidden is not None:
                for_hidden[start : start + size] = gradient @ weight
            if for_weight is not None:
                _add_product(for_weight, gradient.T, rows)
            if for_bias is not None:
                for_bias += gradient.sum(0, dtype=torch.float32)
        context.scale = scoring.squash.scale
        return total.float()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        factor, sums = upstream * context.scale, vars(context).pop("sums")
        gradients = (None if s is None else s.mul_(factor).to(d) for s, d in zip(sums, context.dtypes, strict=True))
        return *gradients, None, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    elif left.is_cuda:
        total += torch.mm(left, right, out_dtype=torch.float32)  # unscaled, a chunk's sum may not fit in fp16
    else:
        total += left @ right
