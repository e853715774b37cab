"""The tests that every task must pass. See docs/guides/tasks.md."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch

from trainer_core.conformance import no_dropout
from trainer_core.conformance.case import require
from trainer_core.conformance.reference import ReferenceStep, largest_gaps
from trainer_core.jobs.tolerances import TOLERANCES
from trainer_core.jobs.trainer import EnvTrainer
from trainer_core.plugins.backend import Layout
from trainer_core.plugins.observer import Record
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.schema import Recipe
from trainer_core.run.records import read_records
from trainer_core.startup.loading import load_whole
from trainer_core.startup.setup import Setup

_ROWS, _STEPS = 5, 3


class TaskConformance:
    """The pytest tests that every task must pass. Subclass it under a name that starts with `Test`, and set
    `recipe`."""

    recipe: ClassVar[str | os.PathLike[str] | Mapping[str, Any]]
    """A recipe for the task, as a path or a mapping, with a tiny model and rows of different lengths. The tests replace
    its length and batch sizes."""

    def test_the_loss_is_a_sum(self, tmp_path: Path) -> None:
        """Checks that the loss, the metrics and the weight of a batch equal the sums of those of its rows."""
        recipe = self._recipe(tmp_path)
        registry = Registry(recipe.plugins)
        registry.check(recipe)
        setup = Setup(recipe, registry, Layout("cpu", "fp32", 1, 1), continued=False)
        task, model = setup.task, load_whole(setup.blueprint, setup.blueprint, "cpu", torch.float32)
        source = task.datasets().train(_ROWS, recipe.seed)
        rows = [source[number] for number in range(_ROWS)]

        def sums(some: Sequence[Any]) -> dict[str, float]:
            batch = task.collate(some)
            size, output = task.measure(batch), task.loss(model, batch)
            values = {"loss": output.loss, **output.metrics}
            return {"weight": size.weight} | {name: value.detach().item() for name, value in values.items()}

        each = [sums([row]) for row in rows]
        for name, together in sums(rows).items():
            apart = sum(one[name] for one in each)
            require(
                together == pytest.approx(apart, rel=1e-4, abs=1e-5),
                f"`{name}` is a sum over rows: {_ROWS} give {together:.6g} together and {apart:.6g} one by one",
            )

    @pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 1), (2, 2), (3, 1)])
    def test_any_micro_batch_and_ranks_give_the_same_run(self, tmp_path: Path, ranks: int, micro_batch: int) -> None:
        """Checks that the losses and gradient norms do not depend on the micro-batch size or the number of ranks."""
        whole, cut = self._launch(tmp_path / "whole", 1, _ROWS), self._launch(tmp_path / "cut", ranks, micro_batch)
        require(not any(record["skipped"] for record in (*whole, *cut)), "every step has a finite loss and gradient")
        gaps, allowed = (
            largest_gaps(cut, [ReferenceStep(one["loss"], one["grad_norm"]) for one in whole]),
            TOLERANCES["fp32"],
        )
        require(
            gaps.loss <= allowed.loss and gaps.grad_norm <= allowed.grad_norm,
            f"micro-batches of {micro_batch} on {ranks} ranks train as one batch does: the loss is off by "
            f"{gaps.loss:.1e}, and the gradient norm by a relative {gaps.grad_norm:.1e}",
        )

    def _launch(self, folder: Path, ranks: int, micro_batch: int) -> list[Record]:
        EnvTrainer(self._recipe(folder, micro_batch), nproc=ranks).fit(stop_at=_STEPS)
        return [record for record in read_records(folder) if record["kind"] == "train"]

    def _recipe(self, folder: Path, micro_batch: int = 1) -> Recipe:
        train = {"steps": _STEPS + 1, "global_batch": _ROWS, "micro_batch": micro_batch, "precision": "fp32"}
        changes = [f"train.{key}={value}" for key, value in train.items()]
        recipe = Recipe.load(self.recipe, [*changes, "device=cpu", "env=pytorch", "log.every=1", f"run_dir={folder}"])
        return recipe.model_copy(update={"plugins": [*recipe.plugins, no_dropout.__name__]})
