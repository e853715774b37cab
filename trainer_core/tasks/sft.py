"""Supervised fine-tuning: the next-token loss on the answers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from trainer_core import api

if TYPE_CHECKING:
    from torch import nn


class SupervisedFineTuning(api.ExampleTask):
    loss_is_log_perplexity = True
    takes_images = True
    takes_encoder_decoders = True

    def defaults(self, weights: Any) -> dict[str, Any]:
        """Refuses a new run on a classifier's rows, whose labels would have no effect."""
        if (columns := self.unused_beside_text()) & {"label", "labels"} and "input_ids" not in columns:
            fix = "set it to classify to learn the labels. To train on the text alone, set data.fields to {text: text}"
            raise api.UserError(api.Problem(f"the rows have `text` and a label; {fix}", "task"))
        return super().defaults(weights)

    def loss(self, model: nn.Module, batch: api.Batch) -> api.Output:
        return api.Output(api.next_token_loss(model, batch))
