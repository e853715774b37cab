"""Lets a task generate each step's rows with the current weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer_core.data.batches import micro_batches
from trainer_core.plugins.callback import Callback, Step, Trainer
from trainer_core.run.answers import append_answers
from trainer_core.run.plan import Plan
from trainer_core.train.rollouts import RolloutRunner


class Rollouts(Callback):
    def __init__(self, runner: RolloutRunner, plan: Plan) -> None:
        self._runner, self._plan = runner, plan
        self._answers: Sequence[Mapping[str, Any]] = ()

    def before_step(self, trainer: Trainer, step: Step) -> None:
        task, self._answers = trainer.task, ()
        if step.skip or not task.rolls_out:
            return
        rollout = self._runner.roll_out(task, step.batches, self._plan.rows_of(step.number), step.number)
        step.batches = list(micro_batches(task, rollout.rows.__getitem__, range(len(rollout.rows)), trainer.world))
        step.size, step.has_signal, self._answers = rollout.size, rollout.has_signal, rollout.answers
        step.metrics |= rollout.metrics

    def between_steps(self, trainer: Trainer, step: Step) -> None:
        if self._answers and step.is_logged and trainer.world.rank == 0:
            append_answers(trainer.folder, step.number, [{**one, "split": "train"} for one in self._answers])
