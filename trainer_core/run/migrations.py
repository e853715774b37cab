"""Brings what earlier releases stored up to the present formats, in memory. Needs no torch.

No other module knows an earlier format of a run. Two recipe keys of those releases selected earlier behaviour:
`model.build_version` becomes ordinary keys, and `data.row_version` becomes marks on the run's periods.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import yaml

from indexed_data.digests import digest_of
from trainer_core.errors import UserError
from trainer_core.recipe.changes import deciding_keys, ending_of
from trainer_core.recipe.schema import Recipe
from trainer_core.run.history import History, Period, RollBack
from trainer_core.run.phases import naming_validation, steps_before
from trainer_core.run.plan import Plan, PlannedSegment
from trainer_core.stores import StorePath

_LAST_ROW_VERSION = 4  # its rows are the present ones
_LAST_BUILD_VERSION = 3  # its models are the present ones
_TASKS_ON_EXAMPLES = ("sft", "reward", "dpo", "kto", "grpo")
_ADAPTER_WEIGHT = ".lora_A.default.weight"


def migrate_recipe(values: dict[str, Any]) -> None:
    """Updates, in place, a recipe that an earlier release wrote, or a copy of one. Other recipes are unchanged."""
    data, model = values.get("data"), values.get("model")
    if isinstance(data, dict) and data.pop("row_version", None) in range(1, _LAST_ROW_VERSION):
        data.pop("bos", None)
        if values.get("task") == "pretrain":
            data["bos"] = False
        for section in (data, *(phase.get("data") or {} for phase in values.get("phases") or ())):
            if re.fullmatch(r"[\d.]+", str(section.get("split"))):  # a split with one share held nothing out
                section["split"] = "100"
    if isinstance(model, dict) and model.pop("build_version", None) in range(1, _LAST_BUILD_VERSION):
        values["optimizer"] = {"split_fused": False} | (values.get("optimizer") or {})
        _keep_experts_unquantized(values)


def migrate_manifest(stored: dict[str, Any], version: int) -> None:
    """Versions 1 and 2 have no history, which is taken to be one recipe. The run's `run.json` may know more."""
    recipe, plan, progress = stored["recipe"], stored["plan"], stored["progress"]
    for one in (stored, *stored.get("history", {}).get("periods", ())):
        _keep_experts_unquantized(one.get("recipe", {}))
        _keep_smolvlm_unpacked(one.get("recipe", {}), stored["tensors"])
    if version >= 4:
        return
    for segment in plan["segments"]:
        segment |= {"description": segment.pop("makeup", None), "continues": segment.pop("has_cursor", False)}
    members = [member for one in plan["segments"] for member in _members(one["description"])]
    examples = [member for member in members if "settings" in member]
    for member in examples:
        _pop_row_format(member["settings"])
        if member["settings"].pop("row_version", _LAST_ROW_VERSION) < _LAST_ROW_VERSION:
            member["older_encoding"] = True
    bos = None if examples or recipe["task"] in _TASKS_ON_EXAMPLES else False
    targets = _adapted_layers(stored["tensors"])
    if version >= 3:
        _migrate_stored_recipe(recipe, bos, targets)
        _migrate_periods(stored["history"]["periods"], bos, targets)
        return
    marks = _migrate_stored_recipe(_with_first_versions(recipe), bos, targets)
    recipe["train"]["precision"] = stored["layout"]["precision"]
    if version == 1:
        plan["strides"] = [one | {"seq_len": recipe["data"]["seq_len"]} for one in plan["strides"]]
    if "teacher" in (stored.get("base") or {}):
        stored["base"]["companions"] = {"teacher": stored["base"].pop("teacher")}
    progress["idle_steps"] = None if progress["updates"] else 0
    progress |= {"valid_step": progress["best_step"], "valid_loss": progress["best_loss"]}
    periods = _periods(recipe, Plan.from_json(plan), range(progress["step"]), "start", marks)
    stored["history"] = History(tuple(periods)).to_json()


