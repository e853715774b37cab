"""Unscales and clips gradients, in the same way for every engine that exposes them."""

import math
from collections.abc import Sequence
from fractions import Fraction

import torch

from trainer_core.parallel.world import World, exact_sums
from trainer_core.plugins.backend import Spec, Update

# On a CPU torch adds squares one after another in fp32, which is off by 1e-3 over millions of them.
_CPU_CHUNK = 1 << 17


@torch.no_grad()
def clip_gradients(
    gradients: Sequence[torch.Tensor],
    spec: Spec,
    world: World | None = None,
    copies: Sequence[int] | None = None,
    *,
    to_scale: float = 1.0,
) -> Update:
    """Unscales and clips gradients in place as the recipe asks, and returns the `Update` with their norm before
    clipping.

    If the norm is not finite or exceeds `spec.ceiling`, the gradients are unchanged and `applied` is false, so skip the
    optimizer step. If the gradients are sharded, call it on every rank with `world`, and give in `copies` the number of
    ranks that hold each one. They are left multiplied by `to_scale`, which keeps half-precision gradients from
    underflowing.
    """
    copies = copies or [1] * len(gradients)
    if spec.exact:
        squares = _exact_sum_of_squares(gradients, copies, world)
    else:
        squares = _sum_of_squares(gradients, copies)
        squares = world.sum([squares])[0] if world else squares
    norm = math.sqrt(squares) / spec.loss_scale.value
    if not math.isfinite(norm) or norm > spec.ceiling.value:
        return Update(norm, applied=False)
    settings = spec.recipe.optimizer
    factor = min(1.0, settings.clip_norm / (norm + 1e-6)) if settings.clip_norm else 1.0
    factor *= to_scale / spec.loss_scale.value
    if gradients and factor != 1:
        torch._foreach_mul_(list(gradients), factor)
    if settings.clip_value is not None:
        for gradient in gradients:
            gradient.clamp_(-settings.clip_value * to_scale, settings.clip_value * to_scale)
    return Update(norm, applied=True)


def _sum_of_squares(gradients: Sequence[torch.Tensor], copies: Sequence[int]) -> float:
    parts = [
        (chunk, 1 / count)
        for gradient, count in zip(gradients, copies, strict=True)
        if gradient.numel()
        for chunk in (gradient.reshape(-1).split(_CPU_CHUNK) if gradient.is_cpu else [gradient])
    ]
    if not parts:
        return 0.0
    norms = torch.stack(torch._foreach_norm([chunk for chunk, _ in parts], dtype=torch.float32)).tolist()
    return math.fsum(norm * norm * share for norm, (_, share) in zip(norms, parts, strict=True))


def _exact_sum_of_squares(gradients: Sequence[torch.Tensor], copies: Sequence[int], world: World | None) -> float:
    """Sums the squares as integer multiples of 2^-40 of the largest, so that the order of addition does not matter."""
    parts = [
        (gradient.reshape(-1), count) for gradient, count in zip(gradients, copies, strict=True) if gradient.numel()
    ]
    extremes = [extreme for gradient, _ in parts for extreme in gradient.aminmax()]
    largest = torch.stack(extremes).abs().max().nan_to_num(math.inf, math.inf).item() if parts else 0.0
    if not 0 < (largest := world.max([largest])[0] if world else largest) < math.inf:
        return largest
    shift = 20 - max(math.frexp(largest)[1], -100)
    sums = [
        (chunk.float().mul(2.0**shift).square_().round_().sum(dtype=torch.int64), count)
        for gradient, count in parts
        for chunk in gradient.split(_CPU_CHUNK if gradient.is_cpu else 1 << 22)
    ]
    whole = torch.stack([total for total, _ in sums]).tolist() if sums else []
    own = sum((Fraction(total, count) for total, (_, count) in zip(whole, sums, strict=True)), Fraction())
    return math.ldexp(round(exact_sums(world, [own])[0] if world else own), -2 * shift)
