"""Decides when the run saves and when it stops."""

import time

from trainer_core.launch.job import Job
from trainer_core.launch.signals import StopFlag
from trainer_core.plugins.callback import Callback, Step, Trainer
from trainer_core.run.plan import Plan
from trainer_core.train.reporter import Reporter
from trainer_core.train.saver import Saver


class Restart(Exception):
    """Every rank must start again from the run's newest checkpoint. The message says why."""


class Checkpointing(Callback):
    """Saves checkpoints and stops the run. It runs last, so a checkpoint includes the other callbacks' work."""

    def __init__(self, job: Job, saver: Saver, plan: Plan, flag: StopFlag, reporter: Reporter, is_branch: bool) -> None:
        self._job, self._saver, self._plan, self._flag, self._reporter = job, saver, plan, flag, reporter
        self._is_branch, self._was_asked = is_branch, False
        self.signal = 0
        """The signal that stopped the run, if one did."""

    def on_start(self, trainer: Trainer) -> None:
        # A branch that may roll back needs a checkpoint of its own, since its origin's run may prune that one.
        spikes = self._job.recipe.train.spikes
        if self._is_branch and self._job.saves and spikes and spikes.roll_back:
            self._saver.save(trainer.progress)
        self._agree(trainer)

    def between_steps(self, trainer: Trainer, step: Step) -> None:
        done = trainer.progress
        is_overdue = self._agree(trainer) and not done.bad_steps
        is_leaving = trainer.is_stopping or trainer.has_finished
        if self._job.saves and (is_leaving or is_overdue or self._saver.is_due(done, self._plan)):
            self._saver.save(done)
        self._saver.poll(done)

    def on_end(self, trainer: Trainer) -> None:
        done = trainer.progress
        self._saver.finish(is_sound=not done.bad_steps)
        if done.step == trainer.restart_at and not self._was_asked:
            raise Restart(f"the run is back at step {done.step}, and now applies the change that was made there")

    def _agree(self, trainer: Trainer) -> bool:
        """Sets `is_stopping`, and returns whether a timed save is due. Signals and clocks differ between ranks."""
        job, step = self._job, trainer.progress.step
        asks = (
            (trainer.wants_stop and not job.as_stored)  # a replay continues, as the run did
            or self._reporter.wants_stop
            or (job.stop_at is not None and step >= job.stop_at)
            or (job.stop_time is not None and time.time() >= job.stop_time)
        )
        signal, was_asked, is_overdue = trainer.world.max([self._flag.signal, asks, self._saver.is_overdue()])
        self.signal, self._was_asked = int(signal), bool(signal or was_asked)
        trainer.is_stopping = self._was_asked or step == trainer.restart_at
        return bool(is_overdue)


class LastGoodStep(Callback):
    """Remembers the step to save if the run fails. It runs before the plugins' callbacks, whose state it may copy."""

    def __init__(self, saver: Saver) -> None:
        self._saver = saver

    def before_step(self, trainer: Trainer, step: Step) -> None:
        if not trainer.progress.bad_steps:
            self._saver.note_good(trainer.progress)

    def after_step(self, trainer: Trainer, step: Step) -> None:
        if trainer.progress.bad_steps:
            self._saver.note_bad()

    def between_steps(self, trainer: Trainer, step: Step) -> None:
        self.before_step(trainer, step)
