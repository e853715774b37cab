"""An adapter and its base: whether these are the weights that it was trained on, and whether peft would rebuild it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from trainer_core.errors import Problem, UserError
from trainer_core.models import generation
from trainer_core.models.adapter_files import ADAPTER_CONFIG, BASE_WEIGHTS, StoredAdapter
from trainer_core.models.config import changes_in, published_config, read_json
from trainer_core.models.location import is_at_hand, is_mistral_folder, model_folder
from trainer_core.models.weights.pretrained import weights_digest
from trainer_core.recipe.model import Model
from trainer_core.stores.addresses import is_address

# A served model computes the same whatever these are.
_ONLY_IN_TRAINING = re.compile(r"dropout|pdrop|layerdrop|jitter|initializer_|use_cache|_loss_coef|output_router_logits")


def other_base(section: Model) -> Iterator[Problem]:
    """On other weights of the same shapes, an adapter loads without a word and is worth nothing."""
    if section.lora is None or section.lora.adapter is None:
        return
    start = StoredAdapter(section)
    name, revision = start.config.get("base_model_name_or_path"), start.config.get("revision")
    trained_on = f"{name} at {revision}" if revision else name
    if (expected := _digest_of_base(start, name, revision)) is not None:
        if expected != weights_digest(section):
            message = f"these are not the weights that the adapter in {start.folder} was trained on ({trained_on})"
            yield Problem(f"{message}; name those, or remove model.lora.adapter", "model.path")
    elif name and _last_part(name) != _last_part(str(section.path)):
        message = f"the adapter in {start.folder} was trained on {trained_on}, which is not here to compare with"
        fix = f"name that, or if this is a copy of it, set base_model_name_or_path in its {ADAPTER_CONFIG} to this"
        yield Problem(f"{message}; {fix}", "model.path")


def _digest_of_base(start: StoredAdapter, name: str | None, revision: str | None) -> str | None:
    """peft's own adapters have only their base's name, and a base is not downloaded just to be compared."""
    if (start.folder / BASE_WEIGHTS).is_file():
        return read_json(start.folder / BASE_WEIGHTS, "model.lora.adapter").get("digest")
    if name and is_at_hand(name, revision):
        with suppress(UserError):
            return weights_digest(Model(path=name, revision=revision))
    return None


def _last_part(name: str) -> str:
    """Mirrors and local copies keep it. In the hub's cache, it comes before the commit."""
    cached = re.search(r"models--[^/]+--([^/]+)/snapshots/", name)
    return (cached[1] if cached else PurePosixPath(name).name).lower()


def lost_under_peft(assets: Path, section: Model, is_quantized: bool) -> list[str]:
    """Why the adapter that has these files beside it would not behave as trained on the base that peft builds."""
    if not (assets / ADAPTER_CONFIG).is_file():
        return []
    name = json.loads((assets / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    if is_address(name) or is_mistral_folder(model_folder(section, str(section.path))):
        return ["peft cannot open its base"]
    reasons, published = [], published_config(section)
    if is_quantized and not published.get("quantization_config"):
        reasons.append("its base was quantised")
    writes = (assets / generation.FILE).is_file()
    changed = _leaves(changes_in(section, assets / "config.json")) if (assets / "config.json").is_file() else ()
    idle = ("pad_token_id", "eos_token_id") if writes else ()  # generation has its own
    if keys := [key for key in changed if key not in idle and not _ONLY_IN_TRAINING.search(key)]:
        reasons.append(f"its base's config was changed ({', '.join(sorted(set(keys)))})")
    if writes and set(generation.stops_in(assets)) - set(generation.stops_of_base(section, published)):
        reasons.append("its answers end with a token at which its base does not stop")
    return reasons


def _leaves(changes: dict[str, Any]) -> Iterator[str]:
    for key, value in changes.items():
        if key.endswith("_config") and isinstance(value, dict):
            yield from _leaves(value)
        else:
            yield "num_labels" if key in ("id2label", "label2id") else key
