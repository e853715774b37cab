"""The training loop. All that happens around a step is a callback."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainer_core.plugins.callback import Callback, Step, Trainer, call_each
from trainer_core.run.plan import Plan
from trainer_core.run.schedule import Schedule
from trainer_core.train.reporter import Reporter
from trainer_core.train.step import Stepper


@dataclass(frozen=True)
class Loop:
    trainer: Trainer
    stepper: Stepper
    plan: Plan
    schedule: Schedule
    callbacks: Sequence[Callback]
    reporter: Reporter

    def run(self) -> None:
        trainer = self.trainer
        call_each(self.callbacks, "on_start", trainer)
        while not (trainer.has_finished or trainer.is_stopping):
            call_each(self.callbacks, "between_steps", trainer, self.step())
        call_each(self.callbacks, "on_end", trainer)

    def step(self) -> Step:
        trainer, started = self.trainer, time.perf_counter()
        number = trainer.progress.step + 1
        step = Step(number=number, lr=self.schedule.rate(number))
        call_each(self.callbacks, "before_step", trainer, step)
        trainer.progress = self.stepper.take(trainer.task, step, trainer.progress)
        step.seconds = time.perf_counter() - started
        step.record = self._advance(step) | step.record
        step.is_logged = number % trainer.task.recipe.log.every == 0 or number == self.plan.steps or not step.applied
        call_each(self.callbacks, "after_step", trainer, step)
        added = {name: float(value) for name, value in step.metrics.items() if name not in step.record}
        step.record |= added
        self.reporter.step(step.record, step.is_logged)
        return step

    def _advance(self, step: Step) -> dict[str, Any]:
        """Counts the step, and returns the first fields of its record."""
        assert step.size is not None
        before = self.trainer.progress
        self.trainer.progress = done = replace(
            before,
            step=step.number,
            rows=self.plan.rows_of(step.number).stop,
            tokens=before.tokens + step.size.tokens,
            label_tokens=before.label_tokens + step.size.label_tokens,
            lr=self.schedule.rate(step.number),
            seconds=before.seconds + step.seconds,
        )
        return {
            "kind": "train",
            "step": done.step,
            "loss": step.loss,
            "lr": step.lr,
            "grad_norm": step.grad_norm,
            "tokens": done.tokens,
            "label_tokens": done.label_tokens,
            "epoch": self.plan.epoch_at(done.rows),
            "tokens_per_s": step.size.tokens / step.seconds,
            "skipped": not step.applied,
        }
