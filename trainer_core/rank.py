"""What each rank does with a job, from opening the run folder to writing the finished model."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from trainer_core.checkpoints.export import export_model
from trainer_core.checkpoints.finding import newest_whole, reading
from trainer_core.checkpoints.manifest import Manifest
from trainer_core.checkpoints.reader import CheckpointReader
from trainer_core.checkpoints.room import check_room
from trainer_core.checkpoints.saver import Saver
from trainer_core.errors import RunError, locating, refuse
from trainer_core.files import whole_folder
from trainer_core.interfaces.backend import Layout
from trainer_core.interfaces.observer import Result, Run
from trainer_core.job import Job
from trainer_core.launch import watchdog
from trainer_core.launch.cores import too_few_cores
from trainer_core.launch.signals import StopFlag
from trainer_core.launch.world import World, from_first
from trainer_core.loop.memory import explaining_out_of_memory
from trainer_core.loop.progress import Progress
from trainer_core.loop.reporter import Reporter
from trainer_core.loop.training import Training
from trainer_core.loop.usage import flops_per_token
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.changes import refused_changes
from trainer_core.run_folder.folder import RunFolder
from trainer_core.run_folder.rank_log import rank_log
from trainer_core.run_folder.sharing import check_shared
from trainer_core.speed.allocator import allocating, for_training
from trainer_core.speed.cpu_half import usable_half
from trainer_core.speed.cpu_products import fast_products
from trainer_core.startup import continuing, environment
from trainer_core.startup.loading import load_engine
from trainer_core.startup.notices import notices_of
from trainer_core.startup.setup import Setup
from trainer_core.startup.summary import counts_of, summarise


def run_rank(job: Job, layout: Layout, world: World, flag: StopFlag) -> Result:
    layout = replace(layout, ranks=world.size, ranks_per_node=world.local_size)
    with ExitStack() as cleanup, locating(job.recipe._places), explaining_out_of_memory():
        rank = _Rank(job, world, cleanup)
        training = rank.prepare(layout, flag)
        rank.announce(training)
        with allocating(for_training(world.device.type, world.size, training.setup.blueprint.weights)):
            training.run()
        return _finish(training, rank.folder)


class _Rank:
    def __init__(self, job: Job, world: World, cleanup: ExitStack) -> None:
        """Opens the run folder, and finds the checkpoint to start from."""
        self._job, self._world, self._cleanup = job, world, cleanup
        self.folder = folder = RunFolder(job.folder)
        self._registry = Registry(job.recipe.plugins, job.plugins.value)
        self._reporter = reporter = Reporter(job.recipe, self._registry, world.rank == 0, cleanup)
        state = from_first(world, lambda: cleanup.enter_context(folder.opened(job, reporter.notice)))
        check_shared(folder, world, reporter.notice)
        cleanup.enter_context(rank_log(folder.path / "logs", world.rank))
        self._run_id, self._manifest = state["id"], newest_whole(folder, state["saved"], world, reporter.notice)
        self._branching = self._manifest is None and state["origin"] is not None
        if self._branching:
            self._manifest = cleanup.enter_context(reading(Path(state["origin"]), world))
        elif self._manifest is not None:
            refuse(refused_changes(self._manifest.recipe, job.recipe, job.allow_change, self._registry.task_options))

    def prepare(self, layout: Layout, flag: StopFlag) -> Training:
        job, manifest, reporter, cleanup = self._job, self._manifest, self._reporter, self._cleanup
        setup = Setup(job.recipe, self._registry, layout, continued=manifest is not None)
        cleanup.enter_context(fast_products(self._world.device))
        cleanup.enter_context(usable_half(self._world.device, setup.spec.dtype))
        progress, checkpoint, groups = Progress(), None, None
        if manifest is not None:
            refuse(continuing.model_problems(setup, manifest))
            keeps_state = continuing.keeps_optimizer_state(setup, manifest, job, self._branching, reporter.notice)
            checkpoint, groups = CheckpointReader(manifest, keeps_state), keeps_state and manifest.optimizer_groups
            progress = _taken_over(setup, manifest, self._branching)
        # Not beside the loading: both import, and both may draw from the process's random generators.
        datasets = setup.task.datasets()
        engine, world = load_engine(setup, self._world, checkpoint)
        cleanup.callback(engine.close)
        setup.group_state.restore(groups or [])
        plan = continuing.plan_run(job, self._registry, datasets, manifest, self._branching)
        setup.compile_if_wanted(plan.rows * job.recipe.data.seq_len * flops_per_token(setup), reporter.notice)
        if len(set(world.gather(datasets.fingerprint))) > 1:
            raise RunError("the nodes hold different data under data.train; copy the same files to each")
        from_first(world, lambda: check_room(setup, self.folder.path, progress.step, plan.steps, reporter.notice))
        saver = Saver(setup, engine, world, plan, self.folder, progress.step, reporter.saved, reporter.notice)
        cleanup.push(saver.close)
        return Training(
            job=job,
            setup=setup,
            world=world,
            engine=engine,
            datasets=datasets,
            plan=plan,
            schedule=continuing.schedule_of(job.recipe, plan),
            progress=progress,
            saver=saver,
            reporter=reporter,
            flag=flag,
        )

    def announce(self, training: Training) -> None:
        setup, datasets, plan = training.setup, training.datasets, training.plan
        run = Run(
            recipe=setup.recipe,
            folder=self.folder.path,
            id=self._run_id,
            layout=setup.layout,
            start_step=training.progress.step,
            total_steps=plan.steps,
            summary=summarise(setup, datasets, plan),
            counts=counts_of(setup, datasets, plan),
        )
        try:
            from_first(self._world, lambda: self.folder.begin(run))
            self._reporter.started(run)
        except OSError as error:
            raise RunError(f"cannot write to {self.folder.path}: {error}; make room, and launch again") from None
        notices = [too_few_cores(self._world), *notices_of(setup)]
        if (manifest := self._manifest) is not None:
            notices.append(continuing.rate_jump(manifest, training.schedule))
            notices += environment.changes(manifest.environment, training.saver.environment)
        for notice in filter(None, notices):
            self._reporter.notice(notice)


def _taken_over(setup: Setup, manifest: Manifest, branching: bool) -> Progress:
    progress, scale = manifest.progress, setup.spec.loss_scale
    same_start = manifest.recipe["train"]["loss_scale"] == setup.recipe.train.loss_scale
    if scale.window is not None and progress.loss_scale is not None and same_start:
        scale.value, scale.good_steps = progress.loss_scale, progress.steps_at_scale
    return replace(progress, best_step=None, best_loss=None) if branching else progress


def _finish(training: Training, folder: RunFolder) -> Result:
    step, world = training.progress.step, training.world
    finished = step == training.plan.steps
    result = Result(
        folder=folder.path, step=step, finished=finished, signal=None if finished else training.signal or None
    )
    watchdog.stop()  # the other ranks have only to wait, for as long as the model takes to write
    if finished and world.rank == 0:
        try:
            with whole_folder(folder.path / "model") as scratch:
                export_model(Manifest.read(folder.checkpoint(step)), scratch)
            folder.update(finished=True)
        except OSError as error:
            raise RunError(f"cannot write {folder.path / 'model'}: {error}; make room, and launch again") from None
    training.reporter.finished(result)
    world.barrier()
    return result
