"""Chooses the built-in task for a model that comes without a recipe."""

import json
from pathlib import Path
from typing import Any

from trainer_core.tasks.reward import SETTINGS_FILE

FOR_TEXT, FOR_EXAMPLES, FOR_SCORES, FOR_LABELS = "pretrain", "sft", "reward", "classify"
OWN_FILES = (SETTINGS_FILE,)
"""The files that these tasks save in addition to a model's config and tokenizer."""


def task_of_model(folder: Path) -> str:
    """Returns the task that builds the kind of model in a transformers or peft folder."""
    if (folder / SETTINGS_FILE).is_file():
        return FOR_SCORES
    adapter, config = (
        _read(folder / "adapter_config.json"),
        _read(folder / "config.json") or _read(folder / "base_config.json"),
    )
    if adapter:
        is_classifier = adapter.get("task_type") == "SEQ_CLS"
    else:
        is_classifier = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    if not is_classifier:
        return (
            FOR_EXAMPLES if config.get("is_encoder_decoder") or adapter.get("task_type") == "SEQ_2_SEQ_LM" else FOR_TEXT
        )
    has_one_score = not config or (len(config.get("id2label") or ()) == 1 and not config.get("problem_type"))
    return FOR_SCORES if has_one_score else FOR_LABELS


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}
