"""Evaluating a checkpoint outside its run. Nothing is written."""

import json
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

import torch
from tqdm import tqdm

from indexed_data.streams import tell
from trainer_core.errors import RunError, UserError, refuse
from trainer_core.loop.answering import answer
from trainer_core.loop.benchmarking import Benchmarks
from trainer_core.loop.evaluation import evaluate
from trainer_core.loop.reporter import without_infinities
from trainer_core.loop.rolling_out import Halted, Roller
from trainer_core.models import generation
from trainer_core.plugins.backend import Layout
from trainer_core.plugins.observer import Record
from trainer_core.plugins.registry import Registry
from trainer_core.plugins.task import Datasets, Rows, Task
from trainer_core.processes.launcher import launch
from trainer_core.processes.signals import StopFlag
from trainer_core.processes.topology import Topology
from trainer_core.processes.worker import Assignment
from trainer_core.processes.world import World
from trainer_core.recipe.schema import Generate, Recipe, located
from trainer_core.recipe.values import seconds_in
from trainer_core.rows.examples.singles import ExampleTask
from trainer_core.startup.absent_data import AbsentData
from trainer_core.startup.benchmarks.opening import check_benchmarks
from trainer_core.startup.continuing import model_problems
from trainer_core.startup.devices import choose_layout
from trainer_core.startup.loading import ContinuedReader, chosen_kernels, load_engine, load_whole
from trainer_core.startup.quiz import mean_scores, quizzes, score_fault
from trainer_core.startup.setup import Setup
from trainer_core.storage.checkpoints.manifest import ASSETS, Manifest
from trainer_core.storage.checkpoints.reader import CheckpointReader


def score_checkpoint(
    recipe: Recipe, manifest: Manifest, nproc: int | None, generate: Generate | None = None, reads_data: bool = True
) -> tuple[list[Record], list[Record]]:
    """A record for each split and benchmark and, given `generate`, the answers that the model wrote."""
    topology, registry = Topology(nproc=nproc), Registry(recipe.plugins)
    with located(recipe):
        absent = AbsentData(recipe, registry)
        refuse(absent.problems if reads_data else ())
        layout = choose_layout(recipe, topology)
        setup = Setup(recipe, registry, layout, continued=True)
        refuse(model_problems(setup.blueprint, manifest))
        on_ranks = generate if type(setup.task).answers in (Task.answers, ExampleTask.answers) else None
        if reads_data:
            if not _splits(datasets := setup.task.datasets()) and (generate or not recipe.eval.benchmarks):
                raise UserError("this run has no validation or test data; add data.valid=PATH to the command")
            quizzes(setup.task, setup.model, datasets, on_ranks)
        check_benchmarks(setup.task, setup.model, manifest)
    work = partial(_score, recipe, layout, manifest, on_ranks, reads_data)
    assignment = Assignment(work, layout.device, seconds_in(recipe.train.hang_timeout), saves_on_signal=False)
    records, written = launch(assignment, topology, layout.ranks_per_node)
    if generate and not on_ranks:
        splits = [record["split"] for record in records if record["split"] in ("valid", "test")]
        written = _own_answers(setup, manifest, splits, generate.max_new_tokens)
    if fault := score_fault(answers := [*chain(*written.values())]):
        tell(f"note: {fault}")
    means = {split: mean_scores(found) for split, found in written.items()}
    return [without_infinities(record | means.get(record["split"], {})) for record in records], answers


def _own_answers(setup: Setup, manifest: Manifest, splits: list[str], max_new_tokens: int) -> dict[str, list[Record]]:
    """Of a task that writes them itself: in this process, with whole weights, and so without an engine."""
    reader, device = (
        ContinuedReader(CheckpointReader(manifest, with_optimizer=False), setup.blueprint),
        setup.layout.device,
    )
    dtype = setup.spec.dtype if device == "cuda" or setup.blueprint.quantized else torch.float32
    model = load_whole(setup.blueprint, reader, device, dtype).eval()

    def answers_to(split: str) -> list[Record]:
        found = tqdm(setup.task.answers(model, split, max_new_tokens), split, unit=" answers", disable=None)
        return [{"split": split, **one} for one in found]

    return {split: answers_to(split) for split in splits}


def _splits(datasets: Datasets) -> dict[str, Rows]:
    parts = {f"valid/{name}": rows for name, rows in datasets.valid_parts.items()}
    named = {"valid": datasets.valid, **parts, "test": datasets.test}
    return {name: rows for name, rows in named.items() if rows is not None and len(rows)}


def _score(
    recipe: Recipe,
    layout: Layout,
    manifest: Manifest,
    generate: Generate | None,
    reads_data: bool,
    world: World,
    flag: StopFlag,
) -> tuple[list[Record], dict[str, Any]]:
    setup = Setup(recipe, Registry(recipe.plugins), layout, continued=True)
    engine, world = load_engine(
        setup.backend, setup.blueprint, setup.spec, world, CheckpointReader(manifest, with_optimizer=False)
    )
    step, roller = manifest.progress.step, Roller(setup, engine, world, manifest.plan.steps)

    def scores(split: str, rows: Rows) -> dict[str, float]:
        if not setup.task.rolls_out:
            return evaluate(setup.task, engine, setup.model, world, rows)
        try:
            return dict(roller.held_out(setup.task, rows, step, split).metrics)
        except Halted as halt:
            raise halt.cause from None

    with closing(engine), closing(setup.task), chosen_kernels(world.device, setup.spec):
        stops = partial(_exported_stops, manifest)
        benchmarks = Benchmarks(setup.task, engine, setup.model, world, flag, stops, manifest)
        faults: list[str] = []
        scored = benchmarks.records(step, manifest.plan, faults.append)
        if fault := world.gather(faults)[0]:
            raise RunError(fault[0])
        if not reads_data:
            return scored, {}
        datasets = setup.task.datasets()
        records: list[Record] = [
            {"kind": "eval", "step": step, "split": split} | scores(split, rows)
            for split, rows in _splits(datasets).items()
        ]
        asked = quizzes(setup.task, setup.model, datasets, generate)
        return records + scored, {split: answer(quiz, engine, setup.model, world) for split, quiz in asked.items()}


def _exported_stops(manifest: Manifest) -> list[int]:
    """The task would need its data to find them."""
    file = manifest.folder / ASSETS / generation.FILE
    ends = json.loads(file.read_bytes()).get("eos_token_id") if file.is_file() else None
    return [ends] if isinstance(ends, int) else ends or []
