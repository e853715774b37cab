"""The loss over the first rows of a split, each counted once."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import nn

from trainer_core.interfaces.backend import Engine
from trainer_core.interfaces.task import Rows, Task
from trainer_core.launch import watchdog
from trainer_core.launch.world import World
from trainer_core.loop.feed import micro_batch, share_of
from trainer_core.prefetch import ahead


def evaluate(task: Task, engine: Engine, model: nn.Module, world: World, rows: Rows) -> dict[str, float]:
    numbers = range(min(len(rows), task.recipe.eval.max_samples))
    shares = share_of(numbers, world.data_rank, world.data_size, task.recipe.train.rows_at_once)
    parts = (micro_batch(task, [rows[number] for number in share or [0]], not share, world) for share in shares)
    sums: dict[str, Any] = defaultdict(partial(_sum_metric, world))
    weight = _sum_metric(world)
    never_train = [module for module in model.modules() if not module.training]
    model.eval()
    try:
        with torch.no_grad():
            for part in ahead(parts):
                output = engine.evaluate(partial(task.loss, batch=part.on(world.device)))
                for name, total in {"loss": output.loss, **output.metrics}.items():
                    sums[name].update(0.0 if part.filler else total.double().cpu())
                weight.update(part.size.weight)
                watchdog.beat()
    finally:
        model.train()
        for module in never_train:
            module.training = False
    scores = {name: float(total.compute() / weight.compute()) for name, total in sums.items()}
    if task.loss_is_log_perplexity:
        scores["perplexity"] = math.exp(scores["loss"]) if scores["loss"] < 700 else math.inf
    return scores


def _sum_metric(world: World) -> Any:
    """Not MeanMetric, which either drops a NaN or, told not to, ignores the weights."""
    from torchmetrics import SumMetric  # a second to import, which a run's start need not wait for

    def summed(state: torch.Tensor, group: object = None) -> list[torch.Tensor]:
        # Its own sync would count twice the ranks that share rows.
        return [torch.tensor(world.sum_over_replicas([state.item()])[0], dtype=torch.float64)]

    metric = SumMetric(nan_strategy="disable", dist_sync_fn=summed, distributed_available_fn=lambda: True)
    return metric.set_dtype(torch.float64)
