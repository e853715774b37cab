"""Kahneman-Tversky optimisation: learning from single answers that are rated good or bad."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from trainer_core import api

if TYPE_CHECKING:
    from torch import nn


class KahnemanTverskyOptions(api.Options):
    open_keys = ("desirable_weight", "undesirable_weight")

    beta: api.Positive = 0.1
    """How strongly the model is kept close to the starting model."""
    desirable_weight: api.Positive | Literal["auto"] = 1.0
    """The factor on the loss of a desirable answer. `auto` raises it above 1 if desirable answers are the rarer kind,
    so that both kinds count equally. The default is `auto`, or 1 if the recipe sets `undesirable_weight`."""
    undesirable_weight: api.Positive | Literal["auto"] = 1.0
    """The factor on the loss of an undesirable answer. `auto` raises it above 1 if undesirable answers are the rarer
    kind, so that both kinds count equally. The default is `auto`, or 1 if the recipe sets `desirable_weight`."""
    group: int = Field(4, ge=2, le=1024)
    """The number of examples that share one estimate of the KL divergence. `train.global_batch` and `train.micro_batch`
    count these groups, and not single examples."""


class KahnemanTversky(api.RatedTask):
    Options = KahnemanTverskyOptions
    learning_rates = {"tuned": 4e-6, "adapted": 1.5e-4}
    needs_reference = True

    def __init__(self, recipe: Any, options: KahnemanTverskyOptions) -> None:
        super().__init__(recipe, options)
        self.group = options.group

    def defaults(self, weights: Any) -> dict[str, Any]:
        chosen, names = super().defaults(weights), self.options.open_keys
        if self.options.model_fields_set.isdisjoint(names):
            chosen |= {f"tasks.{self.recipe.task}.{name}": "auto" for name in names}
        return chosen

    def datasets(self) -> api.Datasets:
        datasets = super().datasets()
        line = "loss weights: {:.3g} for a desirable answer, {:.3g} for an undesirable one".format(*self._weights)
        return replace(datasets, summary=[*datasets.summary, line])

    @cached_property
    def _weights(self) -> tuple[float, float]:
        """The loss weights of a desirable answer and of an undesirable one."""
        for_good, for_bad = self.options.desirable_weight, self.options.undesirable_weight
        if "auto" not in (for_good, for_bad):
            return for_good, for_bad
        good, bad = self.ratings()
        if not good or not bad:
            rating = "desirable" if good else "undesirable"
            fix = f"check the `label` column. To train on them alone, set tasks.{self.recipe.task}.{rating}_weight=1"
            raise api.UserError(api.Problem(f"every answer is rated {rating}, and KTO needs both; {fix}", "data.train"))
        return (
            max(1.0, bad / good) if for_good == "auto" else for_good,
            max(1.0, good / bad) if for_bad == "auto" else for_bad,
        )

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
        for_good, for_bad = self._weights
        losses = torch.where(desirable, for_good * (-leads).sigmoid(), for_bad * leads.sigmoid())
        margins = torch.where(desirable, leads, -leads).detach()
        metrics = {"accuracy": (margins.sign() + 1) / 2, "margin": margins, "kl": kl}
        return api.Output(losses.sum().float(), {name: values.sum() for name, values in metrics.items()})
