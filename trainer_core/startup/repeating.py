"""Decides whether a launch on an existing run resumes it, rolls it back or returns its model. Needs no torch."""

from collections.abc import Collection
from contextlib import closing
from dataclasses import replace

from trainer_core.errors import Problem, UserError
from trainer_core.launch.job import Job
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.changes import LENGTHS, changed_keys, covers, ending_of, refused_changes
from trainer_core.recipe.layers import LENGTH_KEYS
from trainer_core.recipe.schema import Recipe
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.run_folder import RunFolder, returns_made
from trainer_core.run.start import Start, expected_start
from trainer_core.startup import user_code
from trainer_core.startup.defaults import reopened_keys, with_defaults, with_stored

_FRESH = "start again with --fresh (in Python, fresh=True), or set another run_dir"


def with_return(job: Job, registry: Registry, folder: RunFolder) -> Job:
    """Marks a job whose `--from` names one of the run's own checkpoints as a roll-back.

    It does not if the run has already rolled back there, and has had this job's settings and data ever since.
    """
    step, state = folder.own_step(job.start_from), None if job.fresh else folder.state()
    if step is None or state is None:
        return job
    if state.get("went_back") and state["went_back"]["to"] == step and _only_continues(job, registry, step):
        return job
    return replace(job, return_number=returns_made(state) + 1)


def recipe_problems(recipe: Recipe, allowed: Collection[str], registry: Registry, start: Start) -> list[Problem]:
    """Returns the changes that are not allowed. The recipe may match that of the last launch or of the checkpoint."""
    if start.launched is None:
        return []
    allowed = [*allowed, "data.split"] if "data.valid" in allowed else allowed  # data.valid replaces the split
    problems = list(refused_changes(start.launched, recipe, allowed, registry.plugin_options))
    saved = start.past[-1].recipe if start.past else start.launched
    return problems if problems and any(refused_changes(saved, recipe, allowed, registry.plugin_options)) else []


def is_finished(job: Job, registry: Registry, folder: RunFolder, start: Start) -> bool:
    """Whether the run has finished, and already holds the model that this job would write."""
    state = folder.state() or {}
    if start.own is None or start.launched is None or job.return_number or not state.get("finished"):
        return False
    if any(key in LENGTHS for key in changed_keys(start.launched, job.recipe, registry.plugin_options)):
        return False
    has_steps_left = start.step < state["total_steps"]
    if has_steps_left and covers(job.allow_change, "data.valid"):  # new validation rows reset eval.patience
        return False
    return bool(state["ending"] == ending_of(job.recipe) and state["model_step"] <= start.step and folder.has_model)


def unapplied_keys(job: Job, registry: Registry, start: Start) -> list[str]:
    """The keys that `--allow-change` lets differ from a finished run's, which has no step left to apply them in."""
    problems = recipe_problems(with_stored(job.recipe, registry, start), (), registry, start)
    return [problem.key for problem in problems if problem.key]


def check_still_its_result(job: Job, registry: Registry, start: Start) -> None:
    """Raises if the code, data or starting weights have changed since the finished run was trained."""
    assert start.own is not None
    names = user_code.edited_in_training(start.own.environment.get("user_code", {}), job.code)
    if names and user_code.ALLOW_KEY not in job.allow_change:
        raise UserError(
            f"the run in {job.folder} has finished, and {' and '.join(names)} changed after it was trained; {_FRESH}. "
            f"To keep its model as it is, pass --allow-change {user_code.ALLOW_KEY}"
        )
    if keys := _replaced_models(job, registry, start.own):
        message = f"the run in {job.folder} has finished, and these are not the weights that it was made from; {_FRESH}"
        raise UserError(Problem(f"{message}. To keep its model as it is, pass --allow-change {keys[0]}", keys[0]))
    if key := _changed_data(replace(job, recipe=start.pinned(job.recipe)), registry, start):
        verb = "trained" if key == "data.train" else "validated"
        message = f"the run in {job.folder} has finished, and these are not the rows that it was {verb} on; {_FRESH}"
        raise UserError(Problem(f"{message}. To keep its model as it is, pass --allow-change {key}", key))


def _only_continues(job: Job, registry: Registry, step: int) -> bool:
    start = expected_start(job)
    if start.launched is None:
        return False
    allowed = (*job.allow_change, *reopened_keys(job.recipe, registry, start))
    recipe = with_defaults(start.pinned(with_stored(job.recipe, registry, start, allowed)), registry, start, allowed)
    since = [start.history.launched_at(step), *(one for one in start.history.changes_after(step) if one.by_hand)]
    if any(problem for one in since for problem in refused_changes(one.recipe, recipe, (), registry.plugin_options)):
        return False
    lengths = ((start.launched["train"][key], getattr(recipe.train, key)) for key in LENGTH_KEYS)
    if any(then and now and now < then for then, now in lengths):
        return False
    if start.history.changes_after(start.step):  # the next steps read an earlier recipe's data
        return True
    return not _changed_data(replace(job, recipe=recipe, allow_change=()), registry, start)


def _replaced_models(job: Job, registry: Registry, manifest: Manifest) -> list[str]:
    from trainer_core.startup.environment import local_models, replaced_models

    replaced = replaced_models(manifest.environment, local_models(registry.task(job.recipe)))
    return [key for key in replaced if not covers(job.allow_change, key)]


def _changed_data(job: Job, registry: Registry, start: Start) -> str | None:
    from trainer_core.startup.continuing import changed_since_launch
    from trainer_core.startup.course import Course

    with closing(registry.task(job.recipe)) as task:
        return changed_since_launch(job, registry, Course(task, registry, start), start)
