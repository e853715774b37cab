"""Runs a few steps of a user's recipe on each engine, and compares them with plain PyTorch."""

import shutil
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from trainer_core.conformance import kept_batches, no_dropout
from trainer_core.conformance.reference import ReferenceStep, Tolerance, bits_of, largest_gaps, reference_step
from trainer_core.errors import RunError, UserError
from trainer_core.jobs.tolerances import TOLERANCES
from trainer_core.jobs.trainer import EnvTrainer
from trainer_core.launch.memory import reset_peak_memory
from trainer_core.launch.topology import Topology
from trainer_core.model.frozen import whole_models
from trainer_core.model.kernels.output_layer import forget_output_layer
from trainer_core.model.labels import Batch
from trainer_core.plugins.backend import Layout
from trainer_core.plugins.progress import Progress
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.schema import Recipe
from trainer_core.run.plan import Plan, make_plan, training_rows
from trainer_core.run.records import read_records
from trainer_core.run.schedule import schedule_of
from trainer_core.run.start import Start
from trainer_core.startup.defaults import with_defaults
from trainer_core.startup.devices import choose_layout
from trainer_core.startup.loading import load_whole
from trainer_core.startup.setup import Setup

_BYTES_PER_WEIGHT = 32  # weights, gradients and Adam in fp32, and as much again for everything else


@dataclass(frozen=True)
class Verdict:
    env: str
    gaps: Tolerance | None = None
    tokens_per_s: float = 0.0
    peak_memory: int = 0
    refusal: str | None = None
    failure: str | None = None
    same_bits: bool | None = None
    """For an exact recipe, whether every step is bitwise identical to that of a run on one rank."""


