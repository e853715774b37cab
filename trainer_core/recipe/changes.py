"""What a run folder stores of a recipe, and which changes a resumed run refuses."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from indexed_data.splits import parse_split
from trainer_core.errors import Problem
from trainer_core.recipe.layers import LENGTH_KEYS
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.secrets import without_secrets

PluginOptions = Callable[[Recipe], dict[str, Any]]
LENGTHS = tuple(f"train.{key}" for key in LENGTH_KEYS)
# These change speed, memory or what is recorded, never the weights. So does train.micro_batch, unless the run is exact.
_FREE_KEYS = (
    *("env", "device", "run_dir", "backends", "observers", "log", "checkpoint"),
    *("eval.every", "eval.patience", "eval.at_start", "eval.generate", "eval.benchmarks", "eval.benchmark_every"),
    *("model.load_at_once", "model.activation_checkpointing", "model.offload_activations"),
    *("train.compile", "train.cuda_graphs", "train.max_bad_steps", "train.hang_timeout"),
)


def stored_form(recipe: Recipe) -> dict[str, Any]:
    """The recipe with every default filled in and no secrets."""
    return dict(without_secrets(recipe.model_dump(mode="json")))


def covers(keys: Iterable[str], key: str) -> bool:
    return any(key == named or key.startswith(f"{named}.") for named in keys)


def changed_keys(
    stored: Mapping[str, Any], recipe: Recipe, plugin_options: PluginOptions
) -> dict[str, tuple[Any, Any]]:
    """The keys that change the training, each with its stored value and the recipe's."""

    def by_key(one: Recipe) -> dict[str, Any]:
        return dict(flattened(stored_form(one) | without_secrets(plugin_options(one))))

    # Validated again, so that keys added since the run began take their defaults.
    before, now = by_key(Recipe.model_validate(stored)), by_key(recipe)
    if parse_split(before["data.split"]) == parse_split(now["data.split"]):
        before["data.split"] = now["data.split"]
    if before["data.pack"] and now["data.pack"]:  # `auto` or true; the rows themselves are checked
        before["data.pack"] = now["data.pack"]
    if before["model.revision"] is None:  # the commit's weights and data are checked
        del now["model.revision"]
    free = _FREE_KEYS if before["train.exact"] else (*_FREE_KEYS, "train.micro_batch")
    return {
        key: (before.get(key), now.get(key))
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key) and not covers(free, key)
    }


def refused_changes(
    stored: Mapping[str, Any], recipe: Recipe, allowed: Iterable[str], plugin_options: PluginOptions
) -> Iterator[Problem]:
    unguarded = [*allowed, *LENGTHS, "train.exact", *(() if recipe.train.exact else ["train.micro_batch"])]
    for key, (before, now) in changed_keys(stored, recipe, plugin_options).items():
        if not covers(unguarded, key):
            yield Problem(
                f"the run in {recipe.run_dir} has {before}, not {now}; "
                f"change it back, pass --allow-change {key}, or start again with --fresh",
                key,
            )


def as_it_was(stored: Mapping[str, Any], recipe: Recipe, plugin_options: PluginOptions) -> Recipe:
    """Return the recipe with the stored values of the keys that affect training. It keeps its own `model.path` and
    `model.revision`, since the starting model may have moved."""
    changed = [
        key for key in changed_keys(stored, recipe, plugin_options) if key not in ("model.path", "model.revision")
    ]

    def has_changed(key: str) -> bool:
        return any(covers([key], one) for one in changed)

    def restored(now: Any, then: Any, under: str) -> Any:
        if not (isinstance(now, dict) and isinstance(then, dict)):
            return then
        kept = {name: value for name, value in now.items() if not has_changed(under + name)}
        others = (name for name in then if has_changed(under + name))
        return kept | {name: restored(now.get(name), then[name], f"{under}{name}.") for name in others}

    if not changed:
        return recipe
    then = Recipe.model_validate(stored).model_dump(mode="json")
    return Recipe.model_validate(restored(recipe.model_dump(mode="json"), then, ""))


def deciding_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The keys, with their values, on which the bits of an exact run depend."""
    return {key: value for key, value in flattened(stored) if not covers(_FREE_KEYS, key)}


def ending_of(recipe: Recipe) -> dict[str, Any]:
    """The keys that affect a run's finished model without affecting its training."""
    return {"patience": recipe.eval.patience, **recipe.checkpoint.model_dump(include={"ship", "precision", "merge"})}


def flattened(values: Mapping[str, Any], under: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{under}{key}.")
        else:
            yield under + key, value
