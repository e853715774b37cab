"""What a run folder stores of a recipe, and which differences a continued run refuses."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from indexed_data.splits import parse_split
from trainer_core.errors import Problem
from trainer_core.recipe.layers import LENGTH_KEYS
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.secrets import without_secrets

# These change speed, memory or what is recorded, never the weights. The length has a check of its own.
_FREE_KEYS = (
    *(
        "env",
        "device",
        "run_dir",
        "backends",
        "observers",
        "log",
        "checkpoint",
        "eval.every",
        "eval.patience",
        "eval.at_start",
        "eval.generate",
        "eval.benchmarks",
        "eval.benchmark_every",
    ),
    *("model.load_at_once", "model.activation_checkpointing"),
    *("train.micro_batch", "train.compile", "train.exact", "train.max_bad_steps", "train.hang_timeout"),
    *(f"train.{key}" for key in LENGTH_KEYS),
)


def stored_form(recipe: Recipe) -> dict[str, Any]:
    """The recipe with every default filled in and no secrets."""
    return dict(without_secrets(recipe.model_dump(mode="json")))


def covers(keys: Iterable[str], key: str) -> bool:
    return any(key == named or key.startswith(f"{named}.") for named in keys)


def refused_changes(
    stored: Mapping[str, Any], recipe: Recipe, allowed: Iterable[str], task_options: Callable[[Recipe], dict[str, Any]]
) -> Iterator[Problem]:
    def by_key(one: Recipe) -> dict[str, Any]:
        return dict(flattened(stored_form(one) | without_secrets({"tasks": {one.task: task_options(one)}})))

    # Validated again, so that keys added since the run began take their defaults.
    before, now = by_key(Recipe.model_validate(stored)), by_key(recipe)
    if parse_split(before["data.split"]) == parse_split(now["data.split"]):
        before["data.split"] = now["data.split"]
    if before["data.pack"] and now["data.pack"]:  # `auto` or true; the rows themselves are checked
        before["data.pack"] = now["data.pack"]
    if before["model.revision"] is None:  # the commit's weights and data are checked
        del now["model.revision"]
    fixed = ["train.micro_batch"] * (before["train.exact"] and now["train.exact"])
    for key in sorted(before.keys() | now.keys()):
        if before.get(key) != now.get(key) and not covers((*set(_FREE_KEYS).difference(fixed), *allowed), key):
            yield Problem(
                f"the run in {recipe.run_dir} has {before.get(key)}, not {now.get(key)}; "
                f"change it back, pass --allow-change {key}, or start again with --fresh",
                key,
            )


def deciding_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    """All that an exact run's bits rest on."""
    also = ("train.exact", "train.micro_batch", *(f"train.{key}" for key in LENGTH_KEYS))
    return {key: value for key, value in flattened(stored) if key in also or not covers(_FREE_KEYS, key)}


def flattened(values: Mapping[str, Any], under: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{under}{key}.")
        else:
            yield under + key, value
