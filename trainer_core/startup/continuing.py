"""What a launch inherits from a checkpoint, and what it may not change."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from indexed_data.splits import parse_split
from trainer_core.errors import Problem, UserError
from trainer_core.launch.job import Job
from trainer_core.optim.traits import Traits
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.changes import LENGTHS, changed_keys, covers
from trainer_core.recipe.optimizer import is_muon
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.history import HeldOut, Period
from trainer_core.run.plan import Plan, length_key
from trainer_core.run.schedule import Schedule
from trainer_core.run.start import Start
from trainer_core.startup.blueprint import Blueprint
from trainer_core.startup.course import Course
from trainer_core.startup.user_code import edited_in_training

_DECIDE_ALL_ROWS = ("task", "data", "phases", "model.tokenizer", "model.chat_template", "model.add_tokens")
_DECIDE_VALIDATION = ("data.valid", "eval.max_samples", "tasks")


def course_problems(job: Job, registry: Registry, course: Course, start: Start) -> Iterator[Problem]:
    """Yields the refused changes that show only once the data is open. `job` has the recipe for the next step."""
    key = length_key(job.recipe)
    if start.branching and course.plan.steps <= start.step:
        yield Problem(f"counts from the first run's start, and {start.step} steps are done; raise it", key)
    if start.launched is None:
        return
    recorded, period = start.history.launched_at(start.step), course.first.period
    if course.goes_on_with(recorded, period):
        return
    # The data may be the checkpoint's, or that of a later launch which had --allow-change and took no step.
    changed = _changed_data(course.before or recorded, period, job, registry)
    changed = changed and changed_since_launch(job, registry, course, start)
    if changed == "data.train":
        fix = "restore it, or pass --allow-change data.train to continue with the new data"
        if start.own and (edited := edited_in_training(start.own.environment.get("user_code", {}), job.code)):
            fix += f". The cause may be that {' and '.join(edited)} changed"
        yield Problem(f"the data is not what the run in {job.folder} was reading; {fix}", changed)
    elif changed:
        fix = "restore them, set data.valid to others, or pass --allow-change data.valid to use the current rows"
        yield Problem(f"the rows that the run in {job.folder} validates on have changed or gone; {fix}", changed)
    then, now = start.manifest.plan if start.manifest else Plan(), course.first.plan
    is_shorter = now.steps < then.steps and now.rows < then.rows
    has_other_length = not changed_keys(recorded.recipe, job.recipe, registry.plugin_options).keys().isdisjoint(LENGTHS)
    if is_shorter and has_other_length and not covers(job.allow_change, key):
        yield Problem(
            f"the run in {job.folder} has {then.steps} steps, not {now.steps}; use --stop-at to stop "
            f"early, or pass --allow-change {key} to shorten its schedule too",
            key,
        )


def changed_since_launch(job: Job, registry: Registry, course: Course, start: Start) -> str | None:
    """Returns `data.train` or `data.valid` if its rows differ from those of the period in which the run resumes."""
    recorded = start.history.launched_at(start.step)
    before = course.before if course.before and recorded in start.past else course.opener.migrated(recorded, Plan())[0]
    return _changed_data(before, course.first.period, job, registry)


def _changed_data(before: Period, now: Period, job: Job, registry: Registry) -> str | None:
    """`data.train` or `data.valid`, if its rows have changed and no key that may change accounts for that."""
    then, held = before.held_out, now.held_out
    if before.phase != now.phase or held is None or before.older_encoding:
        return None
    named = [*job.allow_change, *changed_keys(before.recipe, job.recipe, registry.plugin_options)]
    keys = {".".join(key.split(".")[:2]) for key in named}
    of_both = {key for key in keys - {"data.train", "data.valid"} if key == "model" or covers(_DECIDE_ALL_ROWS, key)}
    # Other held-out rows leave other rows to train on.
    only_held_out_moved = bool(now.sources) and _fingerprints(before) == _fingerprints(now)
    only_held_out_moved &= then is None or then.rows != held.rows
    has_other_rows = before.data != now.data and not only_held_out_moved
    if has_other_rows and not (of_both or keys & {"data.train", "seed"}):
        return "data.train"
    if then is None or then.rows is None or of_both or any(covers(_DECIDE_VALIDATION, key) for key in keys):
        return None
    if held.data["valid"] is None:  # they were cut from the training data, and may go with it
        return "data.valid" if then.digest != held.digest and not has_other_rows else None
    return "data.valid" if (then.digest, then.rows.get("valid")) != (held.digest, held.rows.get("valid")) else None


def _fingerprints(period: Period) -> list[str]:
    return [source["fingerprint"] for source in period.sources or ()]


def model_problems(blueprint: Blueprint, manifest: Manifest, allowed: Sequence[str] = ()) -> Iterator[Problem]:
    stored, wanted = manifest.weight_shapes(), blueprint.saved_shapes
    if problem := _changed_companion(blueprint, manifest, allowed) or _base_problem(blueprint.base, manifest):
        yield problem
        return
    if differing := sorted(name for name in wanted.keys() | stored.keys() if wanted.get(name) != stored.get(name)):
        name = differing[0]
        there, here = (list(found[name]) if name in found else "absent" for found in (stored, wanted))
        fix = "use that run's model and task options, or start again with --fresh"
        yield Problem(f"{name} is {there} in {manifest.folder} and {here} here; {fix}", "model")
    elif problem := _moved_label(blueprint, manifest):
        yield problem


def _moved_label(blueprint: Blueprint, manifest: Manifest) -> Problem | None:
    """A classifier's output may get a new name, but not the name that another output has learned."""
    now = getattr(getattr(blueprint.model, "config", None), "id2label", None) or {}
    if all(name == f"LABEL_{number}" for number, name in now.items()):  # as in any model that is no classifier
        return None
    try:
        stored = json.loads((manifest.assets / "config.json").read_bytes()).get("id2label", {})
    except (FileNotFoundError, ValueError):  # damage is reported with the checkpoint
        return None
    before = {name: int(number) for number, name in stored.items()}
    for number, name in now.items():
        if before.get(name, number) != number:
            cause = (
                f"the label {name!r} is output {before[name]} in {manifest.folder} and would be output {number} here"
            )
            return Problem(f"{cause}; list the labels so that each keeps its place", "tasks")
    return None


