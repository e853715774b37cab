"""Finds the least costly keys that make a recipe fit, once no layout of it does."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from trainer_core.errors import UserError
from trainer_core.estimate.planner import Estimate, Planner
from trainer_core.recipe.schema import Recipe

_EIGHT_BITS = {"optimizer.name": "adamw_8bit"}
_LORA = {"model.lora": True}


@dataclass(frozen=True)
class Saving:
    keys: dict[str, Any]
    """Unlike the settings in `estimate`, these change the trained model."""
    estimate: Estimate


def cheapest_saving(recipe: Recipe, planner: Planner, best: Estimate | None) -> Saving | None:
    """`best` is the planner's recommendation. If that updates on the CPU, 8-bit AdamW may be a faster way to fit."""
    if best is None:
        return _first_that_fits(recipe, planner, _by_cost(recipe))
    if not (best.offloads_optimizer and _has_adamw(recipe)) or planner.fits(planner.as_written()):
        return None
    found = _first_that_fits(recipe, planner, [_EIGHT_BITS])
    return found if found and not found.estimate.offloads_optimizer else None


def _has_adamw(recipe: Recipe) -> bool:
    return recipe.optimizer.name.lower() in ("adam", "adamw")


def _first_that_fits(recipe: Recipe, planner: Planner, choices: Iterable[dict[str, Any]]) -> Saving | None:
    for keys in choices:
        try:
            estimate = planner.for_recipe(_with(recipe, keys)).recommended()
        except UserError:  # the task or the model does not take these keys
            continue
        if estimate is not None:
            return Saving(keys, estimate)
    return None


def _by_cost(recipe: Recipe) -> Iterator[dict[str, Any]]:
    """Yields sets of keys, first those that change least what the run learns."""
    model, eight_bits = recipe.model, _EIGHT_BITS if _has_adamw(recipe) else {}
    if eight_bits:
        yield eight_bits
    if model.path is None:
        return
    adapters = _LORA if model.lora is None else {}
    four_bits: dict[str, Any] = {} if model.quantize else {"model.quantize": "nf4"}
    four_bits |= {} if model.quantize_experts else {"model.quantize_experts": True}
    for first, more in (({}, adapters), (adapters, four_bits)):
        if more:
            yield first | more
            if eight_bits:
                yield first | more | eight_bits


def _with(recipe: Recipe, keys: dict[str, Any]) -> Recipe:
    for key, value in keys.items():
        name, _, inner = key.partition(".")
        section = getattr(recipe, name)
        valid = getattr(type(section).model_validate(section.model_dump() | {inner: value}), inner)
        recipe = recipe.model_copy(update={name: section.model_copy(update={inner: valid})})
    return recipe