def migrate_state(state: dict[str, Any], folder: StorePath, newest: Any) -> None:
    """Updates an older `run.json` in place. `newest` is the manifest of the run's newest checkpoint, if any."""
    bos = newest and newest.recipe["data"].get("bos")
    targets = _adapted_layers(newest.tensors if newest else ())
    if state["version"] >= 2:
        _migrate_periods(state["periods"], bos, targets)
        for period in state["periods"]:
            _keep_smolvlm_unpacked(period.get("recipe", {}), newest.tensors if newest else ())
        return

    def read(name: str) -> dict[str, Any] | None:
        recipe = _launch_recipe(folder / name, bos, targets)
        _keep_smolvlm_unpacked(recipe or {}, newest.tensors if newest else ())
        return recipe

    periods, launches = list[Period](), state["launches"]
    recipes = [read(f"logs/launch-{number}.yaml") for number in range(1, len(launches) + 1)]
    for launch, recipe in zip(launches, recipes, strict=True):
        launch["micro_batch"] = recipe and recipe["train"]["micro_batch"]
    went_back, state["went_back"] = state.get("went_back"), None
    if newest is not None:
        last, step = newest.recipe, newest.progress.step
        marks = {name: getattr(newest.period, name) for name in ("is_migrated", "older_encoding", "as_written")}
        legs = _legs([launch["step"] for launch in launches], recipes, last, step)
        for (after, recipe), (until, _) in pairwise([*legs, (step, last)]):
            cause = "change" if periods else "branch" if state["origin"] else "start"
            periods += _periods(recipe, newest.plan, range(after, until), cause, marks)
        for launch in (launch for launch in launches if _return_to(launch["step"], last) == went_back):
            state["went_back"] = {"to": launch["step"], "count": 1}
        state.setdefault("model_step", step if state["finished"] else None)
        # A launch that only changed these wrote no checkpoint.
        ending = Recipe.model_validate(read("recipe.yaml") or last)
        state["ending"] = ending_of(ending) | {"precision": state.get("precision", "fp32")}
    state |= History(tuple(periods), tuple(RollBack(**one) for one in state.get("roll_backs", ()))).to_json()


def migrate_reward_settings(
    stored: Mapping[str, Any],
) -> tuple[dict[str, Any], dict[str, Any], Callable[[Mapping[str, Any]], None]]:
    """Returns the settings and row format arguments that encode new rows as a reward model's training rows were.

    The third value is a check that raises for a row which can no longer be encoded in that way.
    """
    settings = dict(stored)
    row_format = settings.pop("row_format", None) or _pop_row_format(settings)
    row_version = settings.pop("row_version", _LAST_ROW_VERSION if "template_args" in settings else 1)
    is_older = row_version < _LAST_ROW_VERSION
    # Nothing is dropped in scoring. With `drop`, a long prompt loses its first tokens, whatever they are, as it did.
    settings["too_long"] = "drop" if is_older else "truncate"

    def check(row: Mapping[str, Any]) -> None:
        chats = {key: value for key, value in row.items() if isinstance(value, list) and value}
        turns = [turn for chat in chats.values() for turn in chat if isinstance(turn, Mapping)]
        last = chats.get("prompt", [None])[-1]
        if is_older and isinstance(last, Mapping) and last.get("role", last.get("from")) in ("assistant", "gpt"):
            what = "a prompt that ends with an assistant turn"
        elif row_version == 1 and any(turn.keys() & {"reasoning_content", "thinking", "reasoning"} for turn in turns):
            what = "reasoning"
        else:
            return
        raise UserError(
            f"the reward model was trained by an earlier release, which encoded {what} in another way, "
            "so this row cannot be scored as in its training; leave the row out, or train the model again"
        )

    return settings, row_format, check


def with_migrated_values(recipe: Recipe, period: Period) -> Recipe:
    """Returns the user's recipe for a migrated run, with the values that the migration replaced."""
    data, model, lora = recipe.data, recipe.model, recipe.model.lora
    if data.split == period.as_written.get("data.split"):
        data = data.model_copy(update={"split": "100"})
    stored_lora = period.recipe["model"]["lora"]
    if lora and stored_lora and lora.targets == period.as_written.get("model.lora.targets"):
        model = model.model_copy(update={"lora": lora.model_copy(update={"targets": stored_lora["targets"]})})
    return recipe.model_copy(update={"data": data, "model": model})


def with_present_rows(plan: Plan, data: str, description: Any) -> Plan:
    """The segments that read `data`, which now gives other tokens, count as having read the present rows.

    Sources of examples are left as they are, since their rows are found again by content.
    """

    def migrated(segment: PlannedSegment) -> PlannedSegment:
        has_examples = any("settings" in member for member in _members(segment.description))
        return replace(segment, description=description) if segment.data == data and not has_examples else segment

    return replace(plan, segments=tuple(map(migrated, plan.segments)))


def _members(description: Any) -> list[dict[str, Any]]:
    """The sources in a built-in sampler's description. A plugin's may be any JSON."""
    members = description.get("members", ()) if isinstance(description, dict) else ()
    return [member for member in members if isinstance(member, dict)]


