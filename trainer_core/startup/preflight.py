"""The checks that need torch, the model and the data, made before any worker starts."""

from trainer_core.checkpoints.manifest import Manifest
from trainer_core.checkpoints.room import check_room
from trainer_core.errors import refuse
from trainer_core.interfaces.backend import Layout
from trainer_core.job import Job
from trainer_core.loop.feed import training_rows
from trainer_core.plugins.registry import Registry
from trainer_core.startup import continuing
from trainer_core.startup.setup import Setup
from trainer_core.startup.stopping import unlearnable_stops


def preflight(job: Job, registry: Registry, layout: Layout, manifest: Manifest | None, branching: bool) -> None:
    """Also downloads the weights and fills the data caches, once for the whole node."""
    setup = Setup(job.recipe, registry, layout, continued=manifest is not None)
    if manifest is not None:
        refuse(continuing.model_problems(setup, manifest))
        continuing.keeps_optimizer_state(setup, manifest, job, branching, notice=lambda _: None)
    datasets = setup.task.datasets()
    refuse(unlearnable_stops(setup) if manifest is None else ())
    plan = continuing.plan_run(job, registry, datasets, manifest, branching)
    step = manifest.progress.step if manifest else 0
    if step < plan.steps:
        row = training_rows(plan, datasets)
        setup.task.collate([row(plan.rows_of(step + 1).start), row(plan.rows - 1)])
    check_room(setup, job.folder, step, plan.steps, notice=lambda _: None)
