"""What a run folder stores of a recipe, and which differences a continued run refuses."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trainer_core.errors import Problem
from trainer_core.recipe.layers import LENGTH_KEYS
from trainer_core.recipe.schema import Recipe

# These change speed, memory or what is recorded, never the weights. The length has a check of its own.
_FREE_KEYS = (
    *("env", "device", "run_dir", "backends", "observers", "log", "checkpoint", "eval.every", "eval.at_start"),
    *("model.load_at_once", "model.activation_checkpointing"),
    *("train.micro_batch", "train.compile", "train.max_bad_steps", "train.hang_timeout"),
    *(f"train.{key}" for key in LENGTH_KEYS),
)
_SECRET_KEY = re.compile(r"^(key|token)$|(api|access|auth|secret|wandb|hf|hub)_?(key|token)$|secret$|password$", re.I)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")


def stored_form(recipe: Recipe) -> dict[str, Any]:
    """The recipe with every default filled in and no secrets."""
    return dict(_without_secrets(recipe.model_dump(mode="json")))


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items() if not _SECRET_KEY.search(key)}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return _URL_LOGIN.sub("", value) if isinstance(value, str) else value


def text_without_secrets(text: str) -> str:
    """For a message from another program, which may quote an address with its login, or a key from the environment."""
    for name, value in os.environ.items():
        if len(value) >= 8 and (_SECRET_KEY.search(name) or name.endswith("_TOKEN")):
            text = text.replace(value, f"${name}")
    return _URL_LOGIN.sub("", text)


def covers(keys: Iterable[str], key: str) -> bool:
    return any(key == named or key.startswith(f"{named}.") for named in keys)


def refused_changes(stored: Mapping[str, Any], recipe: Recipe, allowed: Iterable[str]) -> Iterator[Problem]:
    # Validated again, so that keys added since the run began take their defaults.
    before = dict(flattened(stored_form(Recipe.model_validate(stored))))
    now = dict(flattened(stored_form(recipe)))
    for key in sorted(before.keys() | now.keys()):
        if before.get(key) != now.get(key) and not covers((*_FREE_KEYS, *allowed), key):
            yield Problem(
                f"the run in {recipe.run_dir} has {before.get(key)}, not {now.get(key)}; "
                f"change it back, pass --allow-change {key}, or start again with --fresh",
                key,
            )


def flattened(values: Mapping[str, Any], under: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{under}{key}.")
        else:
            yield under + key, value
