"""Direct preference optimisation, against the model that the run started from."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainer_core import api
from trainer_core.recipe.values import Positive
from trainer_core.tasks.pairs import PairTask, preference_loss

if TYPE_CHECKING:
    import torch
    from torch import nn


class DirectPreferenceOptions(api.Options):
    beta: Positive = 0.1
    """How strongly the model is held to the starting one."""


class DirectPreference(PairTask):
    Options = DirectPreferenceOptions
    needs_reference = True

    def loss(self, model: nn.Module, batch: api.Batch) -> api.Output:
        from trainer_core.models.reference import reference_of

        with reference_of(model) as reference:
            before = _log_probabilities(reference, batch)
        return preference_loss(self.options.beta * (_log_probabilities(model, batch) - before), batch["p_chosen"])


def _log_probabilities(model: nn.Module, batch: api.Batch) -> torch.Tensor:
    """Of each whole answer."""
    from torch.nn import functional

    logits, labels = model(input_ids=batch["input_ids"], use_cache=False).logits, batch["labels"]
    in_answer = labels >= 0
    losses = functional.cross_entropy(logits[in_answer].float(), labels[in_answer], reduction="none")
    # The loss rests on a small difference of two large sums, which fp32 would round by the batch's width.
    return -losses.new_zeros(labels.shape).masked_scatter(in_answer, losses).double().sum(1)