class Verification:
    def __init__(self, recipe: Recipe, scratch: Path, steps: int, nproc: int | None, layers: int | None) -> None:
        self._steps = steps
        on_gpus = recipe.device != "cpu" and torch.cuda.is_available()
        self.layout = choose_layout(recipe, Topology(nproc=nproc or (None if on_gpus else 2)))
        self.tolerance = TOLERANCES[self.layout.precision]
        values = with_defaults(recipe, Registry(recipe.plugins), Start()).model_dump(mode="json")
        values["plugins"].append(no_dropout.__name__)
        # The run stops one step early, so that nothing is evaluated or exported. The warm-up covers all its steps.
        values["train"] |= {"steps": steps + 1, "epochs": None, "tokens": None, "skip_steps": [], "spikes": None}
        values["train"] |= {"z_loss": 0, "balance_loss": 0, "balance_bias": 0}  # the plain loop has none
        values["phases"] = []
        values |= {"schedule": {"name": "constant", "warmup": steps}, "log": {}}
        values["eval"] = {"every": 0, "at_start": False}
        values["checkpoint"] = {"every": 0}
        values["observers"] = {name: name == "metrics" for name in Registry(recipe.plugins).names("observers")}
        if recipe.train.exact:
            values["train"]["micro_batch"] = recipe.train.rows_at_once  # `auto` would follow the ranks
        self._rolls_out = Registry(recipe.plugins).task(recipe).rolls_out
        if self._rolls_out:
            values["plugins"].append(kept_batches.__name__)
            values["callbacks"][kept_batches.NAME] = {}
        self._values, self._folder = values, scratch / "run"
        self._bits: list[tuple[Any, ...]] = []
        self.cut = self._cut_to_fit(layers)
        """The number of layers kept and the model's full number, or None if no layers were removed."""
        self._reference = cache(self._train_reference)

    def try_engine(self, env: str) -> Verdict:
        reset_peak_memory()
        try:
            records = self._launch(env, self.layout.ranks)
            sampled = [kept_batches.read_batches(self._folder, one["step"]) for one in records if self._rolls_out]
            same_bits = bits_of(records) == self._bits_on_one_rank(env) if self._values["train"]["exact"] else None
        except UserError as error:
            return Verdict(env, refusal=str(error))
        except RunError as error:
            return Verdict(env, failure=str(error))
        if len(records) < self._steps:
            raise KeyboardInterrupt  # only a signal stops it early
        skipped = frozenset(record["step"] for record in records if record["skipped"])
        if len(skipped) == self._steps or (skipped and self.layout.precision != "fp16"):
            return Verdict(env, failure=f"it skipped steps {sorted(skipped)} as not finite")
        speed = statistics.median(record["tokens_per_s"] for record in records[1:] or records)
        # Rounding changes a sampled token now and then, so each engine is compared on its own answers.
        expected = self._train_reference(skipped, sampled) if sampled else self._reference(skipped)
        return Verdict(env, largest_gaps(records, expected), speed, records[-1]["peak_memory"], same_bits=same_bits)

    def _launch(self, env: str, ranks: int, **changes: Any) -> list[dict[str, Any]]:
        shutil.rmtree(self._folder, ignore_errors=True)
        recipe = Recipe.load(self._values | {"env": env, "run_dir": str(self._folder)} | changes)
        EnvTrainer(recipe, nproc=ranks).fit(stop_at=self._steps)
        return list(read_records(self._folder))

    def _bits_on_one_rank(self, env: str) -> list[tuple[Any, ...]]:
        """The bits of a run on one rank. They are computed once, with the first engine that can run the recipe."""
        self._bits = self._bits or bits_of(self._launch(env, 1, backends={}))
        return self._bits

    def _setup(self) -> Setup:
        recipe = Recipe.load(self._values | {"backends": {}})  # their options may need several ranks
        return Setup(recipe, Registry(recipe.plugins), Layout(self.layout.device, "fp32", 1, 1), continued=False)

    def _cut_to_fit(self, asked: int | None) -> tuple[int, int] | None:
        setup = self._setup()
        setup.task.datasets()  # so that bad data is one error, not a refusal by each engine
        in_all = getattr(getattr(setup.model, "config", None), "num_hidden_layers", None)
        if not in_all:
            return None
        if self.layout.device == "cuda":
            memory = torch.cuda.get_device_properties(0).total_memory
        else:
            memory = psutil.virtual_memory().available // self.layout.ranks
        weights = setup.blueprint.weights
        in_layers = sum(p.numel() for name in setup.spec.blocks for p in setup.model.get_submodule(name).parameters())
        fitting = (memory / _BYTES_PER_WEIGHT - (weights - in_layers)) / max(in_layers, 1) * in_all
        if (kept := asked or max(1, int(fitting))) >= in_all:
            return None
        config, changes = setup.task.config, self._values["model"]["config"]
        changes.pop(config.attribute_map.get("num_hidden_layers"), None)
        changes["num_hidden_layers"] = kept
        if isinstance(kinds := vars(config).get("layer_types"), list):
            changes["layer_types"] = kinds[:kept]
        return kept, in_all

    def _train_reference(
        self, skipped: frozenset[int], sampled: Sequence[tuple[list[Batch], float]] = ()
    ) -> list[ReferenceStep]:
        """An fp16 overflow rightly skips a step, so the plain loop skips the same ones."""
        setup, device = self._setup(), torch.device(self.layout.device)
        recipe, task, model = (
            setup.recipe,
            setup.task,
            load_whole(setup.blueprint, setup.blueprint, device.type, torch.float32),
        )
        # Outside a run, attention and matmuls use the libraries' own kernels. This also turns the fused loss off.
        for whole in whole_models(model):
            forget_output_layer(whole)
        optimizer = setup.spec.make_optimizer(lambda group: map(model.get_parameter, group.names))
        for group in optimizer.param_groups:
            if type(optimizer) is torch.optim.AdamW or group.get("fused"):
                group.update(fused=False, foreach=False)
        datasets = task.datasets()
        plan = make_plan(recipe, datasets, Plan(), Progress())
        row, schedule, expected = training_rows(plan, datasets), schedule_of(recipe, plan), []

        def batches_of(step: int) -> tuple[list[Batch], float]:
            batches = [task.collate([row(number)]) for number in plan.rows_of(step)]
            return batches, sum(task.measure(batch).weight for batch in batches)

        def shares(step: int) -> Iterator[torch.Tensor]:
            batches, weight = sampled[step - 1] if sampled else batches_of(step)
            for batch in batches:
                yield task.loss(model, {key: value.to(device) for key, value in batch.items()}).loss.double() / weight

        for step in range(1, self._steps + 1):
            setup.spec.set_rate(optimizer, schedule.rate(step))
            limits = recipe.optimizer
            expected.append(
                reference_step(optimizer, shares(step), limits.clip_norm, limits.clip_value, step not in skipped)
            )
        return expected
