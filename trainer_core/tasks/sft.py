"""Supervised fine-tuning: the next-token loss on the answers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainer_core import api

if TYPE_CHECKING:
    from torch import nn


class SupervisedFineTuning(api.ExampleTask):
    loss_is_log_perplexity = True

    def loss(self, model: nn.Module, batch: api.Batch) -> api.Output:
        return api.Output(api.next_token_loss(model, batch))
