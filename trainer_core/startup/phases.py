"""A run's phases. Each is planned as if the run had been stopped there, and launched again with its changes."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial
from operator import methodcaller

from indexed_data.splits import parse_split
from trainer_core.errors import Problem, UserError
from trainer_core.plugins.registry import Registry
from trainer_core.plugins.task import Datasets, Task
from trainer_core.recipe.data import Data
from trainer_core.recipe.phases import in_phase
from trainer_core.recipe.values import epochs_in, span_steps
from trainer_core.timeline.plan import Plan, make_plan
from trainer_core.timeline.progress import Progress


@dataclass(frozen=True, eq=False)
class Stage:
    """The time between two changes."""

    number: int
    """Of the phases that have begun."""
    after: int
    task: Task
    datasets: Datasets
    plan: Plan
    """Were it to last to the end. A checkpoint holds this one."""


class Phases:
    def __init__(
        self,
        task: Task,
        datasets: Datasets,
        registry: Registry,
        open_data: Callable[[Task], Datasets] = methodcaller("datasets"),
    ) -> None:
        self._recipe, self._registry, self._first = task.recipe, registry, (task, datasets)
        self.opened, self._open_data = cache(self._open), open_data

    def number_at(self, plan: Plan, step: int) -> int:
        """The phases that have begun when `step` is taken."""
        places = range(len(self._recipe.phases))
        return next((place for place in places if not self._has_come(place, plan, step - 1)), len(places))

    def validating(self, number: int) -> int:
        """The phase whose validation data is in force."""
        return max((place + 1 for place in range(number) if "valid" in self._recipe.phases[place].data), default=0)

    def stages(self, number: int, plan: Plan, done: int) -> list[Stage]:
        """From a phase with that plan, in which `done` steps were reached, to the run's end."""
        stages = [Stage(number, done, *self.opened(number), plan)]
        for place in range(number, len(self._recipe.phases)):
            after = bisect_left(range(plan.steps + 1), True, key=partial(self._has_come, place, plan))
            if after >= plan.steps:
                message = f"comes when the run's {plan.steps:,} steps are over; lower it, or remove the phase"
                raise UserError(Problem(message, f"phases.{place}.after"))
            if after < max(done, 1) or (after == done and place > number):
                message = f"is step {after:,}, and must come after step {done:,}; list the phases in order"
                raise UserError(Problem(message, f"phases.{place}.after"))
            task, datasets = self.opened(place + 1)
            plan = make_plan(task.recipe, datasets, plan, Progress(step=after, rows=plan.rows_of(after).stop))
            stages.append(Stage(place + 1, done := after, task, datasets, plan))
        return stages

    def _open(self, number: int) -> tuple[Task, Datasets]:
        if not number:
            return self._first
        with self._blaming(number - 1):
            task = self._registry.task(in_phase(self._recipe, number))
            task.device_type = self._first[0].device_type
            datasets = self._open_data(task)
            _check_held_out(in_phase(self._recipe, self.validating(number)).data, task.recipe.data)
            return task, datasets

    @contextmanager
    def _blaming(self, place: int) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(
                *(self._recipe.phases[place].blamed(problem, place) for problem in error.problems)
            ) from None

    def _has_come(self, place: int, plan: Plan, steps: int) -> bool:
        """Whether a phase's time has come after so many steps. A share is one of the length, in its own unit."""
        after, train = self._recipe.phases[place].after, self._recipe.train
        rows = plan.rows_of(steps).stop if steps > 0 else 0
        if (epochs := epochs_in(after)) is not None:
            return plan.epoch_at(rows) >= epochs - 1e-12
        if "%" not in str(after) or train.steps is not None:
            return steps >= span_steps(after, train.steps or 0, 1)
        share: Fraction = span_steps(after, 1, 1)
        if train.tokens is not None:
            return plan.tokens_before(rows) >= share * train.tokens
        return plan.epoch_at(rows) >= share * (train.epochs or 0) - 1e-12


def _check_held_out(validating: Data, training: Data) -> None:
    """Validation stays as it was, so a phase must not train on the rows that were cut off for it."""
    share, held_out, _ = parse_split(validating.split)
    if training.has_older_rows or not held_out or parse_split(training.split)[0] <= share:
        return
    before, now = ({tuple(one.path) for one in data.corpora("data.train").values()} for data in (validating, training))
    if before & now:
        message = f'would train on rows that "{validating.split}" holds out, and that the run goes on validating on'
        raise UserError(Problem(f"{message}; remove it, or give this phase its own data.valid", "data.split"))


def stage_of(stages: list[Stage], step: int) -> Stage:
    return next((stage for stage in reversed(stages) if stage.after < step), stages[0])
