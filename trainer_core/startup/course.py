"""The periods that a run goes through after its checkpoint. Each manual change and each phase begins one."""

from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from operator import methodcaller
from typing import Any

from indexed_data.errors import DataError
from trainer_core.errors import Problem, UserError
from trainer_core.plugins.datasets import Datasets
from trainer_core.plugins.progress import Progress
from trainer_core.plugins.registry import Registry
from trainer_core.plugins.task import Task
from trainer_core.recipe.changes import LENGTHS, as_it_was, changed_keys, covers, stored_form
from trainer_core.recipe.schema import Recipe
from trainer_core.run.history import History, Period
from trainer_core.run.phases import begun_at, naming_validation, steps_before
from trainer_core.run.plan import Plan, data_identity, make_plan
from trainer_core.run.start import Start
from trainer_core.startup.opening import Opener, sources_of
from trainer_core.startup.validation import Validation

# A change to any other key may move the training loss or the gradient norm at once.
_LEAVE_LOSSES_ALIKE = (
    *("optimizer", "schedule", "eval", "callbacks", "seed", "data.valid", "model.path", "model.revision", *LENGTHS),
    *("train.skip_steps", "train.spikes", "train.exact", "train.micro_batch"),
)
_DEFINE_THE_LOSS = ("task", "tasks")


@dataclass(frozen=True, eq=False)
class Stage:
    """A period, with its data open."""

    after: int
    """The step after which the period begins, or else the step that the launch starts from."""
    periods: tuple[Period, ...]
    """The run's periods, up to and including this one."""
    task: Task
    datasets: Datasets
    validation: Validation
    plan: Plan
    """The plan if this period lasted to the end of the run. Checkpoints of this period store it."""

    @property
    def period(self) -> Period:
        return self.periods[-1]


def recipe_in_force(launched: Recipe, registry: Registry, start: Start) -> tuple[Recipe, tuple[Period, ...]]:
    """Returns the recipe for the next step, and the periods that the run has to reach again.

    Steps from before a manual change are repeated with their original settings. If the recipe has changed once more,
    the new change applies from the current step instead.
    """
    ahead = start.history.changes_after(start.step) if start.launched else ()
    if not ahead or changed_keys(ahead[-1].recipe, launched, registry.plugin_options):
        return launched, ()
    earlier = as_it_was(start.history.launched_at(start.step).recipe, launched, registry.plugin_options)
    return start.pinned(earlier), ahead


def can_be_retaken(period: Period, recipe: Recipe, registry: Registry, arrays: dict[str, Any]) -> bool:
    """Whether the period's steps can be repeated, because its data is unchanged. `recipe` is the current recipe."""
    try:
        recipe = as_it_was(period.recipe, recipe, registry.plugin_options)
        registry.check(recipe)
        with closing(registry.task(recipe)) as first:
            opener = Opener(first, registry, arrays, is_migrated=period.is_migrated, sources=period.sources)
            validation = opener.validation(naming_validation(recipe, period.phase), period.held_out, False)
            task, datasets = opener.training(period.phase, period.held_out)
    except (UserError, DataError):
        return False
    held_out = period.held_out
    same_validation = held_out is None or held_out.rows is None or held_out.digest == validation.digest("valid")
    return same_validation and data_identity(task.recipe, datasets) == period.data


