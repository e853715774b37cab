"""Finds the files of a model's image processor, and copies them with the recipe's changes."""

import json
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from indexed_data.cache import cached_folder
from indexed_data.digests import digest_of, whole_digest
from trainer_core.errors import Problem, UserError, choose_from
from trainer_core.model.processor import PROCESSORS, Processor
from trainer_core.recipe.model import Vision

_WHOLE, _FOR_IMAGES = "processor_config.json", "preprocessor_config.json"


def find_processor(config: Any, source: Path | None, tokenizer_folder: Path, options: Vision) -> Processor | str:
    """Returns the processor of the model whose files are in `source`, or why it has none."""
    if getattr(config, "vision_config", None) is None:
        return "this model reads only text"
    if config.model_type not in PROCESSORS:
        return f"a {config.model_type} model is trained on only text; images work with {', '.join(PROCESSORS)}"
    if source is None or not (files := _files_in(source)):
        return f"the model has no {_FOR_IMAGES} or {_WHOLE}, and so reads only text"
    key = digest_of({file.name: whole_digest(file) for file in files}, options.processor)
    folder = cached_folder("processors", key, partial(copy_processor_files, source, changes=options.processor))
    return Processor(config.model_type, config.image_token_id, folder, tokenizer_folder, options.max_pixels)


def copy_processor_files(source: Path, folder: Path, changes: Mapping[str, Any]) -> None:
    for file in _files_in(source):
        shutil.copyfile(file, folder / file.name)
    if not changes:
        return
    files = {name: json.loads(file.read_bytes()) for name in (_WHOLE, _FOR_IMAGES) if (file := folder / name).is_file()}
    whole = files.get(_WHOLE, {})
    # Newer models keep the image processor's values inside the processor's file.
    for_images = [one for one in (files.get(_FOR_IMAGES), whole.get("image_processor")) if isinstance(one, dict)]
    for key, value in changes.items():
        holders = [one for one in (whole, *for_images) if key in one]
        if not holders and key not in (known := {*_arguments(source), *whole}):
            raise UserError(Problem(f"the processor has no {key}; {choose_from(key, known)}", "model.vision.processor"))
        for holder in holders or for_images:
            holder[key] = value
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values, indent=2) + "\n")


def _arguments(source: Path) -> list[str]:
    from transformers import AutoImageProcessor

    theirs = AutoImageProcessor.from_pretrained(source, backend="pil", trust_remote_code=False)
    return list(theirs.valid_kwargs.__annotations__)


def _files_in(folder: Path) -> list[Path]:
    return sorted(file for pattern in (_WHOLE, f"*{_FOR_IMAGES}") for file in folder.glob(pattern))
