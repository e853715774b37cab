"""Rows in which attention and positions stop at the end of each document."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from indexed_data.blends import BlendedDataset
from indexed_data.samples import SampleDataset
from trainer_core.api import Problem, UserError
from trainer_core.models.families import SEPARATING_MODELS
from trainer_core.tasks.corpora.continued import ContinuedBlend

Samples = SampleDataset | BlendedDataset | ContinuedBlend


@dataclass(frozen=True)
class WithPositions:
    """Adds `position_ids`, which count from 0 in each document, and in the row's first even if it began earlier."""

    samples: Samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        pieces = self.samples.pieces(index)
        return {
            "input_ids": np.concatenate(pieces, dtype=np.int64),
            "position_ids": np.concatenate([np.arange(len(piece)) for piece in pieces]),
        }


def check_separates(config: Any) -> None:
    if config.model_type not in SEPARATING_MODELS:
        message = f"{config.model_type} models are not known to keep documents apart; turn it off, or use one of"
        raise UserError(Problem(f"{message} {', '.join(SEPARATING_MODELS)}", "data.separate_documents"))
    if config._attn_implementation not in (None, "sdpa", "eager"):
        message = f"needs the attention sdpa or eager, not {config._attn_implementation}"
        raise UserError(Problem(f"{message}; change model.config.attn_implementation", "data.separate_documents"))
