"""Brings what earlier releases stored up to the present formats, in memory. Needs no torch."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from indexed_data.digests import digest_of
from trainer_core.recipe.changes import deciding_keys, ending_of
from trainer_core.recipe.schema import Recipe
from trainer_core.run.history import History, Period, RollBack
from trainer_core.run.phases import naming_validation, steps_before
from trainer_core.run.plan import Plan


def migrate_manifest(stored: dict[str, Any], version: int) -> None:
    """From version 1 or 2, whose history is taken to be one recipe. The run's `run.json` may know more."""
    recipe, progress = _recipe(stored["recipe"]), stored["progress"]
    recipe["train"]["precision"] = stored["layout"]["precision"]
    if version == 1:
        stored["plan"]["strides"] = [one | {"seq_len": recipe["data"]["seq_len"]} for one in stored["plan"]["strides"]]
    progress["idle_steps"] = None if progress["updates"] else 0
    progress |= {"valid_step": progress["best_step"], "valid_loss": progress["best_loss"]}
    periods = _periods(recipe, Plan.from_json(stored["plan"]), range(progress["step"]), "start")
    stored["history"] = History(tuple(periods)).to_json()


def migrate_state(state: dict[str, Any], folder: Path, newest: tuple[dict[str, Any], Plan, int] | None) -> None:
    """From version 1 of `run.json`, given the recipe, plan and step of the run's newest checkpoint."""
    periods, launches = list[Period](), state["launches"]
    recipes = [_launch_recipe(folder / "logs" / f"launch-{number}.yaml") for number in range(1, len(launches) + 1)]
    for launch, recipe in zip(launches, recipes, strict=True):
        launch["micro_batch"] = recipe and recipe["train"]["micro_batch"]
    went_back, state["went_back"] = state.get("went_back"), None
    if newest is not None:
        last, plan, step = newest
        legs = _legs([launch["step"] for launch in launches], recipes, last, step)
        for (after, recipe), (until, _) in pairwise([*legs, (step, last)]):
            cause = "change" if periods else "branch" if state["origin"] else "start"
            periods += _periods(recipe, plan, range(after, until), cause)
        for launch in (launch for launch in launches if _return_to(launch["step"], last) == went_back):
            state["went_back"] = {"to": launch["step"], "count": 1}
        state.setdefault("model_step", step if state["finished"] else None)
        # A launch that only changed these wrote no checkpoint.
        ending = Recipe.model_validate(_launch_recipe(folder / "recipe.yaml") or last)
        state["ending"] = ending_of(ending) | {"precision": state.get("precision", "fp32")}
    state |= History(tuple(periods), tuple(RollBack(**one) for one in state.get("roll_backs", ()))).to_json()


def _recipe(stored: dict[str, Any]) -> dict[str, Any]:
    stored["data"].setdefault("row_version", 1)
    stored["data"].setdefault("bos", False)
    stored["model"].setdefault("build_version", 1)
    return stored


def _launch_recipe(file: Path) -> dict[str, Any] | None:
    try:
        stored = _recipe(yaml.safe_load(file.read_bytes()))
        Recipe.model_validate(stored)
    except (OSError, yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return stored


def _legs(
    starts: Sequence[int], recipes: Sequence[dict[str, Any] | None], last: dict[str, Any], step: int
) -> list[tuple[int, dict[str, Any]]]:
    """Each recipe with the steps before it. A launch's steps stand up to the first that a later launch took again."""
    legs: list[tuple[int, dict[str, Any]]] = []
    for after, recipe in zip(reversed(starts), reversed(recipes), strict=True):
        if after >= (legs[0][0] if legs else step):
            continue
        if legs and recipe and deciding_keys(recipe) != deciding_keys(legs[0][1]):
            legs.insert(0, (after, recipe))
        else:
            legs[:1] = [(after, legs[0][1] if legs else last)]
    return legs or [(0, last)]


def _periods(stored: dict[str, Any], plan: Plan, done: range, cause: Any) -> Iterator[Period]:
    """Of the steps after each of those, which had one recipe."""
    recipe = Recipe.model_validate(stored)
    begins = [0, *(steps_before(recipe, place, plan) for place in range(len(recipe.phases)))]
    for after in sorted({done.start, *(step for step in begins if step in done)}):
        phase = sum(step <= after for step in begins) - 1
        last_step = min([done.stop, *(step for step in begins if step > after)])
        yield Period(
            after=after,
            cause=cause if after == done.start else "phase",
            recipe=stored,
            phase=phase,
            data=plan.segment_of(plan.rows_of(last_step).stop - 1).data,
            alike_since=begins[phase],
            compared_since=begins[naming_validation(recipe, phase)],
        )


def _return_to(step: int, recipe: Mapping[str, Any]) -> str:
    """The digest by which version 1 knew a return."""
    tried = ("skip_steps", "spikes", "global_batch", "z_loss", "balance_loss")
    train = {key: value for key, value in recipe["train"].items() if key in tried}
    chosen = [recipe.get(key) for key in ("seed", "optimizer", "schedule", "phases")]
    return digest_of(f"step-{step:08d}", recipe["data"]["train"], train, chosen)