class Course:
    def __init__(
        self,
        task: Task,
        registry: Registry,
        start: Start,
        ahead: tuple[Period, ...] = (),
        open_data: Callable[[Task], Datasets] = methodcaller("datasets"),
        holds_out: bool = True,
    ) -> None:
        self._recipe, self._registry, self._start, self._holds_out = task.recipe, registry, start, holds_out
        self._stored, self.ahead = stored_form(task.recipe), ahead
        is_migrated = not holds_out or (start.launched is not None and start.history.periods[-1].is_migrated)
        arrays = start.manifest.arrays() if start.manifest else {}
        self.opener = Opener(task, registry, arrays, open_data, is_migrated, start.sources)
        self._plan = start.manifest.plan if start.manifest else Plan()
        self.before = start.past[-1] if start.past else None
        """The checkpoint's period."""
        if self.before:
            self.before, self._plan = self.opener.migrated(self.before, self._plan)
        try:
            self.first = self._first_stage()
        except UserError as error:
            if not (start.past and start.past[-1].older_encoding) or start.branching:
                raise
            message = "an earlier release started this run, and from now on its rows are encoded by the present rules"
            advice = Problem(f"{message}; pass --allow-change for a key that you change")
            raise UserError(*error.problems, advice) from None

    @cached_property
    def stages(self) -> list[Stage]:
        stages = [self.first]
        for place in range(self.first.period.phase, len(self._recipe.phases)):
            last, key = stages[-1], f"phases.{place}.after"
            after = steps_before(self._recipe, place, last.plan, last.after if last is self.first else 0)
            if after >= last.plan.steps:
                message = f"comes when the run's {last.plan.steps:,} steps are over; lower it, or remove the phase"
                raise UserError(Problem(message, key))
            if after < max(last.after, 1) or (after == last.after and last is not self.first):
                message = f"is step {after:,}, and must come after step {last.after:,}; list the phases in order"
                raise UserError(Problem(message, key))
            validation = last.validation
            if naming_validation(self._recipe, place + 1) == place + 1:
                validation = self.opener.validation(place + 1, last.period.held_out, is_named_anew=True)
            done = Progress(step=after, rows=last.plan.rows_after(after))
            stages.append(self._stage("phase", last, place + 1, validation, done))
        return stages

    @property
    def plan(self) -> Plan:
        return self.stages[-1].plan

    @property
    def until(self) -> int | None:
        """The step after which the run has to be started again, with its next recipe."""
        return self.ahead[0].after if self.ahead else None

    @property
    def history(self) -> History:
        periods = [one for one in self.stages[-1].periods if self.until is None or one.after < self.until]
        return History((*periods, *self.ahead), self._start.history.roll_backs)

    def _first_stage(self) -> Stage:
        start, before, past = self._start, self.before, self._start.past
        phase = begun_at(self._recipe, self._plan, start.step, before) if start.step else 0
        naming = naming_validation(self._recipe, phase)
        held_out = before.held_out if before and before.recipe["task"] == self._recipe.task else None
        is_named_anew = before is not None and naming > before.phase
        validation = self.opener.validation(naming, held_out, is_named_anew, start.branching)
        cause = "branch" if start.branching else "change" if before else "start"
        stage = self._stage(cause, None, phase, validation, start.progress)
        if cause == "change" and self.goes_on_with(past[-1], stage.period):
            return replace(stage, periods=past)
        return stage

    def goes_on_with(self, period: Period, now: Period) -> bool:
        """Whether nothing that decides the training or the validation has changed since that period."""
        same_data = (period.phase, period.data, period.held_out) == (now.phase, now.data, now.held_out)
        if period.older_encoding:  # later periods must not pass for those of an earlier release
            return False
        return same_data and not changed_keys(period.recipe, self._recipe, self._registry.plugin_options)

    def _stage(self, cause: Any, last: Stage | None, phase: int, validation: Validation, done: Progress) -> Stage:
        """Builds the stage that follows `last`, or that follows the checkpoint if `last` is None."""
        held_out = validation.described()
        if self._holds_out and validation.phase == phase:
            task, datasets = validation.task, validation.datasets
        else:
            task, datasets = self.opener.training(phase, held_out if self._holds_out else None)
        period = Period(
            after=done.step,
            cause=cause,
            recipe=self._stored,
            phase=phase,
            data=data_identity(task.recipe, datasets),
            sources=sources_of(datasets),
            held_out=held_out,
            alike_since=done.step,
            compared_since=done.step,
            is_migrated=self.opener.is_migrated,
            as_written=self._start.past[-1].as_written if self._start.past else {},
        )
        if before := last.period if last else self.before:
            then = stored_form(last.task.recipe if last else before.in_force())
            period = _following(before, period, changed_keys(then, task.recipe, self._registry.plugin_options))
        past, plan = (last.periods, last.plan) if last else (self._start.past, self._plan)
        is_new_task = before is not None and before.recipe["task"] != task.recipe.task
        plan = make_plan(task.recipe, datasets, plan.knowing(datasets), done, is_new_task)
        return Stage(done.step, (*past, period), task, datasets, validation, plan)


def _following(before: Period, now: Period, changed: Collection[str]) -> Period:
    """Returns `now`, marked with the steps since which its losses are comparable with the earlier period's."""
    same_rows = before.data.rpartition("/")[0] == now.data.rpartition("/")[0]  # in whatever order
    if same_rows and all(covers(_LEAVE_LOSSES_ALIKE, key) for key in changed):
        now = replace(now, alike_since=before.alike_since)
    same_loss = not any(covers(_DEFINE_THE_LOSS, key) for key in changed)
    if now.cause != "branch" and same_loss and _same_validation(before, now):
        now = replace(now, compared_since=before.compared_since)
    return now


def _same_validation(before: Period, now: Period) -> bool:
    if before.held_out is None or now.held_out is None:
        return False
    if before.held_out.digest is None and now.held_out.digest is None:  # rows that cannot be shown
        return (before.held_out.data["valid"], before.held_out.rows) == (now.held_out.data["valid"], now.held_out.rows)
    return before.held_out.digest == now.held_out.digest


def stage_of(stages: list[Stage], step: int) -> Stage:
    return next((stage for stage in reversed(stages) if stage.after < step), stages[0])
