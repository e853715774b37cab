"""What each rank does with a job, from opening the run folder to writing the finished model."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from trainer_core.errors import RunError, refuse
from trainer_core.loop.benchmarking import Benchmarks
from trainer_core.loop.fingerprint import Fingerprinter
from trainer_core.loop.finishing import write_models
from trainer_core.loop.reporter import Reporter
from trainer_core.loop.rolling_back import RollBacks, RolledBack
from trainer_core.loop.rolling_out import Roller
from trainer_core.loop.saver import Saver
from trainer_core.loop.step import Stepper
from trainer_core.loop.training import Training
from trainer_core.loop.validation import Validation
from trainer_core.models.precision import settled_precision
from trainer_core.models.speed.allocator import allocating, for_training
from trainer_core.models.speed.deterministic import deterministic_kernels, machine
from trainer_core.plugins.backend import Engine, Layout
from trainer_core.plugins.observer import Result, Run
from trainer_core.plugins.registry import Registry
from trainer_core.processes import watchdog
from trainer_core.processes.cores import idle_cores, too_few_cores
from trainer_core.processes.job import Job
from trainer_core.processes.memory import explaining_out_of_memory
from trainer_core.processes.signals import StopFlag
from trainer_core.processes.world import World, from_first
from trainer_core.recipe.changes import flattened, refused_changes, stored_form
from trainer_core.recipe.schema import located
from trainer_core.recipe.values import seconds_in
from trainer_core.startup import continuing, environment
from trainer_core.startup.loading import chosen_kernels, load_engine
from trainer_core.startup.notices import notices_of
from trainer_core.startup.phases import Phases, stage_of
from trainer_core.startup.setup import Setup
from trainer_core.startup.summary import counts_of, summarise
from trainer_core.storage.checkpoints.reader import CheckpointReader
from trainer_core.storage.checkpoints.retention import kept_from_pruning
from trainer_core.storage.places import folder_of
from trainer_core.storage.rank_log import rank_log
from trainer_core.storage.records import read_records
from trainer_core.storage.sharing import check_shared
from trainer_core.storage.start import verified_start
from trainer_core.stores.addresses import address_of
from trainer_core.stores.bucket import Bucket
from trainer_core.timeline.schedule import schedule_of


def run_rank(job: Job, layout: Layout, world: World, flag: StopFlag) -> Result:
    while (result := _until_the_end_or_a_roll_back(job, layout, world, flag)) is None:
        gc.collect()  # the old engine's memory
    return result


def _until_the_end_or_a_roll_back(job: Job, layout: Layout, world: World, flag: StopFlag) -> Result | None:
    with ready_to_train(job, layout, world, flag) as training:
        precision = settled_precision(job.recipe.checkpoint.precision, job.recipe.model, "checkpoint.precision")
        try:
            training.run()
        except RolledBack as event:
            training.reporter.notice(str(event))
            from_first(world, training.saver.folder.note_stop)
            return None
        return _finish(training, precision)


@contextmanager
def ready_to_train(job: Job, layout: Layout, world: World, flag: StopFlag) -> Iterator[Training]:
    Bucket.patience = seconds_in(job.recipe.train.hang_timeout)
    layout = replace(layout, ranks=world.size, ranks_per_node=world.local_size)
    with ExitStack() as cleanup, located(job.recipe), explaining_out_of_memory():
        rank = _Rank(job, layout, world, cleanup)
        training = rank.prepare(flag)
        rank.announce(training)
        cleanup.enter_context(allocating(for_training(world.device.type, world.size, rank.setup.blueprint.weights)))
        yield training


class _Rank:
    def __init__(self, job: Job, layout: Layout, world: World, cleanup: ExitStack) -> None:
        """Opens the run folder, finds the checkpoint to start from, and builds the model without its weights."""
        job, folder = folder_of(job)
        self._job, self._world, self._cleanup, self.folder = job, world, cleanup, folder
        registry = Registry(job.recipe.plugins, job.plugins.value)
        self._reporter = reporter = Reporter(job.recipe, registry, world.rank == 0, cleanup)
        state = from_first(world, lambda: cleanup.enter_context(folder.opened(job, reporter.notice)))
        folder.refresh()
        check_shared(folder, world, reporter.notice)
        cleanup.enter_context(rank_log(folder.path / "logs", world.rank))
        if state["origin"] and not state["saved"]:
            with suppress(BlockingIOError):
                cleanup.enter_context(kept_from_pruning(Path(state["origin"])))
        self._run_id, self._start = state["id"], verified_start(folder, state, world, reporter.notice)
        self._roll_backs = state.get("roll_backs", [])
        if own := self._start.own:
            refuse(refused_changes(own.recipe, job.recipe, job.allow_change, registry.task_options))
        # A model's constructor computes too, as for rotary frequencies.
        with deterministic_kernels(world.device) if job.recipe.train.exact else nullcontext():
            self.setup = setup = Setup(job.recipe, registry, layout, continued=self._start.manifest is not None)
        self._environment = environment.describe(job, setup.model)
        self._environment["machine"] = machine(world.device)

    def prepare(self, flag: StopFlag) -> Training:
        job, setup, reporter, progress = self._job, self.setup, self._reporter, self._start.progress
        self._cleanup.enter_context(chosen_kernels(self._world.device, setup.spec))
        # Not beside the loading: both import, and both may draw from the process's random generators.
        datasets = setup.task.datasets()
        phases = Phases(setup.task, datasets, setup.registry)
        stages = continuing.plan_run(job, setup.registry, phases, self._start)
        validations = {
            number: Validation(*phases.opened(number), setup.model)
            for number in {phases.validating(stage.number) for stage in stages}
        }
        engine, world = self._load()
        plan, flops = stages[-1].plan, setup.blueprint.flops_per_token()
        setup.compile_if_wanted(plan.tokens_before(plan.rows) * flops, reporter.notice)
        if len(set(world.gather(str([stage.datasets.fingerprint for stage in stages])))) > 1:
            raise RunError("the nodes hold different data under data.train; copy the same files to each")
        if job.saves:
            from_first(world, lambda: setup.check_room(self.folder.path, progress.step, plan, reporter.notice))

        blueprint = setup.blueprint
        fingerprint = (
            Fingerprinter(engine, world, blueprint.saved_shapes, blueprint.trained) if setup.spec.exact else None
        )

        def described(step: int) -> dict[str, Any]:
            fixed: dict[str, Any] = {
                "plan": stage_of(stages, step).plan,
                "recipe": stored_form(job.recipe),
                "layout": asdict(setup.layout),
            }
            fixed["fingerprint"] = fingerprint and fingerprint()
            return fixed | {"environment": self._environment, "optimizer_groups": setup.group_state.changed()}

        saver = Saver(stages[0].task, setup.blueprint, engine, world, self.folder, progress.step, described, reporter)
        self._cleanup.push(saver.close)
        for stage in stages:
            self._cleanup.callback(stage.task.close)
        return Training(
            job=job,
            stepper=Stepper(stages[0].task, engine, world, setup.spec, setup.registry.manager),
            roller=Roller(setup, engine, world, plan.steps),
            model=setup.model,
            flops_per_token={
                stage.number: blueprint.flops_per_token(stage.task.recipe.data.seq_len) for stage in stages
            },
            world=world,
            stages=stages,
            validations={stage.number: validations[phases.validating(stage.number)] for stage in stages},
            benchmarks=Benchmarks(setup.task, engine, setup.model, world, flag, setup.task.served_stops),
            roll_backs=RollBacks(job, world, saver, self._roll_backs),
            plan=plan,
            schedule=schedule_of(job.recipe, plan),
            progress=progress,
            saver=saver,
            reporter=reporter,
            flag=flag,
            fingerprint=fingerprint,
        )

    def _load(self) -> tuple[Engine, World]:
        setup, start, checkpoint, groups = self.setup, self._start, None, None
        if (manifest := start.manifest) is not None:
            refuse(continuing.model_problems(setup.blueprint, manifest))
            trained, traits, scale = setup.blueprint.trained, setup.optimizer_traits, setup.spec.loss_scale
            keeps_state = continuing.keeps_optimizer_state(self._job, start, trained, traits, self._reporter.notice)
            checkpoint, groups = CheckpointReader(manifest, keeps_state), keeps_state and manifest.optimizer_groups
            same_start = manifest.recipe["train"]["loss_scale"] == setup.recipe.train.loss_scale
            if scale.window is not None and manifest.progress.loss_scale is not None and same_start:
                scale.value, scale.good_steps = manifest.progress.loss_scale, manifest.progress.steps_at_scale
        engine, world = load_engine(setup.backend, setup.blueprint, setup.spec, self._world, checkpoint)
        self._cleanup.callback(engine.close)
        setup.group_state.restore(groups or [])
        return engine, world

    def announce(self, training: Training) -> None:
        setup, datasets, plan = self.setup, training.stages[0].datasets, training.plan
        counts = counts_of(setup.blueprint, datasets, plan)
        sizes = {f"count.{name}": count for name, count in (counts | {"ranks": setup.layout.ranks}).items()}
        run = Run(
            recipe=setup.recipe,
            folder=self.folder.path,
            id=self._run_id,
            layout=setup.layout,
            start_step=training.progress.step,
            total_steps=plan.steps,
            summary=summarise(setup, training.stages),
            counts=counts,
            settings=dict(flattened(stored_form(setup.recipe))) | sizes,
            records=partial(read_records, self.folder.path),
        )
        try:
            from_first(self._world, lambda: self.folder.begin(run, self._environment, self._job.team))
            self._reporter.started(run)
        except OSError as error:
            raise RunError(f"cannot write to {self.folder.path}: {error}; make room, and launch again") from None
        notices = [too_few_cores(self._world), *notices_of(setup.task, setup.blueprint, setup.optimizer_traits)]
        if setup.spec.exact and self._world.device.type == "cpu" and (idle := idle_cores(self._world)):
            notices.append(
                f"an exact run takes one core for each rank, and leaves {idle} idle; raise --nproc to use them"
            )
        if (manifest := self._start.manifest) is not None:
            notices.append(continuing.rate_jump(manifest, training.schedule))
            notices += environment.changes(manifest.environment, self._environment, setup.recipe.train.exact)
        for notice in filter(None, notices):
            self._reporter.notice(notice)


def _finish(training: Training, precision: str) -> Result:
    step, world, folder = training.progress.step, training.world, training.saver.folder
    finished, best = training.has_finished, training.progress.best_step
    shipped = best if best and training.job.recipe.checkpoint.ship == "best" else step
    signal = None if finished else training.signal or None
    result = Result(
        folder=folder.path,
        step=step,
        finished=finished,
        signal=signal,
        best_step=best,
        model_step=shipped if finished else None,
    )
    watchdog.stop()  # the other ranks have only to wait, for as long as the model takes to write
    if finished:
        result = replace(result, merged=from_first(world, lambda: write_models(training, shipped, precision)))
    if world.rank == 0:
        folder.note_stop()
    training.reporter.finished(result)
    world.barrier()
    return replace(result, folder=Path(address_of(folder.path)))
