"""Shows recipes as flat keys and values, and finds where they differ."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from trainer_core.errors import UserError
from trainer_core.recipe.changes import flattened
from trainer_core.recipe.secrets import without_secrets
from trainer_core.recipe.yaml_files import MOST_BYTES, load_yaml
from trainer_core.stores import StorePath

NOT_SET = "not set"


def stored_recipe(folder: StorePath) -> dict[str, Any]:
    """Returns the recipe of the run's latest launch, by dotted key."""
    path = folder / "recipe.yaml"
    try:
        return dict(
            flattened(without_secrets(load_yaml(bytes(path.read_range(0, min(path.size(), MOST_BYTES))), str(path))))
        )
    except FileNotFoundError:
        return {}
    except (yaml.YAMLError, AttributeError):
        raise UserError(f"{path} is not a valid recipe; restore it, or move it out of the run folder") from None


def compared(recipes: Sequence[Mapping[str, Any]]) -> dict[str, list[list[str]]]:
    """Returns table rows for the keys that differ, and for those that are shared. Keys that no run sets are omitted."""
    keys = dict.fromkeys(key for recipe in recipes for key in recipe if key != "run_dir")
    rows = {key: [as_text(recipe.get(key)) for recipe in recipes] for key in keys}
    return {
        "differences": [[key, *values] for key, values in rows.items() if len(set(values)) > 1],
        "shared": [[key, values[0]] for key, values in rows.items() if len(set(values)) == 1 and values[0] != NOT_SET],
    }


def as_text(value: Any) -> str:
    """Writes a value on one line as it would be typed in a recipe, without its nulls."""
    if _is_unset(value := _without_nulls(value)):
        return NOT_SET
    if isinstance(value, str):
        return value
    in_list = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf)
    return in_list.strip()[1:-1]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: inner for key, one in value.items() if not _is_unset(inner := _without_nulls(one))}
    return [_without_nulls(one) for one in value] if isinstance(value, list) else value


def _is_unset(value: Any) -> bool:
    return value in (None, [], {})
