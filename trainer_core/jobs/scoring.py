"""Evaluating a checkpoint outside its run. Nothing is written."""

from contextlib import closing
from functools import partial
from itertools import chain
from statistics import mean

import torch
from tqdm import tqdm

from trainer_core.errors import UserError, refuse
from trainer_core.loop.evaluation import evaluate
from trainer_core.loop.reporter import without_infinities
from trainer_core.plugins.backend import Layout
from trainer_core.plugins.observer import Record
from trainer_core.plugins.registry import Registry
from trainer_core.plugins.task import Datasets, Rows, Task
from trainer_core.processes.launcher import launch
from trainer_core.processes.signals import StopFlag
from trainer_core.processes.topology import Topology
from trainer_core.processes.worker import Assignment
from trainer_core.processes.world import World
from trainer_core.recipe.schema import Recipe, located
from trainer_core.recipe.values import seconds_in
from trainer_core.startup.continuing import model_problems
from trainer_core.startup.devices import choose_layout
from trainer_core.startup.loading import ContinuedReader, chosen_kernels, load_engine, load_whole
from trainer_core.startup.setup import Setup
from trainer_core.storage.checkpoints.manifest import Manifest
from trainer_core.storage.checkpoints.reader import CheckpointReader


def score_checkpoint(
    recipe: Recipe, manifest: Manifest, nproc: int | None, max_new_tokens: int | None = None
) -> tuple[list[Record], list[Record]]:
    """A record for each split and, given `max_new_tokens`, the answers that the model wrote."""
    topology, registry = Topology(nproc=nproc), Registry(recipe.plugins)
    with located(recipe):
        registry.check(recipe)
        layout = choose_layout(recipe, topology)
        setup = Setup(recipe, registry, layout, continued=True)
        refuse(model_problems(setup.blueprint, manifest))
        if max_new_tokens and type(setup.task).answers is Task.answers:
            setup.task.answers(setup.model, "valid", max_new_tokens)  # which refuses, before anything slow
        if not _splits(setup.task.datasets()):
            raise UserError("this run has no validation or test data; add data.valid=PATH to the command")
    work = partial(_score, recipe, layout, manifest)
    assignment = Assignment(work, layout.device, seconds_in(recipe.train.hang_timeout), saves_on_signal=False)
    records: list[Record] = launch(assignment, topology, layout.ranks_per_node)
    if max_new_tokens is None:
        return records, []
    # In this process, with whole weights, and so without an engine.
    reader = ContinuedReader(CheckpointReader(manifest, with_optimizer=False), setup.blueprint)
    dtype = setup.spec.dtype if layout.device == "cuda" or setup.blueprint.quantized else torch.float32
    model = load_whole(setup.blueprint, reader, layout.device, dtype).eval()

    def answer(split: str) -> list[Record]:
        found = tqdm(setup.task.answers(model, split, max_new_tokens), split, unit=" answers", disable=None)
        return [{"split": split, **one} for one in found]

    written = {record["split"]: answer(record["split"]) for record in records if record["split"] in ("valid", "test")}
    shares = {split: {"exact_match": mean(float(one["correct"]) for one in found)} for split, found in written.items()}
    return [{**record, **shares.get(record["split"], {})} for record in records], [*chain(*written.values())]


def _splits(datasets: Datasets) -> dict[str, Rows]:
    parts = {f"valid/{name}": rows for name, rows in datasets.valid_parts.items()}
    named = {"valid": datasets.valid, **parts, "test": datasets.test}
    return {name: rows for name, rows in named.items() if rows is not None and len(rows)}


def _score(recipe: Recipe, layout: Layout, manifest: Manifest, world: World, _flag: StopFlag) -> list[Record]:
    setup = Setup(recipe, Registry(recipe.plugins), layout, continued=True)
    engine, world = load_engine(
        setup.backend, setup.blueprint, setup.spec, world, CheckpointReader(manifest, with_optimizer=False)
    )
    with closing(engine), chosen_kernels(world.device, setup.spec):
        return [
            without_infinities(
                {"kind": "eval", "step": manifest.progress.step, "split": split}
                | evaluate(setup.task, engine, setup.model, world, rows)
            )
            for split, rows in _splits(setup.task.datasets()).items()
        ]
