"""Computes the losses of one chunk of logits, and their gradient with respect to the logits."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

# Up to here a label's logit leaves room in fp32 for the exponentials of the others, above and below it.
MODEST_LOGIT, LARGEST_ODDS = 20, 1e25
_IN_CACHE = 1 << 19


@dataclass(frozen=True)
class Squash:
    """What a model does to its logits: `cap * tanh(scale * x / cap)`, or `scale * x` with no cap."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


class Scores(NamedTuple):
    losses: Tensor
    """Each row's loss, as a column."""
    gradient: Tensor | None = None
    """The gradient, before it is multiplied by `Squash.scale` and by the column `row_factors`."""
    row_factors: Tensor | None = None
    normalisers: Tensor | None = None
    """Each row's log-sum-exp, if there is a z-loss."""


def by_softmax(
    logits: Tensor, bias: Tensor | None, wanted: Tensor, squash: Squash, training: bool, z_weight: float = 0.0
) -> Scores:
    """Computes cross-entropy, and may overwrite `logits`. The gradient includes that of the z-loss."""
    wide = squash.apply_(logits.float() if bias is None else logits.float().add_(bias))
    slope = (wide / squash.cap).square_().neg_().add_(1) if training and squash.cap is not None else None
    at_first = wide.gather(1, wanted) if z_weight else None
    wide = torch.log_softmax(wide, -1, out=wide) if wide.is_cpu else wide.log_softmax(-1)
    picked = wide.gather(1, wanted)
    if not training:
        return Scores(-picked)
    gradient, at_label, normalisers = wide.exp_(), picked.expm1(), None if at_first is None else at_first - picked
    if normalisers is not None:
        pull = 2 * z_weight * normalisers
        gradient, at_label = gradient.mul_(1 + pull), at_label + pull * picked.exp()
    if slope is not None:
        gradient, at_label = gradient.mul_(slope), at_label * slope.gather(1, wanted)
    return Scores(-picked, gradient.to(logits.dtype).scatter_(1, wanted, at_label.to(logits.dtype)), None, normalisers)


def by_softmax_among(
    ids: Tensor, logits: Tensor, bias: Tensor | None, wanted: Tensor, squash: Squash, training: bool
) -> Scores:
    """Computes cross-entropy over only the tokens `ids`, which must be sorted and include the labels."""
    own_bias = None if bias is None else bias.index_select(0, ids)
    scores = by_softmax(logits.index_select(1, ids), own_bias, torch.searchsorted(ids, wanted), squash, training)
    if scores.gradient is None:
        return scores
    return scores._replace(gradient=logits.zero_().index_copy_(1, ids, scores.gradient))


def by_fused_softmax(
    logits: Tensor, bias: Tensor | None, wanted: Tensor, squash: Squash, training: bool, z_weight: float = 0.0
) -> Scores:
    """A version of `by_softmax` with no gather or scatter, so that torch.compile can fuse it into one kernel."""
    wide = squash.apply_(logits.to(torch.float32, copy=True) if bias is None else logits.float() + bias)
    is_label, logs = torch.arange(wide.shape[1], device=wide.device) == wanted, wide.log_softmax(-1)
    picked = logs.where(is_label, 0).sum(1, keepdim=True)
    if not training:
        return Scores(-picked)
    gradient, normalisers = torch.where(is_label, logs.expm1(), logs.exp()), None
    if z_weight:
        normalisers = wide.logsumexp(-1, keepdim=True)
        gradient = gradient + 2 * z_weight * normalisers * logs.exp()
    if squash.cap is not None:
        gradient = gradient * (1 - (wide / squash.cap).square())
    return Scores(-picked, gradient.to(logits.dtype), None, normalisers)


def by_odds(logits: Tensor, bias: Tensor | None, wanted: Tensor, squash: Squash) -> Scores | None:
    """Computes cross-entropy for uncapped fp32 logits on a CPU, in one pass where a softmax takes five.

    The logits are compared with the label's and never normalised. It overwrites them, and returns None on overflow.
    """
    logits = squash.apply_(logits if bias is None else logits.add_(bias))
    if (picked := logits.gather(1, wanted)).abs().max() > MODEST_LOGIT:
        logits, picked = logits.sub_(picked), torch.zeros_like(picked)
    tiles = logits.scatter_(1, wanted, -torch.inf).split(_IN_CACHE // len(logits), 1)
    right, wrong = picked.exp(), torch.stack([tile.exp_().sum(1) for tile in tiles]).sum(0)[:, None]
    if not wrong.max() < LARGEST_ODDS:
        return None
    return Scores((wrong.double() / right).log1p(), logits.scatter_(1, wanted, -wrong), 1 / (right + wrong))


@dataclass(frozen=True)
class Scoring:
    """How one model's logits become losses."""

    squash: Squash
    softmax: Callable[..., Scores] = by_softmax
    """The cross-entropy function for training, which may be compiled."""
    z_weight: float = 0.0
    normalisers: list[Tensor] = field(default_factory=list)
    """With a `z_weight`, each chunk's log-sum-exps are appended here."""
    score: Callable[[Tensor, Tensor | None, Tensor, Squash, bool], Scores] | None = None
    """A loss function that replaces cross-entropy. It takes the first five arguments of `by_softmax`."""

    @property
    def is_plain(self) -> bool:
        """Whether this is cross-entropy with no cap and no z-loss."""
        return self.score is None and self.squash.cap is None and not self.z_weight
