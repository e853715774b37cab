"""What each rank does in a replay: train up to a step without saving, and look closely at that one."""

from dataclasses import replace
from functools import partial
from typing import Any

from trainer_core.data.batches import micro_batches
from trainer_core.errors import RunError
from trainer_core.launch import watchdog
from trainer_core.launch.job import Job
from trainer_core.launch.signals import StopFlag
from trainer_core.parallel.world import World
from trainer_core.plugins.backend import Layout
from trainer_core.plugins.hooks import hookimpl
from trainer_core.plugins.tensors import Tensors
from trainer_core.run.plan import row_origins, training_rows
from trainer_core.startup.course import Stage, stage_of
from trainer_core.train.loop import Loop
from trainer_core.train.rank import ready_to_train

SHOWN = 5


class _Gradients:
    def __init__(self) -> None:
        self.found: list[dict[str, Any]] = []

    @hookimpl
    def trainer_before_update(self, tensors: Tensors) -> None:
        for name in tensors.names if tensors.has_gradients else ():
            gradient = tensors.gradient(name)
            self.found.append({"name": name, "norm": gradient.norm, "largest": max(-gradient.min, gradient.max)})


def replay_rank(job: Job, layout: Layout, world: World, flag: StopFlag) -> dict[str, list[dict[str, Any]]]:
    """The rows and tensors that stand out at `job.stop_at`."""
    assert job.stop_at is not None
    with ready_to_train(replace(job, stop_at=job.stop_at - 1), layout, world, flag) as rank:
        rank.loop.run()
        reached = rank.loop.trainer.progress.step
        if rank.checkpointing.signal or reached < job.stop_at - 1:
            raise RunError(f"the replay was stopped after step {reached}, by a signal or a plugin")
        rows = _worst_rows(rank.loop, stage_of(rank.course.stages, job.stop_at), job.stop_at)
        gradients = _Gradients()
        rank.setup.registry.manager.register(gradients)
        rank.loop.step()
        return {"rows": rows, "gradients": _highest(gradients.found, "norm")}


def _worst_rows(loop: Loop, stage: Stage, step: int) -> list[dict[str, Any]]:
    """Returns the step's rows with the highest loss, each evaluated alone, without dropout, before the update."""
    world, plan = loop.trainer.world, loop.plan
    if (task := stage.task).rolls_out:  # a row has no loss of its own
        return []
    numbers, row, own = plan.rows_of(step), training_rows(plan, stage.datasets), {}
    for first in range(0, len(numbers), world.data_size):
        some = numbers[first : first + world.data_size]
        [part] = micro_batches(task, row, some, world, most=1)
        output = loop.trainer.evaluate(partial(task.loss, batch=part.on(world.device)))
        if part.size.weight:
            own[some[world.data_rank]] = output.loss.item() / part.size.weight
        watchdog.beat()
    losses = {int(number): loss for theirs in world.gather(own) for number, loss in theirs.items()}
    worst = _highest([{"row": number, "loss": loss} for number, loss in sorted(losses.items())], "loss")
    origin = row_origins(plan, stage.datasets)
    for found in worst:
        known = origin(found["row"])
        found |= {"corpus": known.get("corpus"), "sources": known.get("sources", [])}
        found["text"] = task.tokenizer.decode(task.show(row(found["row"]))["input_ids"]) if task.tokenizer else None
    return worst


def _highest(found: list[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    """Returns the entries with the highest values of `key`, with NaN first."""
    return sorted(found, key=lambda one: (one[key] == one[key], -one[key]))[:SHOWN]
