"""Pretraining: every token of a row predicts the next."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainer_core import api

if TYPE_CHECKING:
    from torch import nn


class Pretrain(api.CorpusTask):
    pretrains = True
    loss_is_log_perplexity = True

    def loss(self, model: nn.Module, batch: api.Batch) -> api.Output:
        return api.Output(api.next_token_loss(model, batch))