def _changed_companion(blueprint: Blueprint, manifest: Manifest, allowed: Sequence[str]) -> Problem | None:
    before = (manifest.base or {}).get("companions", {})
    for name, held in blueprint.pretrained.items():
        first, now, key = before.get(name, held.identity), held.identity, held.companion.key
        if first["weights"] == now["weights"]:
            continue
        if not held.companion.is_replaceable:
            message = f"these weights are not those of the {name} of {manifest.folder} ({first['path']} at that time)"
            fix = f"use those weights, with --allow-change {key} if they have moved; or start a new run from an export"
            return Problem(f"{message}; {fix}", key)
        if first["path"] == now["path"] and not covers(allowed, key):  # another path is a change of the recipe
            message = f"the weights in {now['path']} have changed since {manifest.folder} was saved"
            return Problem(f"{message}; put the old ones back, or launch with --allow-change {key}", key)
    return None


def _base_problem(now: Mapping[str, Any] | None, manifest: Manifest) -> Problem | None:
    """A checkpoint leaves out an adapter's base and a reference, so they must be found as they were."""
    before, now = manifest.base or {}, now or {}
    if "weights" not in now:
        return None
    if "weights" not in before or now["reference"] > before["reference"]:
        message = f"this recipe needs a frozen base or reference, which the run of {manifest.folder} did not have"
        fix = "write that checkpoint out with `trainer export --merge`, and start a new run with the export here"
        return Problem(f"{message}; {fix}", "model.path")
    if before["weights"] != now["weights"]:
        start = before["path"] or "newly initialised weights"
        message = f"these weights are not those that {manifest.folder} was trained from ({start} at that time)"
        fix = "set model.revision to their commit, or give their new location with --allow-change model.path"
        return Problem(f"{message}; {fix}", "model.path")
    if now["reference"] and before["adapter"] != now["adapter"]:
        message = f"this adapter is not the one that {manifest.folder} was trained from; set it to that adapter"
        return Problem(message, "model.lora.adapter")
    return None


