"""What each rank does with a job, from opening the run folder to writing the finished model."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from trainer_core.errors import RunError, refuse
from trainer_core.evaluate.benchmarks.runner import Benchmarks
from trainer_core.launch import watchdog
from trainer_core.launch.cores import idle_cores, too_few_cores
from trainer_core.launch.job import Job, Team
from trainer_core.launch.memory import explaining_out_of_memory
from trainer_core.launch.signals import StopFlag
from trainer_core.model.kernels.allocator import allocating, for_training
from trainer_core.model.kernels.deterministic import deterministic_kernels, machine
from trainer_core.model.precision import settled_precision
from trainer_core.parallel.world import World, from_first
from trainer_core.plugins.backend import Engine, Layout
from trainer_core.plugins.callback import Callback, Trainer
from trainer_core.plugins.observer import Result, Run
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.changes import flattened, stored_form
from trainer_core.recipe.schema import located
from trainer_core.recipe.values import seconds_in
from trainer_core.run.checkpoints.choosing import shipped_step
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.checkpoints.plugin_state import start_callbacks
from trainer_core.run.checkpoints.reader import CheckpointReader
from trainer_core.run.checkpoints.retention import kept_from_pruning
from trainer_core.run.history import History
from trainer_core.run.rank_log import rank_log
from trainer_core.run.records import read_records
from trainer_core.run.run_writer import RunWriter
from trainer_core.run.schedule import schedule_of
from trainer_core.run.sharing import check_shared
from trainer_core.run.start import verified_start
from trainer_core.startup import continuing, environment, repeating
from trainer_core.startup.course import Course, can_be_retaken, recipe_in_force, stage_of
from trainer_core.startup.devices import layout_for
from trainer_core.startup.disk_space import check_disk_space
from trainer_core.startup.loading import chosen_kernels, load_engine
from trainer_core.startup.notices import notices_of
from trainer_core.startup.setup import Setup
from trainer_core.startup.summary import counts_of, summarise
from trainer_core.stores import client, store_path
from trainer_core.train.callbacks.checkpointing import Checkpointing, LastGoodStep, Restart
from trainer_core.train.callbacks.data import DataLoading, Phases
from trainer_core.train.callbacks.evaluation import Evaluation
from trainer_core.train.callbacks.health import HealthChecks
from trainer_core.train.callbacks.metrics import DeviceUsage, EpochLoss, Fingerprints, Profiler
from trainer_core.train.callbacks.plugin_checks import PluginChecks
from trainer_core.train.callbacks.rollouts import Rollouts
from trainer_core.train.callbacks.spikes import SpikeGuard
from trainer_core.train.callbacks.stragglers import Stragglers
from trainer_core.train.ending import Ending
from trainer_core.train.evaluator import Evaluator
from trainer_core.train.fingerprint import Fingerprinter
from trainer_core.train.finishing import write_models
from trainer_core.train.loop import Loop
from trainer_core.train.reporter import Reporter
from trainer_core.train.rollouts import Halted, RolloutRunner
from trainer_core.train.saver import Saver
from trainer_core.train.step import Stepper


def run_rank(job: Job, layout: Layout, world: World, flag: StopFlag, team: Team | None = None) -> Result:
    job = replace(job, team=team)
    while (result := _until_the_end_or_a_restart(job, layout, world, flag)) is None:
        gc.collect()  # the old engine's memory
    return result


def _until_the_end_or_a_restart(job: Job, layout: Layout, world: World, flag: StopFlag) -> Result | None:
    with ready_to_train(job, layout, world, flag) as rank:
        precision = settled_precision(job.recipe.checkpoint.precision, job.recipe.model, "checkpoint.precision")
        try:
            rank.loop.run()
        except Restart as event:
            rank.loop.trainer.notice(str(event))
            from_first(world, rank.folder.note_stop)
            return None
        return rank.finish(precision)


@contextmanager
def ready_to_train(job: Job, layout: Layout, world: World, flag: StopFlag) -> Iterator["Rank"]:
    client.deadline = 0.9 * seconds_in(job.recipe.train.hang_timeout)  # so that an outage is not reported as a hang
    layout = replace(layout, ranks=world.size, ranks_per_node=world.local_size)
    with ExitStack() as cleanup, located(job.recipe), explaining_out_of_memory():
        rank = Rank(job, layout, world, cleanup)
        rank.prepare(flag)
        cleanup.enter_context(allocating(for_training(world.device.type, world.size, rank.setup.blueprint.weights)))
        try:
            yield rank
        except Halted as halt:
            if job.saves:
                rank.saver.save_last_good()
            rank.saver.finish(is_sound=False)
            raise halt.cause from None


class Rank:
    def __init__(self, job: Job, layout: Layout, world: World, cleanup: ExitStack) -> None:
        """Opens the run folder, finds the checkpoint to start from, and builds the model without its weights."""
        folder = RunWriter(job.folder)
        self._world, self._cleanup, self.folder = world, cleanup, folder
        registry = Registry(job.recipe.plugins, job.plugins.value)
        observers = cleanup.enter_context(ExitStack())
        self._reporter = reporter = Reporter(job.recipe, registry, world.rank == 0, observers)
        state = from_first(world, lambda: cleanup.enter_context(folder.opened(job, reporter.notice)))
        if world.rank:
            cleanup.enter_context(folder.joined(world.rank))
        cleanup.push(observers)  # they write their last files before those are uploaded
        check_shared(folder, world, reporter.notice)
        cleanup.enter_context(rank_log(folder.local / "logs", world.rank))
        if state["origin"] and not state["saved"]:
            with suppress(BlockingIOError):
                cleanup.enter_context(kept_from_pruning(store_path(state["origin"])))
        self._run_id, self._loading = state["id"], cleanup.enter_context(ExitStack())
        self._start = verified_start(job, folder, state, world, reporter.notice, self._loading)
        refuse(repeating.recipe_problems(job.recipe, job.allow_change, registry, self._start))
        self._launched, (recipe, self._ahead) = job.recipe, recipe_in_force(job.recipe, registry, self._start)
        self._job = job = replace(job, recipe=recipe)
        layout = layout_for(recipe, layout)
        # A model's constructor computes too, as for rotary frequencies.
        with deterministic_kernels(world.device) if job.recipe.train.exact else nullcontext():
            self.setup = setup = Setup(job.recipe, registry, layout, continued=self._start.manifest is not None)
        own = self._start.own
        self._environment = environment.describe(job, setup.model, own.environment if own else None)
        self._environment["machine"] = machine(world.device)

    def prepare(self, flag: StopFlag) -> None:
        """Opens the data, loads the engine and makes the loop."""
        job, setup, reporter, start = self._job, self.setup, self._reporter, self._start
        self._cleanup.enter_context(chosen_kernels(self._world.device, setup.spec))
        # Not beside the loading: both import, and both may draw from the process's random generators.
        self.course = course = Course(setup.task, setup.registry, start, self._ahead, holds_out=job.holds_out)
        refuse(continuing.course_problems(job, setup.registry, course, start))
        plan, stages = course.plan, course.stages
        for task in {id(one): one for stage in stages for one in (stage.task, stage.validation.task)}.values():
            task.callback = setup.task.callback  # each phase has a task of its own, and the run has one state
            self._cleanup.callback(task.close)
        checkpoint = self._own_replica(start.manifest)
        engine, world = self._load(checkpoint)
        setup.compile_if_wanted(plan.tokens_before(plan.rows) * setup.blueprint.flops_per_token(), reporter.notice)
        if len(set(world.gather(str([stage.datasets.fingerprint for stage in stages])))) > 1:
            raise RunError("the nodes hold different data under data.train; copy the same files to each")
        if job.saves:
            from_first(world, lambda: check_disk_space(setup, self.folder.path, start.step, plan, reporter.notice))
        trainer = Trainer(
            task=course.first.task,
            world=world,
            engine=engine,
            model=setup.model,
            trained=setup.blueprint.trained,
            progress=start.progress,
            total_steps=plan.steps,
            folder=self.folder.local,
            notice=reporter.notice,
            restart_at=course.until,
        )
        stepper = Stepper(engine, world, setup.spec, setup.registry.manager, setup.model)
        schedule = schedule_of(job.recipe, plan)
        self.loop = Loop(trainer, stepper, plan, schedule, self._callbacks(trainer, flag), reporter)
        self._announce()
        for callback in self.loop.callbacks:
            self._cleanup.callback(callback.close)
        start_callbacks(setup.callbacks, trainer, checkpoint)
        self._loading.close()

    def _callbacks(self, trainer: Trainer, flag: StopFlag) -> list[Callback]:
        """Returns the run's callbacks, in the order in which they are called."""
        job, setup, course, reporter, world = self._job, self.setup, self.course, self._reporter, trainer.world
        blueprint, plan, arrays, fingerprint = setup.blueprint, course.plan, course.opener.arrays, None
        if setup.spec.exact:
            fingerprint = Fingerprinter(trainer.engine, world, blueprint.saved_shapes, blueprint.trained)
        described = partial(self._described, fingerprint)
        self.saver = saver = Saver(trainer, setup, self.folder, described, arrays, reporter)
        self._cleanup.push(saver.close)
        self.checkpointing = Checkpointing(job, saver, plan, flag, reporter, self._start.branching)
        generator = setup.generator(trainer.engine, world)
        plugins, held_out = list(setup.callbacks.values()), [stage.validation for stage in course.stages]
        rollouts = RolloutRunner(generator, plan.steps, store_path(self.folder.local), job.replayed)
        evaluator = Evaluator(rollouts, trainer, held_out, job.recipe.eval.generate, plugins)
        benchmarks = Benchmarks(setup.task, generator, flag, setup.task.served_stops)
        is_still_there = partial(can_be_retaken, recipe=job.recipe, registry=setup.registry, arrays=arrays)
        return [
            LastGoodStep(saver),
            Phases(course, reporter),
            DataLoading(course),
            Profiler(),
            SpikeGuard(job, world, saver, course.history, is_still_there, reporter.notice),
            Rollouts(rollouts, plan),
            DeviceUsage(blueprint.flops_per_token, setup.spec.dtype),
            Stragglers(),
            EpochLoss(plan),
            Fingerprints(fingerprint),
            HealthChecks(saver, setup.spec.dtype, course.history.first_step),
            *plugins,
            *([PluginChecks()] if setup.registry.has_callbacks(job.recipe) else []),
            Evaluation(course, evaluator, benchmarks, reporter, is_resumed=self._start.own is not None),
            self.checkpointing,
        ]

    def _described(self, fingerprint: Fingerprinter | None, step: int) -> dict[str, Any]:
        stage = stage_of(self.course.stages, step)
        return {
            "plan": stage.plan,
            "history": History(stage.periods, self._start.history.roll_backs),
            "recipe": stored_form(self._job.recipe),
            "layout": asdict(self.setup.layout),
            "fingerprint": fingerprint() if fingerprint else None,
            "environment": self._environment,
            "optimizer_groups": self.setup.group_state.changed(),
        }

    def _own_replica(self, manifest: Manifest | None) -> Manifest | None:
        """Where replicas were saved apart, each gets its own back, provided that the ranks hold the same slices."""
        if manifest is None or not manifest.has_replicas:
            return manifest
        recipe, layout, env = stored_form(self._job.recipe), asdict(self.setup.layout), self._job.recipe.env
        is_same = (
            self.setup.backend.replicas_differ()
            and manifest.recipe["env"] == env
            and manifest.recipe["backends"].get(env) == recipe["backends"].get(env)
            and all(manifest.layout[key] == layout[key] for key in ("ranks", "ranks_per_node"))
        )
        if is_same:
            return manifest.for_rank(self._world.rank)
        self._reporter.notice(
            "the checkpoint's replicas differ, and the ranks, the backend or its options have changed, so every "
            "replica continues from the weights and optimizer state of the first"
        )
        return manifest

    def _load(self, manifest: Manifest | None) -> tuple[Engine, World]:
        setup, start, checkpoint, groups = self.setup, self._start, None, None
        if manifest is not None:
            refuse(continuing.model_problems(setup.blueprint, manifest, self._job.allow_change))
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

    def _announce(self) -> None:
        setup, course, plan = self.setup, self.course, self.course.plan
        counts = counts_of(setup.blueprint, course)
        sizes = {f"count.{name}": count for name, count in (counts | {"ranks": setup.layout.ranks}).items()}
        run = Run(
            recipe=setup.recipe,
            folder=self.folder.local,
            url=None if self.folder.path.is_local else str(self.folder.path),
            id=self._run_id,
            layout=setup.layout,
            start_step=self._start.step,
            is_new_branch=self._start.branching,
            total_steps=plan.steps,
            summary=summarise(setup, course, is_resumed=self._start.own is not None),
            counts=counts,
            settings=dict(flattened(stored_form(setup.recipe))) | sizes,
            records=partial(read_records, self.folder.local),
        )
        try:
            begin = partial(self.folder.begin, run, self._launched, course.history, self._environment, self._job.team)
            from_first(self._world, begin)
            self._reporter.started(run, max(course.first.period.compared_since, course.history.first_step))
        except OSError as error:
            raise RunError(f"cannot write to {self.folder.local}: {error}; make room, and launch again") from None
        notices = [too_few_cores(self._world), *notices_of(setup.task, setup.blueprint, setup.optimizer_traits)]
        notices += continuing.course_notices(course, self._start)
        if setup.spec.exact and self._world.device.type == "cpu" and (idle := idle_cores(self._world)):
            notices.append(
                f"an exact run takes one core for each rank, and leaves {idle} idle; raise --nproc to use them"
            )
        if (manifest := self._start.manifest) is not None:
            notices.append(continuing.rate_jump(manifest, self.loop.schedule))
            notices += environment.changes(manifest.environment, self._environment, setup.recipe.train.exact)
        for key in environment.replaced_models(self._environment, self._job.started_from):
            if key not in (held.companion.key for held in setup.blueprint.pretrained.values()):
                notices.append(
                    f"{key} now holds other weights; the run resumes from its checkpoint, which came from the old ones"
                )
        for notice in filter(None, notices):
            self._reporter.notice(notice)

    def finish(self, precision: str) -> Result:
        trainer, folder = self.loop.trainer, self.folder
        finished, shipped = trainer.has_finished, shipped_step(trainer.progress, self._job.recipe.checkpoint.ship)
        watchdog.stop()  # the other ranks have only to wait, for as long as the model takes to write
        result = Result(
            folder=folder.path.path,
            step=trainer.progress.step,
            finished=finished,
            signal=None if finished else self.checkpointing.signal or None,
            best_step=trainer.progress.best_step,
            keeps_best=finished and folder.checkpoint(trainer.progress.best_step or 0).exists(),
            model_step=shipped if finished else None,
            merged=finished and write_models(folder, trainer, shipped, precision),
        )
        if trainer.world.rank == 0:
            folder.note_stop()
        if trainer.world.rank == 0 and finished:
            is_resumed, has_own_objects = self._start.own is not None, bool(self._job.plugins.value)
            ending = Ending(result, self.course, trainer.model, self._reporter.evaluations, is_resumed, has_own_objects)
            result = replace(result, summary=ending.lines())
        self._reporter.finished(result)
        trainer.world.barrier()
        return result
