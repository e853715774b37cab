"""The output layer and cross-entropy in one, a chunk of rows at a time, so that no one holds all the logits."""

from typing import Any

import torch
from torch import Tensor

from trainer_core.speed.chunk_scores import Scores, Scoring, by_odds, by_softmax

_LOGITS_AT_ONCE = {"cpu": 50 << 20, "cuda": 128 << 20}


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
        buffer = hidden.new_empty(min(size, len(hidden)) * len(weight))
        total = hidden.new_zeros((), dtype=torch.float64)
        for start in range(0, len(hidden), size):
            rows, wanted = hidden[start : start + size], labels[start : start + size, None]
            loss, gradient, factors = _score(rows, weight, bias, wanted, scoring, any(needed), buffer)
            total += loss
            if gradient is None:
                continue
            if for_hidden is not None:
                by_rows = (weight.T @ gradient.T).T if rows.is_cpu else gradient @ weight
                for_hidden[start : start + size] = by_rows if factors is None else by_rows * factors
            if for_weight is not None:
                _add_product(for_weight, gradient.T, rows if factors is None else rows * factors)
            if for_bias is not None:
                for_bias += gradient.sum(0, dtype=torch.float32) if factors is None else gradient.T @ factors[:, 0]
        context.scale = scoring.squash.scale
        return total.float()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        factor, sums = upstream * context.scale, vars(context).pop("sums")
        gradients = (None if s is None else s.mul_(factor).to(d) for s, d in zip(sums, context.dtypes, strict=True))
        return *gradients, None, None, None, None


def _score(
    rows: Tensor, weight: Tensor, bias: Tensor | None, wanted: Tensor, scoring: Scoring, training: bool, buffer: Tensor
) -> Scores:
    buffer = buffer[: len(rows) * len(weight)]
    if rows.is_cpu and rows.dtype == torch.float32 and scoring.squash.cap is None:
        # With the vocabulary as their long side, a CPU makes all three products faster.
        logits = torch.mm(weight, rows.T, out=buffer.view(len(weight), -1)).T
        if (scores := by_odds(logits, bias, wanted, scoring.squash)) is not None:
            return scores
    logits = torch.mm(rows, weight.T, out=buffer.view(len(rows), -1))
    return (scoring.softmax if training else by_softmax)(logits, bias, wanted, scoring.squash, training)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    elif left.is_cuda:
        total += torch.mm(left, right, out_dtype=torch.float32)  # unscaled, a chunk's sum may not fit in fp16
    else:
        total += left @ right
