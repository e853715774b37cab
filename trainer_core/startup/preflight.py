"""The checks that need torch, the model and the data, made before any worker starts."""

from collections.abc import Iterator
from dataclasses import replace

from trainer_core.errors import Problem, refuse
from trainer_core.models.precision import settled_precision
from trainer_core.plugins.backend import Layout
from trainer_core.plugins.registry import Registry
from trainer_core.plugins.task import Datasets
from trainer_core.processes.job import Job
from trainer_core.recipe.schema import Recipe
from trainer_core.startup import continuing
from trainer_core.startup.benchmarks.opening import check_benchmarks
from trainer_core.startup.defaults import with_enough_steps
from trainer_core.startup.notices import idle_keys
from trainer_core.startup.phases import Phases
from trainer_core.startup.quiz import quizzes
from trainer_core.startup.setup import Setup
from trainer_core.startup.stopping import unlearnable_stops
from trainer_core.storage.run_folder import RunFolder
from trainer_core.storage.start import Start
from trainer_core.timeline.plan import training_rows


def preflight(job: Job, registry: Registry, layout: Layout, start: Start) -> Job:
    """Also downloads the weights, fills the data caches, and returns the job with what its data decides."""
    setup, step = Setup(job.recipe, registry, layout, continued=start.manifest is not None), start.progress.step
    if start.manifest is not None:
        refuse(continuing.model_problems(setup.blueprint, start.manifest))
    continuing.keeps_optimizer_state(job, start, setup.blueprint.trained, setup.optimizer_traits, lambda _: None)
    refuse(() if start.manifest or job.as_stored else idle_keys(setup.task, setup.blueprint))
    datasets = setup.task.datasets()
    if (recipe := with_enough_steps(job.recipe, registry, start, datasets)) is not job.recipe:
        return preflight(replace(job, recipe=recipe), registry, layout, start)
    refuse(() if start.manifest else unlearnable_stops(setup.task, setup.blueprint))
    check_with_data(setup, datasets)
    refuse(_best_is_gone(job, start))
    check_benchmarks(setup.task, setup.model)
    stages = continuing.plan_run(job, registry, Phases(setup.task, datasets, registry), start)
    plan = stages[-1].plan
    for stage, last in zip(stages, [*(later.after for later in stages[1:]), plan.steps], strict=True):
        if stage.after < last:
            row = training_rows(plan, stage.datasets)
            stage.task.collate([row(plan.rows_of(stage.after + 1).start), row(plan.rows_of(last).stop - 1)])
    if job.saves:
        setup.check_room(job.folder, step, plan, notice=lambda _: None)
    return job


def check_with_data(setup: Setup, datasets: Datasets) -> None:
    """The checks that need neither weights nor a run folder, which `trainer plan` makes too."""
    recipe = setup.recipe
    refuse(_needs_validation(recipe, datasets))
    quizzes(setup.task, setup.model, datasets, recipe.eval.generate)
    settled_precision(recipe.checkpoint.precision, recipe.model, "checkpoint.precision")


def _needs_validation(recipe: Recipe, datasets: Datasets) -> Iterator[Problem]:
    ships_best = recipe.checkpoint.ship == "best"
    for key, is_set in {"eval.patience": recipe.eval.patience, "checkpoint.ship": ships_best}.items():
        if is_set and not (datasets.valid and len(datasets.valid)):
            yield Problem("goes by the validation loss; set data.valid or data.split", key)
    if recipe.eval.generate and not any(rows and len(rows) for rows in (datasets.valid, datasets.test)):
        yield Problem("answers held-out examples; set data.valid or data.split", "eval.generate")


def _best_is_gone(job: Job, start: Start) -> Iterator[Problem]:
    best = start.progress.best_step
    if job.recipe.checkpoint.ship == "best" and best and not RunFolder(job.folder).checkpoint(best).is_dir():
        yield Problem(
            f"the best step so far, {best}, was not kept; leave this at last, or branch with --from", "checkpoint.ship"
        )
