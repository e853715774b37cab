"""The distillation loss, which is computed in chunks so that neither model's full logits need be in memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer_core.model.companions import TEACHER
from trainer_core.model.context_parallel import group_of, own_part, summed
from trainer_core.model.frozen import companion
from trainer_core.model.kernels.chunk_scores import Scores, Squash
from trainer_core.model.kernels.output_layer import fused_loss, is_fused, logits_on_demand
from trainer_core.model.labels import Batch
from trainer_core.model.losses import auxiliary
from trainer_core.model.losses.balance import routed_layers
from trainer_core.model.losses.next_token import model_inputs, weigh_experts

_IN_TILE = {"cpu": 1 << 20, "cuda": 16 << 20}
_TILES_HELD = 10


class Distilled(NamedTuple):
    """The distillation losses, each summed over the labelled positions in fp32."""

    mixed: Tensor
    """`(1 - kl_weight) * next_token + kl_weight * temperature² * kl`. It alone has a gradient."""
    next_token: Tensor
    kl: Tensor


def distillation_loss(
    model: nn.Module,
    batch: Batch,
    temperature: float = 1.0,
    kl_weight: float = 1.0,
    reverse: bool = False,
    teacher: str = TEACHER,
) -> Distilled:
    """Runs the student `model` and the companion named `teacher` on a batch that came from `with_places`.

    Returns three sums over the labelled positions: `next_token` is the cross-entropy, `kl` is KL(teacher, student), or
    KL(student, teacher) with `reverse`, and `mixed` is `(1 - kl_weight) * next_token + kl_weight * temperature² * kl`.
    Only `mixed` has a gradient.
    """
    group, asked = group_of(model), auxiliary.current() if torch.is_grad_enabled() else None
    part = own_part(batch, group)
    labels, kept = part["labels"].flatten(), part["labelled"]
    with companion(model, teacher) as other, model_inputs(other, part) as inputs:
        taught = _logits_of(other, inputs)
    mixing = _Mixing(taught, labels, temperature, kl_weight, reverse, asked.z_weight if asked else 0.0)
    with model_inputs(model, part) as inputs:
        if is_fused(model):
            places = torch.arange(len(labels), device=labels.device)
            mixed, _ = fused_loss(model, places, kept, inputs, each=False, z_weight=0.0, score=mixing.of_chunk)
        else:
            logits = model(**inputs).logits.flatten(0, 1).index_select(0, kept)
            mixed = mixing.losses(logits.float(), taught(kept), kept).sum()
    next_token, kl, z_loss = summed(sum(mixing.sums, mixed.new_zeros(3, dtype=torch.float64)), group).float()
    if asked and asked.z_weight:
        asked.log("z_loss", z_loss)
    if asked and routed_layers(model):
        weigh_experts(model, batch, asked)
    return Distilled(summed(mixed, group), next_token, kl)


def tile_bytes(device: str) -> int:
    """Returns the most memory that the loss needs besides one chunk of each model's logits."""
    return 4 * _TILES_HELD * _IN_TILE[device]


def _logits_of(teacher: nn.Module, inputs: Mapping[str, Any]) -> Callable[[Tensor], Tensor]:
    """Runs the teacher, and returns a function from flattened positions to its logits."""
    if is_fused(teacher):
        return logits_on_demand(teacher, inputs)
    whole = teacher(**inputs).logits.flatten(0, 1)
    return lambda places: whole.index_select(0, places)


@dataclass(frozen=True)
class _Mixing:
    taught: Callable[[Tensor], Tensor]
    labels: Tensor
    temperature: float
    kl_weight: float
    reverse: bool
    z_weight: float
    sums: list[Tensor] = field(default_factory=list)
    """The next-token loss, the KL and the z-loss of each call."""

    def losses(self, logits: Tensor, taught: Tensor, places: Tensor) -> Tensor:
        """Returns the mixed loss at each position. The gradient includes that of the z-loss."""
        logs = logits.log_softmax(-1)
        next_token = functional.nll_loss(logs, self.labels.index_select(0, places), reduction="none")
        student = logs if self.temperature == 1 else (logits / self.temperature).log_softmax(-1)
        teacher = (_resized(taught.float(), logits.shape[1]) / self.temperature).log_softmax(-1)
        first, second = (student, teacher) if self.reverse else (teacher, student)
        kl = (first.exp() * (first - second)).sum(-1)
        z_loss = self.z_weight * logits.logsumexp(-1).square() if self.z_weight else torch.zeros_like(kl)
        self.sums.append(torch.stack([next_token, kl, z_loss]).detach().sum(1, dtype=torch.float64))
        mixed = (1 - self.kl_weight) * next_token + self.kl_weight * self.temperature**2 * kl
        return mixed + (z_loss - z_loss.detach())

    def of_chunk(self, logits: Tensor, bias: Tensor | None, places: Tensor, squash: Squash, training: bool) -> Scores:
        """Writes the gradient over the logits, a tile at a time."""
        places, rows, losses = places[:, 0], max(1, _IN_TILE[logits.device.type] // logits.shape[1]), []
        for own, taught, at in zip(*(one.split(rows) for one in (logits, self.taught(places), places)), strict=True):
            scaled = ((own.float() if bias is None else own.float() + bias) * squash.scale).requires_grad_(training)
            with torch.set_grad_enabled(training):
                capped = scaled if squash.cap is None else squash.cap * (scaled / squash.cap).tanh()
                each = self.losses(capped, taught, at)
            if training:
                own.copy_(torch.autograd.grad(each, scaled, torch.ones_like(each))[0])
            losses.append(each.detach())
        return Scores(torch.cat(losses)[:, None], logits if training else None)


def _resized(logits: Tensor, size: int) -> Tensor:
    """Resizes the teacher's logits to the student's vocabulary. Extra padding ids get the teacher's lowest logit."""
    if (lacking := size - logits.shape[1]) <= 0:
        return logits[:, :size]
    return torch.cat([logits, logits.amin(1, keepdim=True).expand(-1, lacking)], 1)
