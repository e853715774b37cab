"""Estimates the memory, traffic and time of each engine and layout, without loading any weights."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, dataclass
from operator import methodcaller
from statistics import fmean
from typing import Any

import psutil
import torch
from transformers import PreTrainedConfig

from trainer_core.errors import UserError, blaming
from trainer_core.estimate.activations import Activations, measure_activations
from trainer_core.estimate.tower import with_tower
from trainer_core.generate.generator import generating_bytes
from trainer_core.model.experts import expert_choices, stacked_weights
from trainer_core.model.processor import PREFIX
from trainer_core.parallel.traffic import Traffic
from trainer_core.plugins.backend import Backend, Layout, ModelSize, StepSize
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
_NEARLY_AS_FAST = 1.1


@dataclass(frozen=True)
class Estimate:
    env: str
    options: Mapping[str, Any]
    micro_batch: int
    recompute_every: int
    offloads_activations: bool
    bytes: int
    host_bytes: int
    """The offloaded activations of one device."""
    traffic: Traffic
    """What each device sends in a step."""
    slowdown: float
    """A step's time as a multiple of that of its useful arithmetic on all devices. Idle devices, recomputed
    activations and a link that cannot keep up raise it. It is 1 if the GPU is not known."""
    idle: int
    """How many devices get no row in a step."""

    @property
    def offloads_optimizer(self) -> bool:
        return bool(self.options.get("offload"))


@dataclass(frozen=True)
class Speeds:
    """The FLOP/s that a device reaches, and the bytes that it can send each second."""

    flops: float
    within_node: float
    between_nodes: float


class Planner:
    def __init__(
        self,
        recipe: Recipe,
        registry: Registry,
        layout: Layout,
        device_memory: int | None = None,
        open_data: Callable[[Task], Datasets] = methodcaller("datasets"),
        speeds: Speeds | None = None,
    ) -> None:
        self._speeds, self._open_data = speeds, open_data
        self._recipe, self._registry, self._layout = recipe, registry, layout
        self.device_memory = device_memory or _memory_here(layout)
        self.setup = setup = Setup(recipe, registry, layout, continued=True)
        self._group = setup.task.sampling.group if setup.task.sampling else 1
        """The rows that train for each one that is read."""
        self.datasets = open_data(setup.task)
        self.plan = make_plan(recipe, self.datasets, Plan(), Progress())
        with blaming("data.train"):
            count = min(self.plan.rows, 32)
            rows = (
                self.datasets.typical_rows() if self.datasets.typical_rows else self.datasets.train(count, recipe.seed)
            )
            batches = [setup.task.collate([rows[number]]) for number in range(min(count, len(rows)))]
        self._longest = max(batches, key=lambda batch: setup.task.measure(batch).tokens)
        self._longest = {name: tensor for name, tensor in self._longest.items() if not name.startswith(PREFIX)}
        self._pixels = max(batch.get(f"{PREFIX}pixel_values", torch.empty(0)).numel() for batch in batches)
        self.fill = fmean(setup.task.measure(batch).tokens for batch in batches) / recipe.data.seq_len
        """A row's mean number of tokens divided by `data.seq_len`. Both sides of a pair count."""
        self._measured: dict[bool, Activations] = {}
        self.guessed_because = self.activations(setup.backend).guessed_because
        blocks = [sum(p.numel() for p in setup.model.get_submodule(name).parameters()) for name in setup.spec.blocks]
        self.parameters, self.trained = setup.blueprint.weights, setup.blueprint.trained_weights
        self._blocks = max(blocks, default=0), setup.blueprint.held_weights - sum(blocks)
        self._largest = max((one.numel() for one in setup.model.parameters() if one.requires_grad), default=0)
        self._experts = sum(one.numel() for one in stacked_weights(setup.model).values())
        self._is_adamw = recipe.optimizer.name.lower() in ("adam", "adamw") and not setup.spec.own_optimizer
        self._choices, config = expert_choices(setup.model), getattr(setup.model, "config", None)
        self._width = getattr(config.get_text_config(), "hidden_size", 0) if isinstance(config, PreTrainedConfig) else 0

    def for_recipe(self, recipe: Recipe) -> "Planner":
        return Planner(recipe, self._registry, self._layout, self.device_memory, self._open_data, self._speeds)

    def activations(self, backend: Backend) -> Activations:
        recipe, layout = self._recipe, self._layout
        autocasts = backend.autocasts() and layout.precision != "fp32" and not recipe.train.exact
        if autocasts not in self._measured:
            plain = recipe.model.model_copy(update={"activation_checkpointing": False, "offload_activations": False})
            trial = Setup(recipe.model_copy(update={"model": plain}), self._registry, layout, continued=True)
            found = measure_activations(trial.task, trial.model, trial.spec, layout.device, self._longest, autocasts)
            self._measured[autocasts] = with_tower(found, trial.model, self.setup.spec, self._pixels)
        return self._measured[autocasts]

    @property
    def guess_notice(self) -> str:
        return (
            f"activations are a rough guess from the model's sizes, since a trial pass failed ({self.guessed_because})"
        )

    def fits(self, estimate: Estimate) -> bool:
        return estimate.bytes <= USABLE * self.device_memory

    def as_written(self) -> Estimate:
        recipe = self._recipe
        options = recipe.backends.get(recipe.env) or {}
        return self._sized(recipe.env, options, recipe.model.recompute_every, recipe.model.offload_activations)

    def variants(self, recompute_every: int, offloads: bool = False, largest_batch: bool = False) -> Iterator[Estimate]:
        """Yields an estimate for each sharding option of each installed backend that can run the recipe."""
        for env in sorted(self._registry.names("backends"), key=lambda name: name != self._recipe.env):
            try:
                offered = type(self._backend(env, {})).variants
                possible = [options for options in offered if self._can_run(self._backend(env, options))]
            except UserError:
                continue
            for options in possible:
                yield self._sized(env, options, recompute_every, offloads, largest_batch)

    def _can_run(self, backend: Backend) -> bool:
        setup = self.setup
        if self._recipe.train.exact and backend.why_not_exact():
            return False
        needs = {self._layout.precision, *setup.optimizers.needs()}
        if setup.blueprint.quantized:
            needs.add("quantize")
        return not needs & backend.limits().keys() and not list(backend.check(setup.model, setup.spec, self._layout))

    def recommended(self) -> Estimate | None:
        """Returns the recipe's own settings or a variant that fits, or None.

        Of those that are about as fast as the fastest, it takes the recipe's own. Otherwise it prefers variants
        without an offloaded optimizer, without offloaded activations, without tensor or context parallelism, of the
        recipe's engine, and with less traffic.
        """
        own = [found] if self.fits(found := self.as_written()) else []
        if own and found.slowdown <= _NEARLY_AS_FAST:
            return found
        ways = (0, False), (1, False), (1, True)
        fitting = [found for way in ways for found in self.variants(*way, largest_batch=True) if self.fits(found)]
        least = min(map(_offloading, fitting), default=None)
        fitting = own + [found for found in fitting if _offloading(found) == least]
        fastest = min((found.slowdown for found in fitting), default=1.0)
        fast = [found for found in fitting if found.slowdown <= _NEARLY_AS_FAST * fastest]
        return own[0] if own and own[0] in fast else min(fast, key=self._drawbacks, default=None)

    def _drawbacks(self, found: Estimate) -> tuple[float, ...]:
        splits_rows = self._backend(found.env, found.options).ranks_per_replica() > 1
        return (
            (splits_rows, found.env != self._recipe.env, sum(astuple(found.traffic)))
            if self._speeds
            else (splits_rows,)
        )

    def _backend(self, env: str, options: Mapping[str, Any]) -> Backend:
        """The recipe's options that no variant sets stay, as they do in a launch with the recommended arguments."""
        varied = {key for variant in self._registry.find("backends", env, "env").variants for key in variant}
        kept = {key: value for key, value in (self._recipe.backends.get(env) or {}).items() if key not in varied}
        return self._registry.backend(self._recipe.model_copy(update={"backends": {env: kept | dict(options)}}), env)

    def _sized(
        self, env: str, options: Mapping[str, Any], every: int, offloads: bool, largest_batch: bool = False
    ) -> Estimate:
        backend, asked = self._backend(env, options), self._recipe.train.micro_batch
        ways, parts = backend.ranks_per_replica(), backend.ranks_per_row()
        batch, ranks = self._recipe.train.global_batch * self._group, self._layout.ranks
        rows = math.ceil(batch / (ranks // ways))
        sizes = range(rows, 0, -1) if largest_batch or asked == "auto" else [min(int(asked), rows)]
        gathered = self.setup.optimizers.scratch_bytes(self._layout, backend.copies(self._layout))
        activations, on_host = self.activations(backend), offloads and self._layout.device == "cuda"
        fixed = _OVERHEAD[self._layout.device] + self.setup.task.held_bytes()
        for micro_batch in sizes:
            size = ModelSize(
                trained=self.trained,
                frozen=self.setup.blueprint.held_weights - self.trained,
                largest_block=self._blocks[0],
                outside_blocks=self._blocks[1],
                state_per_weight=self.setup.state_per_weight,
                itemsize=self.setup.spec.dtype.itemsize,
                accumulates=micro_batch < rows,
                experts=self._experts,
                is_adamw=self._is_adamw,
                largest_tensor=self._largest,
            )
            memory = backend.memory(size, self._layout)
            held = micro_batch / parts
            inputs = held * activations.blocks * activations.block_input * offloads
            saved = activations.peak(held, every, ways // parts, offloads, memory.block_buffers)
            computing = memory.computing + saved + inputs * (not on_host)
            # The first block's backward pass comes when nearly all gradients are there.
            last = activations.in_a_block(held, ways // parts, offloads) + memory.block_buffers
            updating = memory.updating + max(gathered + memory.update_buffers, activations.scratch(held), last)
            peak = max(computing, updating) + fixed
            if peak <= USABLE * self.device_memory:
                break
        generating = memory.computing + memory.block_buffers + self._generating(backend, math.ceil(rows / self._group))
        peak = max(peak, generating + fixed)
        passes, tokens = math.ceil(rows / micro_batch), rows * self.fill * self._recipe.data.seq_len
        step = StepSize(
            micro_batches=passes,
            tokens=tokens / passes,
            layers=len(self.setup.spec.blocks),
            width=self._width,
            expert_choices=self._choices,
            recomputed=1 / every if every else 0.0,
        )
        traffic = backend.traffic(size, step, self._layout)
        # All wait for the replica with the most rows, and a forward pass is a third of the arithmetic.
        slowdown = self._slowdown(traffic, computing=rows * (ranks // ways) / batch * (1 + step.recomputed / 3))
        idle, on_host_bytes = max(ranks - batch * ways, 0), int(inputs * on_host)
        return Estimate(env, options, micro_batch, every, offloads, int(peak), on_host_bytes, traffic, slowdown, idle)

    def _generating(self, backend: Backend, rows: int) -> int:
        """Returns the memory for generating a batch. The gathered weights count only if they are not optional."""
        if (how := self.setup.task.sampling) is None or not hasattr(self.setup.model, "config"):
            return 0
        prompts, itemsize = min(rows, how.prompts_at_once), self.setup.spec.dtype.itemsize
        length = self._recipe.data.seq_len - how.max_new_tokens
        # A continued answer has a prompt of its own, and its cache is copied. One that joins a batch is padded.
        asked, answers = (
            (prompts * how.group, 2 * prompts * how.group) if how.continues else (prompts, prompts * how.group)
        )
        sizes = (asked, length), (answers, how.max_new_tokens * (2 if prompts < rows and not how.continues else 1))
        is_gathered = how.gather is True and backend.copies(self._layout) < self._layout.ranks
        return generating_bytes(self.setup.model.config, itemsize, *sizes) + is_gathered * self.parameters * itemsize

    def _slowdown(self, traffic: Traffic, computing: float) -> float:
        """Takes the links to work beside each other and beside the arithmetic, so the slowest of them sets the pace."""
        if (speeds := self._speeds) is None:
            return 1.0
        rows = self._recipe.train.global_batch * self._group
        tokens = rows * self.fill * self._recipe.data.seq_len / self._layout.ranks
        sending = max(traffic.within_node / speeds.within_node, traffic.between_nodes / speeds.between_nodes)
        return max(computing, sending * speeds.flops / (tokens * self.setup.blueprint.flops_per_token()))


def _offloading(found: Estimate) -> tuple[bool, bool]:
    return found.offloads_optimizer, found.offloads_activations


def _memory_here(layout: Layout) -> int:
    if layout.device == "cuda":
        return int(torch.cuda.get_device_properties(0).total_memory)
    return int(psutil.virtual_memory().total // layout.ranks_per_node)
