"""Reads and writes `generation_config.json`, which lists the tokens at which a trained model stops generating."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainer_core.errors import Problem, UserError
from trainer_core.model.location import adapter_folder, model_folder
from trainer_core.recipe.model import Model

FILE = "generation_config.json"


def generation_settings(section: Model, config: Any, stops: Iterable[int]) -> dict[str, Any]:
    """Returns the `generation_config.json` that the run started from, with `stops` added to its stop tokens."""
    folders = [adapter_folder(section), section.path and model_folder(section, section.path)]
    text = config.get_text_config()
    own = {key: getattr(text, key, None) for key in ("bos_token_id", "pad_token_id", "eos_token_id")}
    file = next((Path(folder, FILE) for folder in folders if folder and Path(folder, FILE).is_file()), None)
    try:
        settings = dict(json.loads(file.read_bytes())) if file else {k: v for k, v in own.items() if v is not None}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(Problem(f"cannot read {file}: {error}; copy the model again", "model.path")) from None
    asked = own["eos_token_id"] if "eos_token_id" in section.config or "eos_token" in section.special_tokens else None
    ends = [*_listed(settings.get("eos_token_id")), *_listed(asked), *stops]
    return settings | {"eos_token_id": list(dict.fromkeys(ends))}


def save_generation_settings(section: Model, config: Any, stops: Iterable[int], folder: Path) -> None:
    settings = generation_settings(section, config, stops)
    if len(ends := settings["eos_token_id"]) < 2:
        settings["eos_token_id"] = next(iter(ends), None)
    (folder / FILE).write_text(json.dumps(settings, indent=2) + "\n")


def stops_in(folder: Path) -> list[int]:
    return _listed(json.loads((folder / FILE).read_bytes()).get("eos_token_id"))


def stops_of_base(section: Model, published: dict[str, Any]) -> list[int]:
    """Returns the stop tokens that transformers uses for the model at `model.path`, whose config is `published`."""
    if ((folder := model_folder(section, str(section.path))) / FILE).is_file():
        return stops_in(folder)
    return _listed(published.get("eos_token_id", (published.get("text_config") or {}).get("eos_token_id")))


def _listed(ids: Any) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
