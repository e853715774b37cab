"""Validates and scores benchmarks when they are due, and ends a run whose `eval.patience` is spent."""

from typing import Any

from trainer_core.evaluate.answers import score_fault
from trainer_core.evaluate.benchmarks.runner import Benchmarks
from trainer_core.plugins.callback import Callback, Step, Trainer
from trainer_core.run.answers import append_answers
from trainer_core.startup.course import Course, stage_of
from trainer_core.train.evaluator import Evaluator
from trainer_core.train.reporter import Reporter


class Evaluation(Callback):
    def __init__(
        self, course: Course, evaluator: Evaluator, benchmarks: Benchmarks, reporter: Reporter, is_resumed: bool
    ) -> None:
        self._is_resumed = is_resumed
        self._course, self._evaluator, self._benchmarks, self._reporter = course, evaluator, benchmarks, reporter

    def on_start(self, trainer: Trainer) -> None:
        if trainer.task.recipe.eval.at_start and not self._is_resumed:
            self._validate(trainer)  # these weights have no checkpoint here, so they cannot become the best
            self._score_benchmarks(trainer)
        trainer.ends_early = _is_out_of_patience(trainer)

    def between_steps(self, trainer: Trainer, step: Step) -> None:
        rules, plan = trainer.task.recipe.eval, self._course.plan
        if step.number == plan.steps or plan.ends_period(step.number, rules.every):
            trainer.progress = trainer.progress.validated(self._validate(trainer), step.skip)
        trainer.ends_early = _is_out_of_patience(trainer)
        if trainer.has_finished:
            self._evaluate(trainer, "test")
        if trainer.has_finished or plan.ends_period(step.number, rules.benchmark_period):
            self._score_benchmarks(trainer)

    def _validate(self, trainer: Trainer) -> float | None:
        """Returns the validation loss, or None if there is no validation data."""
        scores = self._evaluate(trainer, "valid")
        for split in stage_of(self._course.stages, trainer.progress.step).validation.splits:
            if split.startswith("valid/"):
                self._evaluate(trainer, split)
        return scores.get("loss")

    def _evaluate(self, trainer: Trainer, split: str) -> dict[str, Any]:
        step = trainer.progress.step
        held_out = stage_of(self._course.stages, step).validation
        if split not in held_out.splits:
            return {}
        found = self._evaluator.evaluate(held_out, split)
        answers = [*found.sampled, *found.answers]
        if answers and trainer.world.rank == 0:
            append_answers(trainer.folder, step, answers)
        if fault := score_fault(found.answers):
            trainer.notice(fault)
        self._reporter.evaluation(found.record | {"data": held_out.digest(split)})
        return found.record

    def _score_benchmarks(self, trainer: Trainer) -> None:
        for record in self._benchmarks.records(trainer.progress.step, self._course.plan, trainer.notice):
            self._reporter.evaluation(record)


def _is_out_of_patience(trainer: Trainer) -> bool:
    patience, done = trainer.task.recipe.eval.patience, trainer.progress
    return patience is not None and done.since_best >= patience and not done.bad_steps
