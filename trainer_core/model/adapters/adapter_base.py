"""Finds what a trained model would lose if peft loaded its adapter on the published base model."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer_core.model import generation_config
from trainer_core.model.adapters.adapter_files import ADAPTER_CONFIG
from trainer_core.model.config import changes_in, published_config
from trainer_core.model.location import is_mistral_folder, model_folder
from trainer_core.recipe.model import Model
from trainer_core.stores import is_url

# Config keys that have no effect on inference.
_ONLY_IN_TRAINING = re.compile(r"dropout|pdrop|layerdrop|jitter|initializer_|use_cache|_loss_coef|output_router_logits")


def lost_under_peft(assets: Path, section: Model, is_quantized: bool) -> list[str]:
    """Returns the reasons why the adapter whose config files are in `assets` would not behave as trained under peft."""
    if not (assets / ADAPTER_CONFIG).is_file():
        return []
    name = json.loads((assets / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    if is_url(name) or is_mistral_folder(model_folder(section, str(section.path))):
        return ["peft cannot open its base"]
    reasons, published = [], published_config(section)
    if is_quantized and not published.get("quantization_config"):
        reasons.append("its base was quantised")
    writes = (assets / generation_config.FILE).is_file()
    changed = _leaves(changes_in(section, assets / "config.json")) if (assets / "config.json").is_file() else ()
    idle = ("pad_token_id", "eos_token_id") if writes else ()  # the generation config overrides these
    if keys := [key for key in changed if key not in idle and not _ONLY_IN_TRAINING.search(key)]:
        reasons.append(f"its base's config was changed ({', '.join(sorted(set(keys)))})")
    if writes and set(generation_config.stops_in(assets)) - set(generation_config.stops_of_base(section, published)):
        reasons.append("its answers end with a token at which its base does not stop")
    return reasons


def _leaves(changes: dict[str, Any]) -> Iterator[str]:
    for key, value in changes.items():
        if key.endswith("_config") and isinstance(value, dict):
            yield from _leaves(value)
        else:
            yield "num_labels" if key in ("id2label", "label2id") else key
