"""Open keys are the keys whose default depends on the run. A resumed run keeps the values that it started with."""

from collections.abc import Iterator, Mapping
from typing import Any

from trainer_core.recipe.options import Options
from trainer_core.recipe.schema import Recipe


def sections_of(recipe: Recipe, task_options: type[Options]) -> dict[str, type[Options]]:
    sections = {name: type(section) for name, section in recipe if isinstance(section, Options)}
    return sections | {f"tasks.{recipe.task}": task_options}


def open_keys(recipe: Recipe, task_options: type[Options]) -> Iterator[str]:
    for name, section in sections_of(recipe, task_options).items():
        yield from (key if "." in key else f"{name}.{key}" for key in section.open_keys)


def section_in(stored: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """Return a section, such as `optimizer` or `tasks.NAME`, of a recipe that is stored as plain values."""
    for part in name.split(".", 1):
        stored = stored.get(part) or {}
    return stored


def is_left_out(recipe: Recipe, key: str) -> bool:
    section, _, name = key.rpartition(".")
    if section.startswith("tasks."):
        return name not in (recipe.tasks.get(recipe.task) or {})
    return name not in getattr(recipe, section).model_fields_set


def filled(recipe: Recipe, values: Mapping[str, Any], reason: str) -> Recipe:
    """Return the recipe with these open keys set. The run prints them at its start, with the `reason`."""
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        if section.startswith("tasks."):
            options = (recipe.tasks.get(recipe.task) or {}) | {name: value}
            recipe = recipe.model_copy(update={"tasks": recipe.tasks | {recipe.task: options}})
        else:
            recipe = recipe.model_copy(update={section: getattr(recipe, section).model_copy(update={name: value})})
    if values:
        recipe._filled = recipe._filled | {reason: dict(values)}
    return recipe


def filled_keys(recipe: Recipe) -> Mapping[str, Mapping[str, Any]]:
    """The keys and values that `filled` has set, grouped by reason."""
    return recipe._filled
