"""One step: a global batch, one sum over one count, one update."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from trainer_core.loop.feed import MicroBatch
from trainer_core.loop.randomness import seed_generators
from trainer_core.plugins.backend import Engine, Spec, Update
from trainer_core.plugins.task import BatchSize, Task
from trainer_core.plugins.tensors import Slices, Tensors
from trainer_core.processes import watchdog
from trainer_core.processes.world import World
from trainer_core.seeds import derive_seed


@dataclass(frozen=True)
class Outcome:
    size: BatchSize
    update: Update | None = None
    """None if no update was tried."""
    loss: float = math.nan
    metrics: dict[str, float] = field(default_factory=dict)
    added: dict[str, float] = field(default_factory=dict)
    """By plugins."""


def whole_size(parts: Sequence[MicroBatch] | None, world: World) -> BatchSize | None:
    """Of the global batch. None on every rank if any could not read its part, and so gives None."""
    counted = [] if parts is None or world.rank % world.ranks_per_replica else parts
    own = [sum(getattr(part.size, name) for part in counted) for name in ("weight", "tokens", "label_tokens")]
    failed, weight, tokens, label_tokens = world.sum([parts is None, *own])
    return None if failed else BatchSize(weight, int(tokens), int(label_tokens))


@dataclass(frozen=True)
class Stepper:
    task: Task
    engine: Engine
    world: World
    spec: Spec
    hook: Any

    def take(self, parts: Sequence[MicroBatch], size: BatchSize, step: int, lr: float) -> Outcome:
        task, world = self.task, self.world
        if not size.weight or step in task.recipe.train.skip_steps:
            return Outcome(size)
        seed_generators(derive_seed(task.recipe.seed, "dropout", step, world.data_rank), world.device)
        sums: dict[str, torch.Tensor] = {}

        def loss_of(part: MicroBatch, model: nn.Module) -> torch.Tensor:
            output = task.loss(model, batch := part.on(world.device))
            for name, value in {"loss": output.loss, **output.metrics}.items():
                total = sums.setdefault(name, torch.zeros((), dtype=torch.float64, device=world.device))
                if not part.dummy:
                    total += value.detach()
            loss = output.loss
            if (hook := self.hook.trainer_before_backward).get_hookimpls():
                tensors = self._tensors("there is none before the backward pass; ask in trainer_before_update")
                loss = sum(hook(step=step, model=model, batch=batch, loss=loss, tensors=tensors), loss)
            # Engines average over replicas. An infinite loss can have a finite gradient, which must not be applied.
            return loss * torch.where(loss.isfinite(), 0.0 if part.dummy else world.data_size / size.weight, torch.nan)

        for part in parts:
            self.engine.accumulate(partial(loss_of, part), last=part is parts[-1])
            watchdog.beat()
        names = sorted(sums)
        own_totals = _sent_to_host(torch.stack([sums[name] for name in names]))
        update, added = self._update(step, lr)
        totals = world.sum_over_replicas(own_totals())
        means = {name: total / size.weight for name, total in zip(names, totals, strict=True)}
        return Outcome(size, update, means.pop("loss"), means, added)

    def _update(self, step: int, lr: float) -> tuple[Update, dict[str, float]]:
        added: dict[str, float] = {}
        if not (hook := self.hook.trainer_before_update).get_hookimpls():
            return self.engine.step(lr), added

        def look(gradients: Slices | None) -> None:
            tensors = self._tensors(gradients or f"the backend {self.task.recipe.env} does not show them; use another")
            added.update({name: float(v) for found in hook(step=step, tensors=tensors) for name, v in found.items()})

        return self.engine.step_after(look, lr), added

    def _tensors(self, gradients: Slices | str) -> Tensors:
        names = [name for group in self.spec.groups for name in group.names]
        return Tensors(names, self.world, self.engine.weights, gradients, self.spec.loss_scale.value)


def _sent_to_host(values: torch.Tensor) -> Callable[[], list[float]]:
    """They arrive while the engine waits for its gradient's norm. The device then makes its update while the host logs
    this step and begins the next."""
    if values.is_cpu:
        return values.tolist
    copy, arrived = values.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record()

    def read() -> list[float]:
        arrived.synchronize()
        return copy.tolist()

    return read
