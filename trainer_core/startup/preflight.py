"""The checks that need torch, the model and the data, made before any worker starts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from trainer_core.errors import Problem, UserError, refuse
from trainer_core.evaluate.answers import question_sets
from trainer_core.evaluate.benchmarks.opening import check_benchmarks
from trainer_core.launch.job import Job
from trainer_core.model.precision import settled_precision
from trainer_core.plugins.backend import Layout
from trainer_core.plugins.registry import Registry
from trainer_core.plugins.task import Task
from trainer_core.recipe.schema import Recipe
from trainer_core.run.history import Period
from trainer_core.run.plan import training_rows
from trainer_core.run.start import Start
from trainer_core.startup import continuing
from trainer_core.startup.course import Course, recipe_in_force
from trainer_core.startup.defaults import with_enough_steps
from trainer_core.startup.devices import layout_for
from trainer_core.startup.disk_space import check_disk_space
from trainer_core.startup.environment import local_models
from trainer_core.startup.notices import idle_keys
from trainer_core.startup.setup import Setup
from trainer_core.startup.stopping import unlearnable_stops
from trainer_core.startup.validation import Validation


def preflight(job: Job, registry: Registry, layout: Layout, start: Start) -> Job:
    """Runs the checks, downloads the weights and fills the data caches.

    Returns the job with the defaults that depend on its data.
    """
    recipe, ahead = recipe_in_force(job.recipe, registry, start)
    now, is_new = replace(job, recipe=recipe), not start.history.periods
    with explaining_retaken_steps(job, start, ahead):
        setup = Setup(recipe, registry, layout_for(recipe, layout), continued=start.manifest is not None)
        if start.manifest is not None:
            refuse(continuing.model_problems(setup.blueprint, start.manifest, job.allow_change))
        continuing.keeps_optimizer_state(now, start, setup.blueprint.trained, setup.optimizer_traits, lambda _: None)
        refuse(idle_keys(setup.task, setup.blueprint) if is_new and not job.as_stored else ())
        if is_new and (fuller := with_enough_steps(recipe, registry, start, setup.task.datasets())) is not recipe:
            return preflight(replace(job, recipe=fuller), registry, layout, start)
        course = Course(setup.task, registry, start, ahead, holds_out=job.holds_out)
        refuse(continuing.course_problems(now, registry, course, start))
    refuse(() if start.manifest else unlearnable_stops(setup.task, setup.blueprint))
    check_with_data(setup, course.first.validation)
    refuse(image_problems(setup, [task for one in course.stages for task in (one.task, one.validation.task)], is_new))
    refuse(_best_is_gone(job, start, course))
    check_benchmarks(setup.task, setup.model)
    stages, plan, step = course.stages, course.plan, start.step
    for stage, last in zip(stages, [*(later.after for later in stages[1:]), plan.steps], strict=True):
        if stage.after < last:
            row = training_rows(plan, stage.datasets)
            stage.task.collate([row(plan.rows_of(stage.after + 1).start), row(plan.rows_of(last).stop - 1)])
    if job.saves:
        check_disk_space(setup, job.folder, step, plan, notice=lambda _: None)
    data = {f"the training data{_of_phase(one.period.phase)}": one.period.data for one in stages}
    data |= {f"the validation data{_of_phase(one.period.phase)}": str(one.validation.digest("valid")) for one in stages}
    return replace(job, started_from=local_models(setup.task), data={} if ahead else data)


def _of_phase(phase: int) -> str:
    return f" of phases.{phase - 1}" if phase else ""


def check_with_data(setup: Setup, validation: Validation) -> None:
    """The checks that need neither weights nor a run folder, which `trainer plan` makes too."""
    recipe = setup.recipe
    refuse(_needs_validation(recipe, validation))
    question_sets(validation.task, setup.model, validation.datasets, recipe.eval.generate)
    settled_precision(recipe.checkpoint.precision, recipe.model, "checkpoint.precision")


def image_problems(setup: Setup, tasks: Sequence[Task], is_new: bool) -> Iterator[Problem]:
    recipe, has_images = setup.recipe, any(task.model_processor for task in tasks)
    if has_images and setup.backend.ranks_per_row() > 1:
        message = "context parallelism cannot split rows that have images; turn it off"
        yield Problem(message, f"backends.{recipe.env}")
    if is_new and not has_images and recipe.model.vision.train:
        yield Problem("the data has no images, so the tower would learn nothing; remove it", "model.vision.train")


def _needs_validation(recipe: Recipe, validation: Validation) -> Iterator[Problem]:
    ships_best = recipe.checkpoint.ship == "best"
    for key, is_set in {"eval.patience": recipe.eval.patience, "checkpoint.ship": ships_best}.items():
        if is_set and "valid" not in validation.splits:
            yield Problem("needs a validation loss; set data.valid or data.split", key)
    if recipe.eval.generate and validation.splits.keys().isdisjoint({"valid", "test"}):
        yield Problem("needs held-out examples to answer; set data.valid or data.split", "eval.generate")


def _best_is_gone(job: Job, start: Start, course: Course) -> Iterator[Problem]:
    best = course.first.period.entered(start.progress).best_step
    if job.recipe.checkpoint.ship == "best" and best and start.own and not start.own.beside(best).exists():
        fix = "set checkpoint.ship=last, or branch with --from"
        yield Problem(f"the best step so far, {best}, was not kept; {fix}", "checkpoint.ship")


@contextmanager
def explaining_retaken_steps(job: Job, start: Start, ahead: tuple[Period, ...]) -> Iterator[None]:
    """Adds an explanation to errors in repeated steps, whose cause is an earlier recipe and not the current one."""
    try:
        yield
    except UserError as error:
        if not ahead:
            raise
        fix = f"add --from {start.own.folder} and --allow-change" if start.own else "start again with --fresh"
        reason = f"steps {start.step + 1} to {ahead[0].after} of the run in {job.folder} have to be repeated"
        message = f"{reason} with their original settings and data. To train them with this recipe instead, {fix}"
        raise UserError(*error.problems, Problem(message)) from None
