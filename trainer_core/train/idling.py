"""Ends a run in which no step has had a gradient, since its model would be the one that it started from."""

from dataclasses import replace

from trainer_core.errors import RunError
from trainer_core.plugins.task import Task
from trainer_core.run.progress import Progress
from trainer_core.train.step import Outcome

_MOST_IDLE_STEPS = 50


def counted(done: Progress, outcome: Outcome, has_signal: bool) -> Progress:
    """After a step that was tried. One whose gradient is not finite, or is a spike, says nothing either way."""
    if done.idle_steps is None:
        return done
    if outcome.update is not None and not outcome.update.applied:
        return done
    if has_signal and outcome.update is not None and outcome.update.grad_norm != 0:
        return replace(done, idle_steps=None)
    return replace(done, idle_steps=done.idle_steps + 1)


def idle_fault(done: Progress, has_finished: bool, task: Task) -> RunError | None:
    if not done.idle_steps or not (has_finished or done.idle_steps >= _MOST_IDLE_STEPS):
        return None
    steps = "its one step" if done.idle_steps == 1 else f"{done.idle_steps} steps"
    return RunError(
        f"the run has had no gradient in {steps}, so nothing was learned and no model is written: "
        f"{task.why_no_gradient()}. Then launch again with --fresh"
    )