def keeps_optimizer_state(
    job: Job, start: Start, trained: Collection[str], traits: Traits, notice: Callable[[str], None]
) -> bool:
    if (manifest := start.manifest) is None:
        return False
    before, now = manifest.recipe["optimizer"], job.recipe.optimizer.model_dump()
    if _state_kinds(before) == _state_kinds(now) and set(trained) <= set(manifest.trained):
        if traits.resumable and not (traits.has_group_state and manifest.optimizer_groups is None):
            return True
        lack = f"{manifest.folder} lacks state that {traits.name} keeps outside its `state`"
        if not start.branching and not covers(job.allow_change, "optimizer.name"):
            fix = "pass --allow-change optimizer.name to continue with its state reset"
            raise UserError(Problem(f"{lack}, so the run cannot continue as it was; {fix}", "optimizer.name"))
        notice(f"{lack}: all its state starts from zero")
        return False
    notice("the optimizer or the set of trainable weights has changed, so the optimizer's state starts from zero")
    return False


def _state_kinds(section: Mapping[str, Any]) -> list[Any]:
    """Returns the settings that decide each parameter's optimizer state.

    A group without an optimizer still counts, because it takes parameters from the groups after it.
    """

    def kind(name: str | None, args: Mapping[str, Any]) -> tuple[str | None, set[str]]:
        if name is not None and is_muon(name):  # its state is the same with any arguments
            return "muon", set()
        return "adamw" if name == "adam" else name, args.keys() - {"betas"}

    rules = [(rule["match"], *kind(rule.get("optimizer"), rule.get("args", {}))) for rule in section.get("groups", ())]
    while rules and rules[-1][1] is None:
        rules.pop()
    return [kind(section["name"], section["args"]), *rules]


def course_notices(course: Course, start: Start) -> Iterator[str]:
    before, now = course.before, course.first.period
    if course.until is not None:
        data = " and data" if start.history.at(start.step + 1).data == now.data else ""
        yield f"steps {start.step + 1} to {course.until} are repeated with their original settings{data}"
    if before and before.older_encoding and not start.branching:
        yield (
            "an earlier release started this run, and its files now give other rows: that release encoded some of "
            f"them wrongly, or they have been edited. A new period begins after step {start.step} with the rows as "
            "they are now, and the same rows stay held out. See docs/guides/checkpoints.md#runs-from-earlier-releases"
        )
    for stage, earlier in zip(course.stages, [before, *(one.period for one in course.stages)], strict=False):
        if (
            earlier
            and earlier.held_out
            and _is_cut_anew(earlier.held_out, stage.period.held_out)
            and not start.branching
        ):
            yield f"the validation rows after step {stage.after} come from data that the run may have trained on"
    yield from _overridden_changes(course) if before and now.cause == "change" and now.after == start.step else ()
    if before and now.cause == "change" and now.compared_since == start.step and start.progress.best_step:
        yield "the validation loss now measures something else, so the best loss and eval.patience are reset"
    periods = [(stage.period, stage.task.recipe) for stage in course.stages]
    for (earlier, then), (later, recipe) in pairwise([(before, before.in_force()), *periods] if before else periods):
        same_rows = earlier.held_out and later.held_out and earlier.held_out.rows == later.held_out.rows
        if same_rows and parse_split(then.data.split) != parse_split(recipe.data.split):
            yield f"data.split changes after step {later.after}, but the run's held-out rows stay as they are"
            return


def _is_cut_anew(before: HeldOut, now: HeldOut | None) -> bool:
    if now is None or not now.rows or now.data["valid"] is not None:
        return False
    return bool(now.rows.get("valid") != (before.rows or {}).get("valid"))


def _overridden_changes(course: Course) -> Iterator[str]:
    """Yields a note for each manual change that has no effect, because a phase that has begun sets the same key."""
    assert course.before is not None
    then, now = course.before.recipe, course.first.period.recipe
    for place, phase in enumerate(now["phases"][: course.first.period.phase]):
        for section in ("data", "train"):
            for name, value in phase[section].items():
                if value is not None and then[section].get(name) != now[section][name]:
                    key = f"{section}.{name}"
                    yield f"{key} has changed, but phases.{place}.{key} overrides it; change that one"


def rate_jump(manifest: Manifest, schedule: Schedule) -> str | None:
    done = manifest.progress
    if done.step >= schedule.total_steps or abs(schedule.rate(done.step) - done.lr) <= 0.01 * done.lr:
        return None
    before, now = f"{done.lr:.3g}", f"{schedule.rate(done.step + 1):.3g}"
    return None if before == now else f"the schedule has changed: the learning rate jumps from {before} to {now}"
