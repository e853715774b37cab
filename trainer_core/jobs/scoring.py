"""Evaluating a checkpoint outside its run. Nothing is written."""

from contextlib import ExitStack, closing
from functools import partial

from indexed_data.streams import tell
from trainer_core.errors import RunError, UserError, refuse
from trainer_core.estimate.absent_data import AbsentData
from trainer_core.evaluate.answers import question_sets, score_fault
from trainer_core.evaluate.benchmarks.opening import check_benchmarks
from trainer_core.evaluate.benchmarks.runner import Benchmarks
from trainer_core.files import counted
from trainer_core.launch.launcher import launch
from trainer_core.launch.signals import StopFlag
from trainer_core.launch.topology import Topology
from trainer_core.launch.worker import Assignment
from trainer_core.model import generation_config
from trainer_core.parallel.world import World
from trainer_core.plugins.backend import Layout
from trainer_core.plugins.callback import Trainer
from trainer_core.plugins.observer import Record
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.changes import changed_keys, covers, stored_form
from trainer_core.recipe.schema import Generate, Recipe, located
from trainer_core.recipe.values import seconds_in
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.checkpoints.plugin_state import start_callbacks
from trainer_core.run.checkpoints.reader import CheckpointReader
from trainer_core.run.phases import naming_validation
from trainer_core.startup.continuing import model_problems
from trainer_core.startup.devices import choose_layout
from trainer_core.startup.loading import chosen_kernels, load_engine
from trainer_core.startup.opening import Opener
from trainer_core.startup.setup import Setup
from trainer_core.startup.validation import Validation
from trainer_core.train.evaluator import Evaluator
from trainer_core.train.reporter import without_infinities
from trainer_core.train.rollouts import Halted, RolloutRunner

_NAME_OTHER_ROWS = ("task", "phases", "data.train", "data.valid", "data.split", "data.max_rows", "data.seq_len")


def score_checkpoint(
    recipe: Recipe, manifest: Manifest, nproc: int | None, generate: Generate | None = None, reads_data: bool = True
) -> tuple[list[Record], list[Record]]:
    """Returns a record for each split and benchmark and, given `generate`, the answers that the model generated."""
    topology, registry = Topology(nproc=nproc), Registry(recipe.plugins)
    with located(recipe):
        if reads_data or not manifest.from_folder:  # a folder that is only benchmarked has no data to check
            absent = AbsentData(recipe, registry)
            refuse(absent.problems if reads_data else ())
        layout = choose_layout(recipe, topology)
        recipe, setup = _fitted(recipe, manifest, registry, layout)
        refuse(model_problems(setup.blueprint, manifest))
        if reads_data:
            held = _validation(setup, manifest)
            if not held.splits and (generate or not recipe.eval.benchmarks):
                raise UserError("this run has no validation or test data; add data.valid=PATH to the command")
            question_sets(held.task, setup.model, held.datasets, generate)
        check_benchmarks(setup.task, setup.model, manifest)
    work = partial(_score, recipe, layout, manifest, generate, reads_data)
    assignment = Assignment(work, layout.device, seconds_in(recipe.train.hang_timeout), saves_on_signal=False)
    records, answers = launch(assignment, topology, layout.ranks_per_node)
    if fault := score_fault(answers):
        tell(f"note: {fault}")
    return [without_infinities(record) for record in records], answers


def _fitted(recipe: Recipe, manifest: Manifest, registry: Registry, layout: Layout) -> tuple[Recipe, Setup]:
    """The run's backend options may need more ranks than this command has. Those that the command gives are kept."""
    try:
        return recipe, Setup(recipe, registry, layout, continued=True)
    except UserError as error:
        is_asked = stored_form(recipe)["backends"] != stored_form(Recipe.model_validate(manifest.recipe))["backends"]
        if is_asked or not all(covers(["backends"], problem.key or "") for problem in error.problems):
            raise
    tell(
        f"note: the run's options under `backends` do not fit {counted(layout.ranks, 'rank')}, so the defaults are used"
    )
    recipe = recipe.model_copy(update={"backends": {}})
    return recipe, Setup(recipe, registry, layout, continued=True)


def _validation(setup: Setup, manifest: Manifest) -> Validation:
    """Returns the checkpoint's own validation data, unless the command's overrides select different rows."""
    period = manifest.period
    opener = Opener(setup.task, setup.registry, manifest.arrays(), is_migrated=period.is_migrated)
    if manifest.from_folder:
        found = opener.validation(0, None, is_named_anew=True)
        if period.held_out and found.digest("valid") != period.held_out.digest:
            message = "without a checkpoint, the rows that this run held out cannot be found in its data as it is now"
            raise UserError(f"{message}; add data.valid=PATH to the command")
        return found
    changed = changed_keys(manifest.recipe, setup.recipe, setup.registry.plugin_options)
    if any(covers(_NAME_OTHER_ROWS, key) for key in changed):
        return opener.validation(0, None, is_named_anew=True)
    held = period.held_out
    found = opener.validation(naming_validation(setup.recipe, period.phase), held, is_named_anew=False)
    if held and held.rows and held.data["valid"] is None and found.described().rows != held.rows:
        raise UserError("the rows that this run held out are gone from its data; put them back, or add data.valid=PATH")
    return found


def _score(
    recipe: Recipe,
    layout: Layout,
    manifest: Manifest,
    generate: Generate | None,
    reads_data: bool,
    world: World,
    flag: StopFlag,
) -> tuple[list[Record], list[Record]]:
    setup = Setup(recipe, Registry(recipe.plugins), layout, continued=True)
    weights = CheckpointReader(manifest, with_optimizer=False)
    engine, world = load_engine(setup.backend, setup.blueprint, setup.spec, world, weights)
    step, generator = manifest.progress.step, setup.generator(engine, world)
    with closing(engine), closing(setup.task), chosen_kernels(world.device, setup.spec), ExitStack() as cleanup:
        benchmarks = Benchmarks(setup.task, generator, flag, partial(_exported_stops, manifest), manifest)
        faults: list[str] = []
        scored = benchmarks.records(step, manifest.plan, faults.append)
        if fault := world.gather(faults)[0]:
            raise RunError(fault[0])
        if not reads_data:
            return scored, []
        held = _validation(setup, manifest)
        held.task.callback = setup.task.callback
        trainer = Trainer(
            task=held.task,
            world=world,
            engine=engine,
            model=setup.model,
            trained=setup.blueprint.trained,
            progress=manifest.progress,
            total_steps=manifest.plan.steps,
            folder=manifest.folder.parent.parent.path,
            notice=lambda _: None,
        )
        for one in (held.task, *setup.callbacks.values()):
            cleanup.callback(one.close)
        start_callbacks(setup.callbacks, trainer, manifest)
        evaluator = Evaluator(
            RolloutRunner(generator, trainer.total_steps), trainer, [held], generate, list(setup.callbacks.values())
        )
        try:
            found = [evaluator.evaluate(held, split) for split in held.splits]
        except Halted as halt:
            raise halt.cause from None
        return [one.record for one in found] + scored, [answer for one in found for answer in one.answers]


def _exported_stops(manifest: Manifest) -> list[int]:
    """Reads the stop tokens from the checkpoint, because the task would need its data to find them."""
    return generation_config.stops_in(manifest.assets) if (manifest.assets / generation_config.FILE).is_file() else []
