"""Computes the loss on the first rows of a held-out split, and counts each row once."""

import math
from functools import partial
from typing import Any

import torch
from torch import nn

from trainer_core.data.batches import fed, micro_batches
from trainer_core.errors import blaming
from trainer_core.launch import watchdog
from trainer_core.model.modes import evaluating
from trainer_core.parallel.totals import Totals, sums
from trainer_core.parallel.world import World
from trainer_core.plugins.backend import Engine
from trainer_core.plugins.datasets import Rows
from trainer_core.plugins.task import Task


def evaluate(
    task: Task, engine: Engine, model: nn.Module, world: World, rows: Rows, whole: bool = False
) -> dict[str, float]:
    """Takes the first `eval.max_samples` rows, or with `whole` all of them."""
    numbers = range(len(rows) if whole else min(len(rows), task.recipe.eval.max_samples))
    exact = task.recipe.train.exact
    totals, weights = Totals(world, exact), []
    predictions: dict[str, list[Any]] = {}
    with evaluating(model), blaming("data.valid"):
        for part in fed(task, micro_batches(task, rows.__getitem__, numbers, world)):
            output = engine.evaluate(partial(task.loss, batch=part.on(world.device)))
            totals.add({"loss": output.loss, **output.metrics}, counts=not part.dummy)
            weights.append(float(part.size.weight))
            for name, values in output.predictions.items():
                predictions.setdefault(name, []).extend([] if part.dummy else values.tolist())
            watchdog.beat()
    [count] = sums([weights], world, exact)
    scores = {name: total / count if count else math.nan for name, total in totals.sent()().items()}
    if task.loss_is_log_perplexity:
        scores["perplexity"] = math.exp(scores["loss"]) if scores["loss"] < 700 else math.inf
    return scores | dict(task.scores(_pooled(predictions, world))) if predictions else scores


def _pooled(own: dict[str, list[Any]], world: World) -> dict[str, torch.Tensor]:
    """Joins the replicas' examples, and sorts them so that no score's rounding depends on the number of ranks."""
    replicas = world.gather(list(zip(*own.values(), strict=True)))[:: world.ranks_per_replica]
    columns = zip(*sorted(example for examples in replicas for example in examples), strict=True)
    return {name: torch.tensor(column, dtype=torch.float64) for name, column in zip(own, columns, strict=True)}
