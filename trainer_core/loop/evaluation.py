"""The loss over the first rows of a split, each counted once."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import nn

from trainer_core.errors import blaming
from trainer_core.interfaces.backend import Engine
from trainer_core.interfaces.task import Rows, Task
from trainer_core.launch import watchdog
from trainer_core.launch.world import World
from trainer_core.loop.feed import fed, micro_batches


def evaluate(task: Task, engine: Engine, model: nn.Module, world: World, rows: Rows) -> dict[str, float]:
    numbers = range(min(len(rows), task.recipe.eval.max_samples))
    sums: dict[str, torch.Tensor] = defaultdict(partial(torch.zeros, (), dtype=torch.float64, device=world.device))
    weight = 0.0
    never_train = [module for module in model.modules() if not module.training]
    model.eval()
    try:
        with torch.no_grad(), blaming("data.valid"):
            for part in fed(task, micro_batches(task, rows.__getitem__, numbers, world)):
                output = engine.evaluate(partial(task.loss, batch=part.on(world.device)))
                for name, total in {"loss": output.loss, **output.metrics}.items():
                    sums[name] += 0.0 if part.filler else total
                weight += part.size.weight
                watchdog.beat()
    finally:
        model.train()
        for module in never_train:
            module.training = False
    count = _over_replicas(weight, world)
    scores = {name: float(_over_replicas(total.item(), world) / count) for name, total in sums.items()}
    if task.loss_is_log_perplexity:
        scores["perplexity"] = math.exp(scores["loss"]) if scores["loss"] < 700 else math.inf
    return scores


def _over_replicas(own: float, world: World) -> Any:
    """Not MeanMetric, which either drops a NaN or, told not to, ignores the weights."""
    from torchmetrics import SumMetric  # a second to import, which a run's start need not wait for

    def summed(state: torch.Tensor, group: object = None) -> list[torch.Tensor]:
        # Its own sync would count twice the ranks that share rows.
        return [torch.tensor(world.sum_over_replicas([state.item()])[0], dtype=torch.float64)]

    metric = SumMetric(nan_strategy="disable", dist_sync_fn=summed, distributed_available_fn=lambda: True)
    metric.set_dtype(torch.float64).update(own)
    return metric.compute()
