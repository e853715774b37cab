"""What a launch takes over from a checkpoint, and what it may not change."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from indexed_data.errors import DataError
from trainer_core.errors import Problem, UserError, refuse
from trainer_core.plugins.registry import Registry
from trainer_core.plugins.task import Datasets
from trainer_core.processes.job import Job
from trainer_core.recipe.changes import covers
from trainer_core.recipe.schema import Recipe
from trainer_core.startup.blueprint import Blueprint
from trainer_core.startup.optimizer_trial import Traits
from trainer_core.startup.phases import Phases, Stage
from trainer_core.storage.checkpoints.manifest import Manifest
from trainer_core.storage.start import Start
from trainer_core.timeline.plan import Plan, data_identity, length_key, make_plan, takes_cursor
from trainer_core.timeline.progress import Progress
from trainer_core.timeline.schedule import Schedule


def plan_run(job: Job, registry: Registry, phases: Phases, start: Start) -> list[Stage]:
    stages = stages_after(registry, phases, manifest := start.manifest)
    if manifest is not None:
        refuse(
            _branch_problems(job, manifest, stages[-1].plan)
            if start.branching
            else _resume_problems(job, stages[0].datasets, manifest, stages[0].plan)
        )
    return stages


def stages_after(registry: Registry, phases: Phases, manifest: Manifest | None) -> list[Stage]:
    done = manifest.progress.step if manifest else 0
    number = phases.number_at(manifest.plan, done) if manifest else 0
    task, datasets = phases.opened(number)
    return phases.stages(number, plan_after(task.recipe, registry, datasets, manifest), done)


def plan_after(recipe: Recipe, registry: Registry, datasets: Datasets, manifest: Manifest | None) -> Plan:
    if manifest is None:
        return make_plan(recipe, datasets, Plan(), Progress())
    earlier = manifest.plan.knowing(datasets)
    if takes_cursor(datasets) and earlier.segments[-1].makeup is None:
        # A checkpoint of version 1 does not say what its data was made of, but its recipe does.
        with suppress(UserError, DataError):
            earlier = earlier.knowing(registry.task(Recipe.load(manifest.recipe)).datasets())
    return make_plan(recipe, datasets, earlier, manifest.progress)


def _branch_problems(job: Job, manifest: Manifest, plan: Plan) -> Iterator[Problem]:
    if plan.steps <= manifest.progress.step:
        message = f"counts from the first run's start, and {manifest.progress.step} steps are done; raise it"
        yield Problem(message, length_key(job.recipe))


def _resume_problems(job: Job, datasets: Datasets, manifest: Manifest, plan: Plan) -> Iterator[Problem]:
    new_rows_allowed = any(
        key in ("seed", "model", "model.tokenizer") or (covers(["data"], key) and key != "data.valid")
        for key in job.allow_change
    )
    if manifest.plan.segments[-1].data != data_identity(job.recipe, datasets) and not new_rows_allowed:
        yield Problem(
            f"the data is not what the run in {job.folder} was reading; put that back, or pass "
            "--allow-change data.train to go on with this data",
            "data.train",
        )
    key = length_key(job.recipe)
    if plan.steps < manifest.plan.steps and plan.rows < manifest.plan.rows and not covers(job.allow_change, key):
        yield Problem(
            f"the run in {job.folder} has {manifest.plan.steps} steps, not {plan.steps}; use --stop-at to stop "
            f"early, or pass --allow-change {key} to shorten its schedule too",
            key,
        )


def model_problems(blueprint: Blueprint, manifest: Manifest) -> Iterator[Problem]:
    stored, wanted = manifest.weight_shapes(), blueprint.saved_shapes
    if problem := _base_problem(blueprint.base, manifest):
        yield problem
        return
    if differing := sorted(name for name in wanted.keys() | stored.keys() if wanted.get(name) != stored.get(name)):
        name = differing[0]
        there, here = (list(found[name]) if name in found else "absent" for found in (stored, wanted))
        yield Problem(f"{name} is {there} in {manifest.folder} and {here} here; use that run's model", "model")


def _base_problem(now: Mapping[str, Any] | None, manifest: Manifest) -> Problem | None:
    """A checkpoint leaves out an adapter's base and a task's reference or teacher, so they must be found as they were."""
    before, now = manifest.base or {}, now or {}
    if (first := before.get("teacher")) and (teacher := now.get("teacher")) and first["weights"] != teacher["weights"]:
        message = f"these weights are not those that taught {manifest.folder} ({first['path']} at that time)"
        fix = f"name those, with --allow-change {teacher['key']} if they have moved; or start a new run from an export"
        return Problem(f"{message}; {fix}", teacher["key"])
    if "weights" not in now:
        return None
    if "weights" not in before or now["reference"] > before["reference"]:
        message = f"this recipe needs the model that it starts from as a folder, and {manifest.folder} is a checkpoint"
        return Problem(f"{message}; write one with `trainer export --merge`, and name it here", "model.path")
    if before["weights"] != now["weights"]:
        start = before["path"] or "fresh weights"
        message = f"these weights are not those that {manifest.folder} was trained from ({start} at that time)"
        fix = "name those: their commit in model.revision, or their new place with --allow-change model.path"
        return Problem(f"{message}; {fix}", "model.path")
    if now["reference"] and before["adapter"] != now["adapter"]:
        return Problem(f"it is not the one that {manifest.folder} was trained from; name that", "model.lora.adapter")
    return None


def keeps_optimizer_state(
    job: Job, start: Start, trained: Collection[str], traits: Traits, notice: Callable[[str], None]
) -> bool:
    if (manifest := start.manifest) is None:
        return False
    before, now = manifest.recipe["optimizer"], job.recipe.optimizer
    same_kind = before["name"] == now.name or {before["name"], now.name} == {"adam", "adamw"}
    if same_kind and before["args"].keys() == now.args.keys() and set(trained) <= set(manifest.trained):
        if traits.resumable and not (traits.has_group_state and manifest.optimizer_groups is None):
            return True
        lack = f"{manifest.folder} lacks state that {now.name} keeps outside its `state`"
        if not start.branching and not covers(job.allow_change, "optimizer.name"):
            fix = "pass --allow-change optimizer.name to go on with its state from zero"
            raise UserError(Problem(f"{lack}, so the run cannot continue as it was; {fix}", "optimizer.name"))
        notice(f"{lack}: all its state starts from zero")
        return False
    notice("the optimizer, or the set of weights that train, is not the checkpoint's: its state starts from zero")
    return False


def rate_jump(manifest: Manifest, schedule: Schedule) -> str | None:
    done = manifest.progress
    if done.step >= schedule.total_steps or abs(schedule.rate(done.step) - done.lr) <= 0.01 * done.lr:
        return None
    return f"the schedule has changed: the rate jumps from {done.lr:.3g} to {schedule.rate(done.step + 1):.3g}"
