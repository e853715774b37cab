"""Fills in the keys that a recipe leaves out, from the run's earlier values or from its task and its data."""

from collections.abc import Callable, Collection, Iterator
from operator import methodcaller
from typing import Any

from trainer_core.errors import Problem, UserError
from trainer_core.plugins.datasets import Datasets
from trainer_core.plugins.registry import Registry
from trainer_core.plugins.task import Task, Weights
from trainer_core.recipe.changes import stored_form
from trainer_core.recipe.defaults import filled, is_left_out, open_keys, section_in, sections_of
from trainer_core.recipe.schema import Recipe, min_lr_fault
from trainer_core.run.start import Start

FEWEST_STEPS = 20
# These optimizers share a learning rate. SGD, Adafactor and Prodigy need one that is thousands of times larger.
_LIKE_ADAMW = ("adamw", "adam", "adamw_8bit", "muon", "torch.optim.adamw", "torch.optim.adam")
_IN_WORDS = {"fresh": "training from scratch", "tuned": "training all weights", "adapted": "training LoRA adapters"}


def reopened_keys(recipe: Recipe, registry: Registry, start: Start) -> Iterator[str]:
    """The keys left out whose stored values were chosen for another optimizer, kind of loss, or data."""
    if (stored := _earlier_recipe(recipe, start)) is None:
        return
    now, left_out = recipe.model_dump(mode="json"), _left_out(recipe, registry)
    # Validated again, so that keys added to a blend's sources since the run began take their defaults.
    has_other_data = stored_form(Recipe.model_validate(stored))["data"]["train"] != stored_form(recipe)["data"]["train"]
    if has_other_data and stored["data"]["prompt_template"] is None and "data.prompt_template" in left_out:
        yield "data.prompt_template"  # so that new prompts are written as the earlier ones were
    for name, section in sections_of(recipe, registry.find("tasks", recipe.task, "task").Options).items():
        if section.kind_key is None:
            continue
        default = section.model_fields[section.kind_key].default
        before, after = (section_in(values, name).get(section.kind_key, default) for values in (stored, now))
        if before != after:
            yield from (key for key in left_out if key.rpartition(".")[0] == name)


def with_stored(recipe: Recipe, registry: Registry, start: Start, allow_change: Collection[str] = ()) -> Recipe:
    """Fills in the values that the run has used so far, except for the keys in `allow_change`. Needs no torch."""
    recipe = start.inherited(recipe)
    if (stored := _earlier_recipe(recipe, start)) is None:
        return recipe
    values = {}
    for key in _left_out(recipe, registry):
        section, _, name = key.rpartition(".")
        if name in section_in(stored, section) and key not in allow_change:
            values[key] = section_in(stored, section)[name]
    return filled(recipe, values, "kept from the checkpoint")


def with_defaults(recipe: Recipe, registry: Registry, start: Start, allow_change: Collection[str] = ()) -> Recipe:
    """Fills in the task's defaults for the keys that are still left out. Call it after `with_stored`."""
    keys = _left_out(recipe, registry)
    if _earlier_recipe(recipe, start) is not None:
        keys = [key for key in keys if key in allow_change]
    if not keys:
        return recipe
    task, weights = registry.task(recipe), _weights(recipe, start)
    if "optimizer.lr" in keys and task.make_optimizer is None and recipe.optimizer.name.lower() not in _LIKE_ADAMW:
        message = (
            f"the default learning rates are for AdamW and Muon, and would not suit {recipe.optimizer.name}; set one"
        )
        raise UserError(Problem(message, "optimizer.lr"))
    for place, rule in enumerate(recipe.optimizer.groups if "optimizer.lr" in keys else ()):
        if rule.optimizer and rule.optimizer.lower() not in _LIKE_ADAMW and not isinstance(rule.lr, float):
            message = f"the default learning rates are for AdamW and Muon, and would not suit {rule.optimizer}; set one"
            raise UserError(Problem(message, f"optimizer.groups.{place}.lr"))
    defaults = task.defaults(weights)
    if closed := sorted(defaults.keys() - set(open_keys(recipe, task.Options))):
        message = f"{recipe.task} gives a default for {closed[0]}, which a continued run would not keep"
        raise UserError(Problem(f"{message}; a task's own keys belong in `open_keys` of its Options", "task"))
    values = {key: value for key, value in defaults.items() if key in keys}
    recipe = filled(recipe, values, f"defaults for {recipe.task}, {_IN_WORDS[weights]}")
    if fault := min_lr_fault(recipe):
        raise UserError(fault)
    return recipe


def with_enough_steps(
    recipe: Recipe,
    registry: Registry,
    start: Start,
    datasets: Datasets,
    open_data: Callable[[Task], Datasets] = methodcaller("datasets"),
) -> Recipe:
    """Turns packing off and lowers the batch size if the run would have few steps, unless the recipe sets those keys.

    Returns the same object if nothing changes.
    """
    if start.history.periods:
        return recipe
    train = recipe.train
    values: dict[str, Any] = {}

    def rows_in_run(data: Datasets) -> int:
        if train.tokens is not None:
            return -(-train.tokens // recipe.data.seq_len)
        return data.rows_in(train.epochs or 1)

    # A run of so many steps is long enough, but no step of it should hold an example twice.
    wanted = train.global_batch * (1 if train.steps else FEWEST_STEPS)
    rows = rows_in_run(datasets)
    if rows < wanted and datasets.is_packed and is_left_out(recipe, "data.pack"):
        values["data.pack"] = False
        rows = rows_in_run(open_data(registry.task(filled(recipe, values, ""))))
    if rows < wanted and not train.steps and is_left_out(recipe, "train.global_batch"):
        values["train.global_batch"] = max(1, rows // FEWEST_STEPS)
    return filled(recipe, values, "because there is little data")


def _left_out(recipe: Recipe, registry: Registry) -> list[str]:
    options = registry.find("tasks", recipe.task, "task").Options
    return [key for key in open_keys(recipe, options) if is_left_out(recipe, key)]


def _earlier_recipe(recipe: Recipe, start: Start) -> dict[str, Any] | None:
    """Returns the run's stored recipe, or that of a branch's origin if both do the same kind of training."""
    if start.manifest is None or not start.branching:
        return start.launched
    stored = start.manifest.recipe
    is_alike = stored["task"] == recipe.task and (stored["model"]["lora"] is None) == (recipe.model.lora is None)
    return stored if is_alike else None


def _weights(recipe: Recipe, start: Start) -> Weights:
    if recipe.model.lora is not None:
        return "adapted"
    return "fresh" if recipe.model.path is None and not start.branching else "tuned"
