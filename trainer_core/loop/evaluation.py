"""The loss over the first rows of a split, each counted once."""

import math
from collections import defaultdict
from functools import partial

import torch
from torch import nn

from trainer_core.errors import blaming
from trainer_core.loop.feed import fed, micro_batches
from trainer_core.plugins.backend import Engine
from trainer_core.plugins.task import Rows, Task
from trainer_core.processes import watchdog
from trainer_core.processes.world import World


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
                    sums[name] += 0.0 if part.dummy else total
                weight += part.size.weight
                watchdog.beat()
    finally:
        model.train()
        for module in never_train:
            module.training = False
    count, *totals = world.sum_over_replicas([weight, *(total.item() for total in sums.values())])
    scores = {name: total / count if count else math.nan for name, total in zip(sums, totals, strict=True)}
    if task.loss_is_log_perplexity:
        scores["perplexity"] = math.exp(scores["loss"]) if scores["loss"] < 700 else math.inf
    return scores
