"""Direct preference optimisation, against the model that the run started from."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainer_core import api
from trainer_core.recipe.values import Positive
from trainer_core.tasks.pairs import PairTask, preference_loss

if TYPE_CHECKING:
    from torch import nn


class DirectPreferenceOptions(api.Options):
    beta: Positive = 0.1
    """How strongly the model is held to the starting one."""


class DirectPreference(PairTask):
    Options = DirectPreferenceOptions
    needs_reference = True

    def loss(self, model: nn.Module, batch: api.Batch) -> api.Output:
        from trainer_core.models.reference import reference_of
        from trainer_core.tasks.next_token import row_losses

        # The loss rests on a small difference of two large sums, which fp32 would round by the batch's width.
        with reference_of(model) as reference:
            before = row_losses(reference, batch)
        return preference_loss(self.options.beta * (before - row_losses(model, batch)), batch["p_chosen"])
