"""Scoring new pairs with an exported reward model, tokenised as in its training."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from trainer_core.data.examples.pairs import PairReader
from trainer_core.errors import UserError
from trainer_core.model.exported import load_exported
from trainer_core.tasks.reward import SETTINGS_FILE, SETTINGS_VERSION, scores_of


def score_pairs(
    folder: str | os.PathLike[str], rows: Iterable[Mapping[str, Any]], *, device: str = "cpu", batch_size: int = 8
) -> list[tuple[float, float]]:
    """Scores pairs of answers with a trained reward model, and returns `(chosen, rejected)` scores for each row.

    `folder` is the `model` folder of a reward run, or an export of one. Each row has the same columns as the training
    data, such as `prompt`, `chosen` and `rejected`. The model prefers the answer with the higher score. It runs in this
    process on `device`, with `batch_size` pairs in each forward pass.
    """
    folder = Path(folder)
    if not (folder / SETTINGS_FILE).is_file():
        raise UserError(
            f"{folder} has no {SETTINGS_FILE}; name the `model` folder of a reward run, or an export of one"
        )
    stored = json.loads((folder / SETTINGS_FILE).read_bytes())
    if stored.pop("version") > SETTINGS_VERSION:
        raise UserError(f"{folder} was written by a newer EnvTrainer; upgrade this one")
    reader, pairs = PairReader(folder, stored), []
    for number, row in enumerate(rows, 1):
        try:
            pairs.append(reader.encode(row))
        except UserError as fault:
            raise UserError(f"row {number}: {fault}") from None
    model, scores = load_exported(folder).to(device).eval(), []
    for start in range(0, len(pairs), batch_size):
        batch = reader.collate(pairs[start : start + batch_size])
        with torch.no_grad():
            found = scores_of(model, {name: tensor.to(device) for name, tensor in batch.items()})
        scores += [(chosen, rejected) for chosen, rejected in found.view(2, -1).T.tolist()]
    return scores
