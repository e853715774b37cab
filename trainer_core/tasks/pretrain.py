"""Pretraining: every token of a row predicts the next."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from trainer_core import api

if TYPE_CHECKING:
    from torch import nn


class Pretrain(api.CorpusTask):
    loss_is_log_perplexity = True

    def defaults(self, weights: Any) -> dict[str, Any]:
        # Continued pretraining keeps the decay that the weights were trained under.
        return super().defaults(weights) | {"optimizer.weight_decay": 0.0 if weights == "adapted" else 0.1}

    def loss(self, model: nn.Module, batch: api.Batch) -> api.Output:
        return api.Output(api.next_token_loss(model, batch))
