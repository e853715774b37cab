"""The vision and audio towers of a multimodal model."""

import shutil
from pathlib import Path
from typing import Any

from trainer_core.model.location import model_folder
from trainer_core.model.processor_files import copy_processor_files
from trainer_core.model.tokenizer import PROCESSOR_TEMPLATE
from trainer_core.recipe.model import Model


def has_towers(config: Any) -> bool:
    return (
        hasattr(config, "get_text_config") and config.get_text_config() is not config and not config.is_encoder_decoder
    )


def towers_of(model: Any) -> list[str]:
    """Returns the names of the vision and audio modules beside the language model, including projectors."""
    if not has_towers(getattr(model, "config", None)):
        return []
    language = set(model.get_decoder().parameters())
    return [
        name
        for name, module in model.named_modules()
        if any(module is child for child in model.base_model.children())
        and module is not model.get_output_embeddings()
        and (own := set(module.parameters()))
        and not own & language
    ]


def frozen_towers(model: Any, section: Model) -> list[str]:
    return [name for name in towers_of(model) if not section.vision.train or "audio" in name]


def copy_processor(section: Model, config: Any, folder: Path) -> None:
    if section.path is None or not has_towers(config):
        return
    source = model_folder(section, section.path)
    copy_processor_files(source, folder, section.vision.processor)
    if section.chat_template is None and (source / PROCESSOR_TEMPLATE).is_file():
        shutil.copyfile(source / PROCESSOR_TEMPLATE, folder / PROCESSOR_TEMPLATE)
