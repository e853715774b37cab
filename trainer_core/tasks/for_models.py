"""Chooses the built-in task for a model that comes without a recipe."""

import json
from pathlib import Path

from trainer_core.tasks.reward import SETTINGS_FILE

FOR_TEXT, FOR_EXAMPLES, FOR_SCORES = "pretrain", "sft", "reward"
OWN_FILES = (SETTINGS_FILE,)
"""The files that these tasks save in addition to a model's config and tokenizer."""


def task_of_model(folder: Path) -> str:
    """Returns the task that builds the kind of model in a transformers or peft folder."""
    if (folder / SETTINGS_FILE).is_file():
        return FOR_SCORES
    if (file := folder / "adapter_config.json").is_file():
        return FOR_SCORES if json.loads(file.read_bytes()).get("task_type") == "SEQ_CLS" else FOR_TEXT
    config = json.loads(file.read_bytes()) if (file := folder / "config.json").is_file() else {}
    is_classifier = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    return FOR_SCORES if is_classifier else FOR_TEXT
