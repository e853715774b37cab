"""One step: a global batch, one sum over one count, one update."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

from trainer_core.interfaces.backend import Engine, Update
from trainer_core.interfaces.task import BatchSize, Task
from trainer_core.launch import watchdog
from trainer_core.launch.world import World
from trainer_core.loop.feed import MicroBatch
from trainer_core.loop.randomness import seed_generators
from trainer_core.seeds import derive_seed


@dataclass(frozen=True)
class Outcome:
    size: BatchSize
    update: Update | None = None
    """None if no update was tried."""
    loss: float = math.nan
    metrics: dict[str, float] = field(default_factory=dict)


def whole_size(parts: Sequence[MicroBatch] | None, world: World) -> BatchSize | None:
    """Of the global batch. None on every rank if any could not read its part, and so gives None."""
    counted = [] if parts is None or world.rank % world.ranks_per_replica else parts
    own = [sum(getattr(part.size, name) for part in counted) for name in ("weight", "tokens", "label_tokens")]
    failed, weight, tokens, label_tokens = world.sum([parts is None, *own])
    return None if failed else BatchSize(weight, int(tokens), int(label_tokens))


def take_step(
    task: Task, engine: Engine, world: World, parts: Sequence[MicroBatch], size: BatchSize, step: int, lr: float
) -> Outcome:
    weight = size.weight
    if not weight or step in task.recipe.train.skip_steps:
        return Outcome(size)
    seed_generators(derive_seed(task.recipe.seed, "dropout", step, world.data_rank), world.device)
    sums: dict[str, torch.Tensor] = {}

    def loss_of(part: MicroBatch, model: nn.Module) -> torch.Tensor:
        output = task.loss(model, part.on(world.device))
        for name, value in {"loss": output.loss, **output.metrics}.items():
            total = sums.setdefault(name, torch.zeros((), dtype=torch.float64, device=world.device))
            if not part.filler:
                total += value.detach()
        # Engines average over replicas. An infinite loss can have a finite gradient, which must not be applied either.
        share = 0.0 if part.filler else world.data_size / weight
        return output.loss * torch.where(output.loss.isfinite(), share, torch.nan)

    for part in parts:
        engine.accumulate(partial(loss_of, part), last=part is parts[-1])
        watchdog.beat()
    names = sorted(sums)
    own_totals = _sent_to_host(torch.stack([sums[name] for name in names]))
    update = engine.step(lr)
    totals = world.sum_over_replicas(own_totals())
    means = {name: total / weight for name, total in zip(names, totals, strict=True)}
    return Outcome(size, update, means.pop("loss"), means)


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
