"""Evaluates one held-out split, during a run and in `trainer eval` alike."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainer_core.evaluate.answers import answer, mean_scores, question_sets
from trainer_core.evaluate.loss import evaluate
from trainer_core.plugins.callback import Callback, Trainer, call_each
from trainer_core.recipe.schema import Generate
from trainer_core.startup.validation import Validation
from trainer_core.train.rollouts import RolloutRunner


@dataclass(frozen=True)
class Evaluated:
    record: dict[str, Any]
    sampled: Sequence[Mapping[str, Any]]
    """The answers of a roll-out."""
    answers: Sequence[Mapping[str, Any]]
    """The greedy answers of `eval.generate`."""


class Evaluator:
    def __init__(
        self,
        rollouts: RolloutRunner,
        trainer: Trainer,
        sets: Iterable[Validation],
        how: Generate | None,
        callbacks: Sequence[Callback],
    ) -> None:
        """The `callbacks` get `on_evaluation`."""
        self._generator, self._trainer, self._callbacks = rollouts.generator, trainer, callbacks
        self._reported: set[str] = set()
        self._rollouts = rollouts
        self._questions = {one: question_sets(one.task, trainer.model, one.datasets, how) for one in set(sets)}

    def evaluate(self, held_out: Validation, split: str) -> Evaluated:
        trainer, task, rows = self._trainer, held_out.task, held_out.splits[split]
        step, sampled, answers = trainer.progress.step, [], []
        if task.rolls_out:
            rollout = self._rollouts.held_out(task, rows, step, split)
            scores, sampled = dict(rollout.metrics), [{**one, "split": f"{split}, sampled"} for one in rollout.answers]
            if "loss" not in scores:
                scores = evaluate(task, trainer.engine, trainer.model, trainer.world, rollout.rows, whole=True) | scores
        else:
            scores = evaluate(task, trainer.engine, trainer.model, trainer.world, rows)
        if questions := self._questions[held_out].get(split):
            answers = answer(questions, self._generator)
            scores |= mean_scores(answers)
        record = {"kind": "eval", "step": step, "split": split, **scores}
        call_each(self._callbacks, "on_evaluation", trainer, split, scores)
        for name in sorted(scores.keys() & record.keys() - self._reported):
            if scores[name] is not record[name]:
                self._reported.add(name)
                trainer.notice(f"a callback's score {name!r} is not logged, since the record has that field; rename it")
        added = {name: float(value) for name, value in scores.items() if name not in record}
        return Evaluated(record | added, sampled, answers)