def _pop_row_format(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings once held the keys of every row format. Returns those of pairs."""
    for key in ("row_check", "row_check_version"):
        settings.pop(key, None)
    return {
        "is_encoder_decoder": settings.pop("kind", None) == "encoder-decoder pair",
        "scores_last_token": settings.pop("scores_last_token", False),
        "unscored_end": settings.pop("unscored_end", None),
    }


def _keep_experts_unquantized(recipe: dict[str, Any]) -> None:
    """`model.quantize` once left fused experts as they were, and an adapter has learned to go with that base."""
    if recipe.get("model", {}).get("quantize"):
        recipe["model"].setdefault("quantize_experts", False)


def _keep_smolvlm_unpacked(recipe: dict[str, Any], tensors: Iterable[str]) -> None:
    """`data.pack: auto` once left SmolVLM's examples unpacked. Its language model is known by its tensors' names."""
    is_left_open = recipe.get("task") in ("sft", "distill") and recipe["data"].get("pack") == "auto"
    if is_left_open and any(name.startswith("model.text_model.") for name in tensors):
        recipe["data"]["pack"] = False


def _adapted_layers(tensors: Iterable[str]) -> list[str]:
    return [name.removesuffix(_ADAPTER_WEIGHT) for name in tensors if name.endswith(_ADAPTER_WEIGHT)]


def _with_first_versions(stored: dict[str, Any]) -> dict[str, Any]:
    stored["data"].setdefault("row_version", 1)
    stored["model"].setdefault("build_version", 1)
    return stored


def _migrate_stored_recipe(recipe: dict[str, Any], bos: bool | None, targets: list[str]) -> dict[str, Any]:
    """Migrates the recipe in place, and returns the fields that mark its periods as migrated.

    `targets` are the layers that have adapters in the checkpoint.
    """
    data, lora, split = recipe["data"], recipe["model"]["lora"], recipe["data"]["split"]
    is_older = data.get("row_version") in range(1, _LAST_ROW_VERSION)
    as_written = {}
    if recipe["model"].get("build_version") == 1 and lora and not lora.get("adapter") and targets:
        # That release's patterns matched no fused experts, and did match the vision and audio towers.
        as_written["model.lora.targets"] = lora["targets"]
        if lora["targets"] == ["all-linear"]:
            targets = [re.sub(r"\.\d+\.", ".*.", name, count=1) for name in targets]
        lora["targets"] = sorted(set(targets))
    migrate_recipe(recipe)
    if is_older:
        data["bos"] = bos
    if data["split"] != split:
        as_written["data.split"] = split
    return {"is_migrated": is_older, "older_encoding": is_older, "as_written": as_written}


def _migrate_periods(periods: list[dict[str, Any]], bos: bool | None, targets: list[str]) -> None:
    """A stored period lists only the fields in which it differs from the one before."""
    for period in periods:
        _keep_experts_unquantized(period.get("recipe", {}))
        if "row_version" in period.get("recipe", {}).get("data", ()):
            period |= _migrate_stored_recipe(period["recipe"], bos, targets)
        if held_out := period.get("held_out"):
            had_bos = held_out["data"].get("bos")
            migrate_recipe(held_out)  # which has a recipe's `data` section
            held_out["data"]["bos"] = had_bos


def _launch_recipe(file: StorePath, bos: bool | None, targets: list[str]) -> dict[str, Any] | None:
    try:
        stored = _with_first_versions(yaml.safe_load(file.read()))
        _migrate_stored_recipe(stored, bos, targets)
        Recipe.model_validate(stored)
    except (OSError, yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return stored


def _legs(
    starts: Sequence[int], recipes: Sequence[dict[str, Any] | None], last: dict[str, Any], step: int
) -> list[tuple[int, dict[str, Any]]]:
    """Returns each recipe with the step after which it applied. Steps that a later launch repeated belong to it."""
    legs: list[tuple[int, dict[str, Any]]] = []
    for after, recipe in zip(reversed(starts), reversed(recipes), strict=True):
        if after >= (legs[0][0] if legs else step):
            continue
        if legs and recipe and deciding_keys(recipe) != deciding_keys(legs[0][1]):
            legs.insert(0, (after, recipe))
        else:
            legs[:1] = [(after, legs[0][1] if legs else last)]
    return legs or [(0, last)]


def _periods(stored: dict[str, Any], plan: Plan, done: range, cause: Any, marks: dict[str, Any]) -> Iterator[Period]:
    """Yields the periods of the steps from `done.start + 1` to `done.stop`, which all had the recipe `stored`."""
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
            **marks,
        )


def _return_to(step: int, recipe: Mapping[str, Any]) -> str:
    """Returns the digest that version 1 stored to identify a manual roll-back."""
    tried = ("skip_steps", "spikes", "global_batch", "z_loss", "balance_loss")
    train = {key: value for key, value in recipe["train"].items() if key in tried}
    optimizer = {key: value for key, value in recipe["optimizer"].items() if key != "split_fused"}  # migrations add it
    chosen = [recipe.get("seed"), optimizer, recipe.get("schedule"), recipe.get("phases")]
    return digest_of(f"step-{step:08d}", recipe["data"]["train"], train, chosen)
