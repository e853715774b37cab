"""Kahneman-Tversky optimisation: learning from single answers that are rated good or bad."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pydantic import Field

from trainer_core import api

if TYPE_CHECKING:
    from torch import nn


class KahnemanTverskyOptions(api.Options):
    beta: api.Positive = 0.1
    """How strongly the model is held to the starting one."""
    desirable_weight: api.Positive = 1.0
    """Multiplies the loss of a desirable answer."""
    undesirable_weight: api.Positive = 1.0
    """Multiplies the loss of an undesirable one."""
    group: int = Field(4, ge=2, le=1024)
    """The examples that share one estimate of the KL. They are one row, so the batch sizes count groups."""


class KahnemanTversky(api.RatedTask):
    Options = KahnemanTverskyOptions
    learning_rates = {"tuned": 1e-6, "adapted": 2e-5}
    needs_reference = True

    def __init__(self, recipe: Any, options: KahnemanTverskyOptions) -> None:
        super().__init__(recipe, options)
        self.group = options.group

    def loss(self, model: nn.Module, batch: api.Batch) -> api.Output:
        import torch

        options, mismatched, desirable = self.options, self.mismatched(batch), batch["desirable"]
        with api.reference_of(model) as reference:
            before, mismatched_before = api.row_losses(reference, batch), api.row_losses(reference, mismatched)
        with torch.no_grad():
            drifts = mismatched_before - api.row_losses(model, mismatched)
        together = batch["group"][:, None] == batch["group"]
        kl = (drifts.where(together, 0).sum(1) / together.sum(1)).clamp(min=0)
        leads = options.beta * (before - api.row_losses(model, batch) - kl)
        losses = torch.where(
            desirable, options.desirable_weight * (-leads).sigmoid(), options.undesirable_weight * leads.sigmoid()
        )
        margins = torch.where(desirable, leads, -leads).detach()
        metrics = {"accuracy": (margins.sign() + 1) / 2, "margin": margins, "kl": kl}
        return api.Output(losses.sum().float(), {name: values.sum() for name, values in metrics.items()})

    def notices(self) -> Iterator[str]:
        yield from super().notices()
        good, bad = self.ratings()
        if not good or not bad:
            yield f"every answer is rated {'desirable' if good else 'undesirable'}; check the `label` column"
        elif not 0.5 <= (ratio := good * self.options.desirable_weight / (bad * self.options.undesirable_weight)) <= 2:
            key, weight = ("undesirable", good / bad) if ratio > 1 else ("desirable", bad / good)
            weight *= self.options.desirable_weight if ratio > 1 else self.options.undesirable_weight
            yield (
                f"the desirable answers weigh {ratio:.2g} times the undesirable ones in all; "
                f"tasks.{self.recipe.task}.{key}_weight={weight:.2g} would even them"
            )
