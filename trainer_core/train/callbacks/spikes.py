"""Skips spikes and the steps in `train.skip_steps`, and rolls the run back when spikes continue."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from trainer_core.errors import RunError
from trainer_core.launch.job import Job
from trainer_core.parallel.world import World, from_first
from trainer_core.plugins.callback import Callback, Step, Trainer
from trainer_core.run.history import History, Period, RollBack
from trainer_core.run.sharing import fault_in_own
from trainer_core.run.spikes import Ceilings, after_update, ceilings, healthy_until
from trainer_core.train.callbacks.checkpointing import Restart
from trainer_core.train.saver import Saver


@dataclass
class SpikeGuard(Callback):
    job: Job
    world: World
    saver: Saver
    history: History
    can_be_retaken: Callable[[Period], bool]
    notice: Callable[[str], None]
    _tried: int | None = None

    def before_step(self, trainer: Trainer, step: Step) -> None:
        train = self.job.recipe.train
        step.skip = self.history.passes_over(step.number) or train.skips(step.number)
        if train.spikes:
            step.ceilings = ceilings(train.spikes, trainer.progress, self.history.ceilings_at(step.number))

    def after_step(self, trainer: Trainer, step: Step) -> None:
        done = trainer.progress
        if step.applied and step.grad_norm is not None:
            trainer.progress = after_update(self.job.recipe.train.spikes, done, step.loss, step.grad_norm)
        if step.is_spike:
            trainer.progress = replace(done, first_spike=done.first_spike or step.number)
            step.record["spike"] = True
        if self.history.passes_over(step.number):
            step.record["passed_over"] = True

    def between_steps(self, trainer: Trainer, step: Step) -> None:
        if not step.is_spike:
            return
        done, is_last = trainer.progress, step.number == trainer.total_steps
        rules, first, folder = self.job.recipe.train.spikes, done.first_spike, self.saver.folder
        assert rules is not None and first is not None and step.ceilings is not None
        count = done.step - first + 1
        # With no update since the last roll-back, the weights are healthy, and the rows are still bad.
        could_help = rules.roll_back and self.job.saves and not self.history.passes_over(first - 1)
        if could_help and (count >= rules.patience or is_last) and self._tried != first:
            self.saver.finish(is_sound=False)
            self._tried = first
            self._go_back(range(first, done.step + 1), healthy_until(rules, first), Ceilings(*step.ceilings))
        if count >= rules.window:
            self.saver.finish(is_sound=False)
            raise RunError(
                f"steps {first} to {done.step} were all spikes, so the run stopped. See the rows with `trainer batch "
                f"{folder.path / 'recipe.yaml'} --step {first}`; then list the steps in train.skip_steps, raise "
                "train.spikes.sigma, or go back with --from an earlier checkpoint"
            )

    def _go_back(self, spikes: range, healthy: int, judged_by: Ceilings) -> None:
        """Rolls the run back. If the steps before a change cannot be repeated, it goes only as far as that change."""
        history, last = self.history, spikes[-1]
        healthy = max(healthy, history.at(spikes.start).alike_since, history.first_step)
        changes = (one.after for one in history.periods if one.by_hand and healthy < one.after < spikes.start)
        for until in (healthy, *changes):
            if (step := self._place_to_return_to(until)) is None:
                continue
            crossed = map(self.can_be_retaken, history.between(step, spikes.start)[:-1])
            if from_first(self.world, partial(all, crossed)):
                made = replace(history, roll_backs=(*history.roll_backs, RollBack(step, until + 1, last, judged_by)))
                from_first(self.world, partial(self._record, step, made))
                raise Restart(
                    f"steps {spikes.start} to {last} were spikes, so the run goes back to step {step}, "
                    f"and will skip steps {until + 1} to {last}"
                )
        self.notice(
            f"the run has no checkpoint up to step {healthy} that it can go back to, so it only skips these spikes"
        )

    def _record(self, step: int, history: History) -> None:
        self.saver.folder.go_back(step, history)

    def _place_to_return_to(self, healthy: int) -> int | None:
        """Returns the step of the newest intact checkpoint up to `healthy`, or 0 if none was ever saved that early."""
        folder = self.saver.folder
        steps, state = from_first(self.world, lambda: (list(folder.standing()), folder.update()))
        for step in reversed([step for step in steps if step <= healthy]):
            if fault_in_own(folder.checkpoint(step), self.world) is None:
                return int(step)
        has_saved_as_early = state["saved"] and state.get("first_saved", 0) <= healthy
        return None if has_saved_as_early or self.history.first_step else 0
