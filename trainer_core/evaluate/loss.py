"""Computes the loss on the first rows of a held-out split, and counts each row once."""

import math
from functools import partial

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
    with evaluating(model), blaming("data.valid"):
        for part in fed(task, micro_batches(task, rows.__getitem__, numbers, world)):
            output = engine.evaluate(partial(task.loss, batch=part.on(world.device)))
            totals.add({"loss": output.loss, **output.metrics}, counts=not part.dummy)
            weights.append(float(part.size.weight))
            watchdog.beat()
    [count] = sums([weights], world, exact)
    scores = {name: total / count if count else math.nan for name, total in totals.sent()().items()}
    if task.loss_is_log_perplexity:
        scores["perplexity"] = math.exp(scores["loss"]) if scores["loss"] < 700 else math.inf
    return scores
