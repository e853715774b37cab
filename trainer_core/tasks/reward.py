"""Reward models: a score for each answer, trained so that the better one scores higher."""

from __future__ import annotations

import copy
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer_core import api
from trainer_core.api import Batch, Output, PairTask, Problem, UserError, preference_loss
from trainer_core.tasks.reward_padding import settle_padding

if TYPE_CHECKING:
    import torch
    from torch import nn


SETTINGS_FILE = "reward.json"
SETTINGS_VERSION = 5


class Reward(PairTask):
    learning_rates = {"tuned": 1e-5, "adapted": 1e-4}
    heads = ("score",)
    scores_sequences = True

    @property
    def row_format(self) -> Any:
        return replace(super().row_format, scores_last_token=True)

    def model(self) -> nn.Module:
        import torch
        from transformers import AutoModel, AutoModelForSequenceClassification

        config = copy.deepcopy(self.config)
        config.num_labels = 1
        auto_class: Any = AutoModel if config.is_encoder_decoder else AutoModelForSequenceClassification
        try:
            model: nn.Module = auto_class.from_config(config, dtype=torch.float32)
        except ValueError:
            model = torch.nn.Identity()
        if not hasattr(model, "decoder" if config.is_encoder_decoder else "score"):
            message = f"{config.model_type} cannot score answers; choose an encoder-decoder such as T5, or a decoder"
            raise UserError(Problem(f"{message} such as Llama", "model"))
        return model

    @property
    def shares_prompts(self) -> bool:  # type: ignore[override]
        return not self.config.is_encoder_decoder  # whose encoder reads a pair's prompt once anyway

    def loss(self, model: nn.Module, batch: Batch) -> Output:
        return preference_loss(scores_of(model, batch), batch["p_chosen"])

    def save_assets(self, model: nn.Module, folder: Path) -> None:
        super().save_assets(model, folder)
        data, row_format = self.recipe.data, self.row_format
        first, *_ = data.corpora("data.train").values()
        settings = asdict(self.encoder.settings) | {"fields": {}, "row_format": asdict(row_format)}
        settings["prompt_template"] = first.prompt_template or data.prompt_template
        (folder / SETTINGS_FILE).write_text(json.dumps({"version": SETTINGS_VERSION, **settings}, indent=2) + "\n")
        if not row_format.is_encoder_decoder:
            ends = {*self.stop_tokens(), self.tokenizer.eos_id if self.tokenizer else None}
            settle_padding(folder, row_format.unscored_end, ends)


def scores_of(model: Any, batch: Batch) -> torch.Tensor:
    import torch

    ids, lengths = batch["input_ids"], batch["lengths"]
    if "prompt_ids" not in batch:
        hidden = api.hidden_states(model, batch)
        return model.score(hidden[torch.arange(len(ids), device=ids.device), lengths - 1]).squeeze(1).float()
    # The prompt is encoded once. An answer's score is its tokens' mean hidden values, added up.
    in_prompt, in_answer = _filled(batch["prompt_ids"], batch["prompt_lengths"]), _filled(ids, lengths)
    encoded = model.encoder(input_ids=batch["prompt_ids"], attention_mask=in_prompt).last_hidden_state
    hidden = model.decoder(
        input_ids=ids,
        encoder_hidden_states=encoded.repeat(2, 1, 1),
        encoder_attention_mask=in_prompt.repeat(2, 1),
        use_cache=False,
    ).last_hidden_state
    return hidden.float().mean(2).where(in_answer, 0).sum(1)


def _filled(ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    import torch

    return torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]
