"""Fuses the output layer with cross-entropy, one chunk of rows at a time, so the full logits are never in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer_core.model.kernels.chunk_scores import Scores, Scoring, by_odds, by_softmax
from trainer_core.model.kernels.cpu_products import prefers_onednn
from trainer_core.model.kernels.tiled_loss import ROWS_AT_ONCE, TiledHead, suits_tiles

_LOGITS_AT_ONCE = {"cpu": 50 << 20, "cuda": 128 << 20}


def rows_in_chunk(device: str, vocabulary: int) -> int:
    return min(max(256, _LOGITS_AT_ONCE[device] // vocabulary // 256 * 256), 4096)


def product_type(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    if kind == "cpu" and (dtype == torch.float16 or not torch.cpu._is_avx512_bf16_supported()):
        return torch.float32  # it would be computed in fp32 anyway
    return dtype


def chunked_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, scoring: Scoring, each: bool = False
) -> Tensor:
    """Returns the sum of the rows' losses in fp32 or, with `each`, the loss of each row."""
    kind, dtype = hidden.device.type, product_type(weight)
    needed = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in (hidden, weight, bias)]
    with torch.autocast(kind, enabled=False):
        loss: Tensor = (_Each if each else _Sum).apply(hidden, weight, bias, labels, _Chunks(scoring, dtype, needed))
    return loss


@dataclass(frozen=True)
class _Chunks:
    scoring: Scoring
    dtype: torch.dtype
    needed: Sequence[bool]
    """Whether the rows, the weight and the bias need a gradient."""

    def walk(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, shares: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Returns each row's loss, and the fp32 gradients of their sum weighted by `shares`, before `Squash.scale`."""
        sums = [
            torch.zeros_like(t, dtype=torch.float32) if t is not None and need else None
            for t, need in zip((hidden, weight, bias), self.needed, strict=True)
        ]
        for_hidden, for_weight, for_bias = sums
        hidden, weight = hidden.to(self.dtype), weight.to(self.dtype)
        losses = hidden.new_empty(len(hidden), 1, dtype=torch.float64)
        is_tiled = self.scoring.is_plain and bias is None and suits_tiles(hidden, weight)
        head = TiledHead(weight, self.scoring.squash, len(hidden)) if is_tiled else None
        size = ROWS_AT_ONCE if head else rows_in_chunk(hidden.device.type, len(weight))
        by_onednn = hidden.is_cpu and self.dtype == torch.float32 and prefers_onednn()  # it allocates its own result
        buffer = None if by_onednn else hidden.new_empty(min(size, len(hidden)) * len(weight))

        # As a function, it frees a chunk's logits before the next chunk needs the same memory.
        def add_chunk(own: slice) -> None:
            rows, wanted = hidden[own], labels[own, None]
            if head:
                own_shares, for_rows = (None if one is None else one[own] for one in (shares, for_hidden))
                if (found := head.losses(rows, labels[own], own_shares, for_rows, for_weight)) is not None:
                    losses[own, 0] = found
                    return
            scores = _score(rows, weight, bias, wanted, self.scoring, any(self.needed), buffer)
            losses[own], gradient, factors, normalisers = scores
            if normalisers is not None:
                self.scoring.normalisers.append(normalisers)
            if gradient is None:
                return
            if shares is not None:
                factors = shares[own, None] if factors is None else factors * shares[own, None]
            if for_hidden is not None:
                by_rows = (weight.T @ gradient.T).T if rows.is_cpu else gradient @ weight
                for_hidden[own] = by_rows if factors is None else by_rows * factors
            if for_weight is not None:
                _add_product(for_weight, gradient.T, rows if factors is None else (rows * factors).to(rows.dtype))
            if for_bias is not None:
                for_bias.add_(
                    gradient.sum(0, dtype=torch.float32) if factors is None else gradient.T.float() @ factors[:, 0]
                )

        for start in range(0, len(hidden), size):
            add_chunk(slice(start, start + size))
        return losses[:, 0], sums

    def scaled(self, sums: Sequence[Tensor | None], factor: Tensor) -> tuple[Tensor | None, ...]:
        """Scales the gradients, and returns them as `backward` must. Autograd casts each to its input's dtype."""
        factor = factor * self.scoring.squash.scale
        return *(None if total is None else total.mul_(factor) for total in sums), None, None


class _Sum(torch.autograd.Function):
    """The summed loss. The forward pass computes the gradients from each chunk's logits, and `backward` scales them."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> Tensor:
        *tensors, context.chunks = inputs
        losses: Tensor
        losses, context.sums = context.chunks.walk(*tensors)
        return losses.sum().float()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> Any:
        return context.chunks.scaled(vars(context).pop("sums"), upstream)


class _Each(torch.autograd.Function):
    """The loss of each row. The rows' weights are known only in the backward pass, which recomputes the logits."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> Tensor:
        *tensors, context.chunks = inputs
        context.save_for_backward(*tensors)
        losses: Tensor = replace(context.chunks, needed=[False] * 3).walk(*tensors)[0]
        return losses.float()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> Any:
        # The loss scale is kept out of the products, which may be in fp16.
        largest = functional.pad(upstream.abs(), (0, 1), value=1e-30).max()
        with torch.autocast(upstream.device.type, enabled=False):
            return context.chunks.scaled(context.chunks.walk(*context.saved_tensors, upstream / largest)[1], largest)


def _score(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wanted: Tensor,
    scoring: Scoring,
    training: bool,
    buffer: Tensor | None,
) -> Scores:
    if scoring.is_plain and rows.is_cpu and rows.dtype == torch.float32:
        # With the vocabulary as their long side, a CPU makes all three products faster.
        logits = _product(weight, rows, buffer).T
        if (scores := by_odds(logits, bias, wanted, scoring.squash)) is not None:
            return scores
    logits = _product(rows, weight, buffer)
    if scoring.score is not None:
        return scoring.score(logits, bias, wanted, scoring.squash, training)
    softmax = scoring.softmax if training else by_softmax
    return softmax(logits, bias, wanted, scoring.squash, training, scoring.z_weight)


def _product(left: Tensor, right: Tensor, buffer: Tensor | None) -> Tensor:
    out = None if buffer is None else buffer[: len(left) * len(right)].view(len(left), -1)
    return torch.mm(left, right.T, out=out)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    elif left.is_cuda:
        total += torch.mm(left, right, out_dtype=torch.float32)  # unscaled, a chunk's sum may not fit in fp16
    else:
        total += left @ right
