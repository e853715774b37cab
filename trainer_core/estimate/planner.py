"""Estimates the memory on each device for each engine and sharding stage, without loading any weights."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from operator import methodcaller
from statistics import fmean
from typing import Any

import psutil
import torch

from trainer_core.errors import UserError, blaming
from trainer_core.estimate.activations import measure_activations
from trainer_core.plugins.backend import Backend, Layout, ModelSize
from trainer_core.plugins.datasets import Datasets
from trainer_core.plugins.progress import Progress
from trainer_core.plugins.registry import Registry
from trainer_core.plugins.task import Task
from trainer_core.recipe.schema import Recipe
from trainer_core.run.plan import Plan, make_plan
from trainer_core.startup.setup import Setup

# Python, torch and transformers on a CPU; CUDA's context, cuBLAS and NCCL on a GPU.
_OVERHEAD = {"cpu": 450 * 2**20, "cuda": 1536 * 2**20}
USABLE = 0.9
"""The fraction of a device's memory that an estimate may fill. The rest is left for allocator fragmentation."""


@dataclass(frozen=True)
class Estimate:
    env: str
    options: Mapping[str, Any]
    micro_batch: int
    recompute_every: int
    bytes: int


class Planner:
    def __init__(
        self,
        recipe: Recipe,
        registry: Registry,
        layout: Layout,
        device_memory: int | None = None,
        open_data: Callable[[Task], Datasets] = methodcaller("datasets"),
    ) -> None:
        self._recipe, self._registry, self._layout = recipe, registry, layout
        self.device_memory = device_memory or _memory_here(layout)
        self.setup = setup = Setup(recipe, registry, layout, continued=True)
        self.datasets = open_data(setup.task)
        self.plan = make_plan(recipe, self.datasets, Plan(), Progress())
        with blaming("data.train"):
            count = min(self.plan.rows, 32)
            rows = (
                self.datasets.typical_rows() if self.datasets.typical_rows else self.datasets.train(count, recipe.seed)
            )
            batches = [setup.task.collate([rows[number]]) for number in range(min(count, len(rows)))]
        plain = recipe.model_copy(update={"model": recipe.model.model_copy(update={"activation_checkpointing": False})})
        longest = max(batches, key=lambda batch: setup.task.measure(batch).tokens)
        self.fill = fmean(setup.task.measure(batch).tokens for batch in batches) / recipe.data.seq_len
        """A row's mean number of tokens divided by `data.seq_len`. Both sides of a pair count."""
        trial = Setup(plain, registry, layout, continued=True)
        self._activations = measure_activations(trial.task, trial.model, trial.spec, layout.device, longest)
        self.guessed_because = self._activations.guessed_because
        blocks = [sum(p.numel() for p in setup.model.get_submodule(name).parameters()) for name in setup.spec.blocks]
        self.parameters, self.trained = setup.blueprint.weights, setup.blueprint.trained_weights
        # Only one 4-bit layer is dequantised at a time.
        self._expanded = setup.spec.dtype.itemsize * max(map(math.prod, setup.blueprint.quantized.values()), default=0)
        self._blocks = max(blocks, default=0), setup.blueprint.held_weights - sum(blocks)

    @property
    def guess_notice(self) -> str:
        return (
            f"activations are a rough guess from the model's sizes, since a trial pass failed ({self.guessed_because})"
        )

    def fits(self, estimate: Estimate) -> bool:
        return estimate.bytes <= USABLE * self.device_memory

    def as_written(self) -> Estimate:
        recipe = self._recipe
        return self._sized(
            recipe.env, recipe.backends.get(recipe.env) or {}, int(recipe.model.activation_checkpointing)
        )

    def variants(self, recompute_every: int, largest_batch: bool = False) -> Iterator[Estimate]:
        """Yields an estimate for each sharding option of each installed backend that can run the recipe."""
        for env in sorted(self._registry.names("backends"), key=lambda name: name != self._recipe.env):
            try:
                offered = type(self._backend(env, {})).variants
            except UserError:
                continue
            for options in offered:
                backend, setup = self._backend(env, options), self.setup
                if self._recipe.train.exact and backend.why_not_exact():
                    continue
                needs = {self._layout.precision, *setup.optimizers.needs()}
                if setup.blueprint.quantized:
                    needs.add("quantize")
                if not needs & backend.limits().keys() and not list(
                    backend.check(setup.model, setup.spec, self._layout)
                ):
                    yield self._sized(env, options, recompute_every, largest_batch)

    def recommended(self) -> Estimate | None:
        """Returns the recipe's own settings if they fit, or else the first variant that fits, or None.

        It prefers variants without offloading, and then those without tensor or context parallelism.
        """
        if self.fits(own := self.as_written()):
            return own
        fitting = [found for every in (0, 1) for found in self.variants(every, largest_batch=True) if self.fits(found)]
        return min(fitting, key=self._slowness, default=None)

    def _slowness(self, found: Estimate) -> tuple[bool, bool]:
        return bool(found.options.get("offload")), self._backend(found.env, found.options).ranks_per_replica() > 1

    def _backend(self, env: str, options: Mapping[str, Any]) -> Backend:
        return self._registry.backend(self._recipe.model_copy(update={"backends": {env: dict(options)}}), env)

    def _sized(self, env: str, options: Mapping[str, Any], every: int, largest_batch: bool = False) -> Estimate:
        backend, asked = self._backend(env, options), self._recipe.train.micro_batch
        ways, parts = backend.ranks_per_replica(), backend.ranks_per_row()
        rows = math.ceil(self._recipe.train.global_batch / (self._layout.ranks // ways))
        sizes = range(rows, 0, -1) if largest_batch or asked == "auto" else [min(int(asked), rows)]
        gathered = self.setup.optimizers.scratch_bytes(self._layout.ranks, backend.copies(self._layout))
        for micro_batch in sizes:
            size = ModelSize(
                trained=self.trained,
                frozen=self.setup.blueprint.held_weights - self.trained,
                largest_block=self._blocks[0],
                outside_blocks=self._blocks[1],
                state_per_weight=self.setup.state_per_weight,
                itemsize=self.setup.spec.dtype.itemsize,
                accumulates=micro_batch < rows,
            )
            memory = backend.memory(size, self._layout)
            held = micro_batch / parts
            computing = memory.computing + self._expanded + self._activations.peak(held, every, ways // parts)
            updating = memory.updating + max(gathered, self._activations.scratch(held))
            peak = max(computing, updating) + _OVERHEAD[self._layout.device]
            if self.fits(found := Estimate(env, options, micro_batch, every, int(peak))):
                break
        return found


def _memory_here(layout: Layout) -> int:
    if layout.device == "cuda":
        return int(torch.cuda.get_device_properties(0).total_memory)
    return int(psutil.virtual_memory().total // layout.ranks_per_node)
