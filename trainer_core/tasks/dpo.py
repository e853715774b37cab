"""Direct preference optimisation, against the model that the run started from."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainer_core import api

if TYPE_CHECKING:
    from torch import nn


class DirectPreferenceOptions(api.Options):
    beta: api.Positive = 0.1
    """How strongly the model is held to the starting one."""


class DirectPreference(api.PairTask):
    Options = DirectPreferenceOptions
    needs_reference = True

    def loss(self, model: nn.Module, batch: api.Batch) -> api.Output:
        # The loss rests on a small difference of two large sums, which fp32 would round by the batch's width.
        with api.reference_of(model) as reference:
            before = api.row_losses(reference, batch)
        return api.preference_loss(self.options.beta * (before - api.row_losses(model, batch)), batch["p_chosen"])
