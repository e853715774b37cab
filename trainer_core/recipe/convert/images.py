"""The keys for images in Axolotl's and LLaMA-Factory's configs."""

import re
from pathlib import Path

from trainer_core.recipe.convert.keys import Keys, Name
from trainer_core.recipe.values import Count

_TASKS = ("sft", "dpo")
_NO_LIMIT = 2**26


def llama_factory_images(keys: Keys, task: str, data_folder: Path) -> None:
    """Call it if a dataset has a column of images."""
    draft = keys.draft
    if task not in _TASKS:
        keys.lacks("stage", "images in this stage", "choose sft or dpo, or a dataset without images")
    keys.carry("image_max_pixels", Count, "model.vision.max_pixels", 768 * 768)
    keys.drop("image_min_pixels", "the model's own processor enlarges a small image")
    draft.set("data.image_dir", keys.take("media_dir", Name, str(data_folder)), "media_dir, or else dataset_dir")
    keys.refuse({"such key, though model.freeze can do the same": "freeze_language_model"})
    tower, projector = (
        not keys.take(f"freeze_{part}", bool, True) for part in ("vision_tower", "multi_modal_projector")
    )
    if draft.get("model.lora") is not None:  # there, the projector never gets an adapter
        draft.set("model.vision.train", tower, "freeze_vision_tower" + ("; the projector trains too" if tower else ""))
        return
    draft.set("model.vision.train", tower or projector, "freeze_vision_tower and freeze_multi_modal_projector")
    if tower != projector:
        frozen = "the projector, as in [merger]" if tower else "the vision tower, as in [vision_tower]"
        draft.ask("model.freeze", f"patterns for {frozen}")


def axolotl_images(keys: Keys, task: str) -> None:
    draft, processor = keys.draft, keys.take("processor_type", str)
    is_frozen = keys.take("freeze_mm_modules", bool)
    if not (keys.take("is_multimodal", bool) or processor):
        keys.drop("image_size image_resize_algorithm", "there is no processor_type")
        return
    if task not in _TASKS:
        keys.lacks("processor_type", "images in this task", "train sft or dpo")
    if size := keys.take("image_size", Count | tuple[Count, Count]):
        pixels = size * size if isinstance(size, int) else size[0] * size[1]
        draft.set("model.vision.max_pixels", pixels, "image_size; an image keeps its shape, and is not padded")
    else:
        draft.set("model.vision.max_pixels", _NO_LIMIT, "there is no image_size")
    keys.drop("image_resize_algorithm", "images are scaled down bicubically")
    draft.set("data.image_dir", ".", "as in Axolotl, paths are relative to the working directory")
    targets = str(keys.peek("lora_target_modules"))
    spares_tower = "language_model" in targets and not re.search("vis(ion|ual)", targets)
    is_trained = not is_frozen and not (keys.peek("adapter") and spares_tower)
    draft.set("model.vision.train", is_trained, "freeze_mm_modules and lora_target_modules")
