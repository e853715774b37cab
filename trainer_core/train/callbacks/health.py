"""Ends a run that has diverged or learns nothing, so that it writes no model."""

from dataclasses import replace
from typing import NoReturn

import torch

from trainer_core.errors import RunError
from trainer_core.plugins.callback import Callback, Step, Trainer
from trainer_core.train.rollouts import Halted
from trainer_core.train.saver import Saver

_MOST_IDLE_STEPS = 50


class HealthChecks(Callback):
    def __init__(self, saver: Saver, dtype: torch.dtype, first_step: int) -> None:
        """`first_step` counts the steps that a branch took over from its origin."""
        self._saver, self._is_fp16, self._first_step = saver, dtype == torch.float16, first_step

    def on_start(self, trainer: Trainer) -> None:
        self._check_learning(trainer)  # a shorter length may have ended the run

    def after_step(self, trainer: Trainer, step: Step) -> None:
        """Counts the steps without a gradient. One that is not finite, or is a spike, says nothing either way."""
        idle = trainer.progress.idle_steps
        was_rejected = step.grad_norm is not None and not step.applied
        if idle is None or step.skip or was_rejected:
            return
        has_learned = step.has_signal and bool(step.grad_norm)
        trainer.progress = replace(trainer.progress, idle_steps=None if has_learned else idle + 1)

    def between_steps(self, trainer: Trainer, step: Step) -> None:
        done, is_last = trainer.progress, step.number == trainer.total_steps
        if done.bad_steps >= trainer.task.recipe.train.max_bad_steps:
            self._give_up(trainer)
        self._check_learning(trainer)
        if is_last and not done.updates:
            fix = "see the loss in metrics.jsonl, and train.skip_steps"
            if self._is_fp16:
                fix = "lower train.loss_scale, or train in bf16"
            raise RunError(f"all {done.step - self._first_step} steps were skipped, so nothing was learned; {fix}")
        if is_last and done.bad_steps:
            self._give_up(trainer)

    def on_end(self, trainer: Trainer) -> None:
        self._check_learning(trainer)  # eval.patience may have ended the run
        if trainer.has_finished and trainer.progress.diverged:
            self._saver.finish(is_sound=False)
            raise RunError(
                f"the validation loss after the last step is not finite, so no model is written. Lower optimizer.lr, "
                f"and restart --from an earlier checkpoint; `trainer export {self._saver.folder.path}` "
                "gives these weights"
            )

    def _check_learning(self, trainer: Trainer) -> None:
        idle = trainer.progress.idle_steps
        if not idle or not (trainer.has_finished or idle >= _MOST_IDLE_STEPS):
            return
        self._saver.finish(is_sound=False)
        steps = "its one step" if idle == 1 else f"{idle} steps"
        raise RunError(
            f"the run has had no gradient in {steps}, so nothing was learned and no model is written: "
            f"{trainer.task.why_no_gradient()}. Then launch again with --fresh"
        )

    def _give_up(self, trainer: Trainer) -> NoReturn:
        first, last = self._saver.last_good.step + 1, trainer.progress.step
        recipe = self._saver.folder.path / "recipe.yaml"
        precision = ", train in bf16" if self._is_fp16 else ""
        message = (
            f"the loss or gradient was not finite in steps {first} to {last}, so the run stopped with its weights as "
            f"they were after step {first - 1}. See the rows with `trainer batch {recipe} "
            f"--step {first}`; then list the steps in train.skip_steps{precision}, or lower optimizer.lr. If those "
            "weights are ruined already, branch from an earlier checkpoint with --from"
        )
        raise Halted(RunError(message))
