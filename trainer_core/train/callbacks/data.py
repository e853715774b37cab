"""Gives each step its phase's task, and this replica's micro-batches."""

import time
from collections.abc import Generator
from functools import partial
from itertools import chain
from typing import Any

from trainer_core.data.batches import fed, micro_batches, own_rows, read_ahead, read_row
from trainer_core.errors import Problem, UserError
from trainer_core.parallel.world import first_given
from trainer_core.plugins.callback import Callback, Step, Trainer
from trainer_core.run.plan import training_rows
from trainer_core.startup.course import Course, stage_of
from trainer_core.train.reporter import Reporter
from trainer_core.train.rollouts import Halted
from trainer_core.train.step import whole_size


class Phases(Callback):
    def __init__(self, course: Course, reporter: Reporter) -> None:
        self._course, self._reporter = course, reporter

    def on_start(self, trainer: Trainer) -> None:
        if trainer.progress.step < trainer.total_steps:
            trainer.progress = self._course.first.period.entered(trainer.progress)

    def before_step(self, trainer: Trainer, step: Step) -> None:
        stage = stage_of(self._course.stages, step.number)
        if stage is stage_of(self._course.stages, step.number - 1):
            return
        trainer.task, trainer.progress = stage.task, stage.period.entered(trainer.progress)
        if stage.period.compared_since == trainer.progress.step:
            self._reporter.forget_best()


class DataLoading(Callback):
    def __init__(self, course: Course) -> None:
        self._course = course
        self._batches: Generator[list[Any], None, None] | None = None

    def before_step(self, trainer: Trainer, step: Step) -> None:
        task, world, started = trainer.task, trainer.world, time.perf_counter()
        if self._batches is None:
            self._batches = fed(task, self._from_step(step.number, trainer))
        problems: list[Problem] = []
        try:
            step.batches = next(self._batches)
        except UserError as error:
            problems = error.problems
        step.data_wait = time.perf_counter() - started
        measured = () if task.rolls_out else step.batches
        step.size = whole_size(None if problems else measured, world, task.recipe.train.exact)
        if step.size is None:
            first = first_given(world, [[problem.message, problem.key] for problem in problems] or None)
            raise Halted(UserError(*(Problem(*problem) for problem in first)))

    def _from_step(self, first: int, trainer: Trainer) -> Generator[list[Any], None, None]:
        """Each step's micro-batches; or all its rows, for a task that has yet to roll them out."""
        plan = self._course.plan
        stages = self._course.stages
        for stage, last in zip(stages, [*(later.after for later in stages[1:]), plan.steps], strict=True):
            row, steps = training_rows(plan, stage.datasets), range(max(first, stage.after + 1), last + 1)
            if stage.datasets.is_fetched:
                coming = map(partial(own_rows, stage.task, world=trainer.world), map(plan.rows_of, steps))
                row = read_ahead(row, chain.from_iterable(coming))
            for numbers in map(plan.rows_of, steps):
                if stage.task.rolls_out:
                    yield [read_row(stage.task, row, number) for number in numbers]
                else:
                    yield list(micro_batches(stage.task, row, numbers, trainer.world))

    def on_end(self, trainer: Trainer) -> None:
        self.close()

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches = None
