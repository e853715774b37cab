"""A split's questions, in the batches in which they are asked, and what is kept of each answer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from trainer_core.errors import Problem, UserError
from trainer_core.evaluate.grading import SCORE_KEY, is_exact_match, score_function, scored
from trainer_core.generate.decoding import Decoder, positions_of
from trainer_core.model.vocabulary import vocabulary_of
from trainer_core.plugins.datasets import Datasets
from trainer_core.plugins.task import Task
from trainer_core.recipe.schema import Generate, Recipe


class Quiz:
    def __init__(self, task: Task, model: Any, split: str, options: Generate) -> None:
        """Refuses what could not be answered or scored. The model needs no weights."""
        self.split, self.options = split, options
        self.questions = questions = task.questions(split, options.max_samples)
        if task.tokenizer is None or not questions:
            raise UserError(f"the {split} split has no prompts to answer; set data.valid to rows that have")
        self._text, self.vocabulary = task.tokenizer.decode, vocabulary_of(task.tokenizer)
        self.stops = task.served_stops()
        # Like lengths together, and whatever the number of ranks, so that it changes no answer.
        order = sorted(range(len(questions)), key=lambda number: -len(questions[number].prompt))
        self.batches = [order[start : start + options.batch_size] for start in range(0, len(order), options.batch_size)]
        longest = questions[order[0]]
        if (positions := positions_of(model)) and len(longest.prompt) + options.max_new_tokens > positions:
            raise UserError(
                f"a prompt of {len(longest.prompt)} tokens and {options.max_new_tokens} new ones exceed the model's "
                f"{positions} positions; lower eval.generate.max_new_tokens or --max-new-tokens, "
                "or leave out the longest rows"
            )
        self._score = score_function(options.score) if options.score else None
        self._is_correct = task.is_correct or is_exact_match
        prompt, expected = self._text(longest.prompt), self._text(longest.expected)
        if self._score and (fault := scored(self._score, prompt, expected, expected).get("fault")):
            message = f"given an expected answer, it {fault}; it must take prompt, answer and expected"
            raise UserError(Problem(f"{message}, and return a number", SCORE_KEY))

    def graded(self, number: int, written: list[int]) -> dict[str, Any]:
        question, stopped = self.questions[number], bool(written) and written[-1] in self.stops
        prompt, expected = self._text(question.prompt), self._text(question.expected)
        answer = self._text(written[:-1] if stopped else written)
        texts = {"prompt": prompt, "expected": expected, "answer": answer}
        verdict = {"stopped": stopped, "correct": self._is_correct(**texts, stopped=stopped)}
        return {"split": self.split, **texts, **verdict, **(scored(self._score, **texts) if self._score else {})}

    def answered_by(self, model: Any) -> list[dict[str, Any]]:
        """By a whole model in this process."""
        most = self.options.max_new_tokens
        written: dict[int, list[int]] = {}
        decoder = Decoder(
            run=lambda fn: fn(model),
            device=model.device,
            stops=self.stops,
            max_new_tokens=most,
            vocabulary=self.vocabulary,
        )
        for numbers in self.batches:
            written |= dict(zip(numbers, decoder.answers([self.questions[n].prompt for n in numbers]), strict=True))
        return [self.graded(number, written[number]) for number in sorted(written)]


def asked_outside_a_run(recipe: Recipe, max_new_tokens: int | None) -> Generate:
    """`trainer eval` answers all the rows whose loss it gives."""
    own = recipe.eval.generate or Generate()
    changes = {"max_samples": recipe.eval.max_samples, "max_new_tokens": max_new_tokens or own.max_new_tokens}
    return own.model_copy(update=changes)


def quizzes(task: Task, model: Any, datasets: Datasets, options: Generate | None) -> dict[str, Quiz]:
    splits = {"valid": datasets.valid, "test": datasets.test}
    return {name: Quiz(task, model, name, options) for name, rows in splits.items() if options and rows and len(rows)}


def mean_scores(answers: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """A mean of the scores that did not fail would flatter the model, so one failure leaves none."""
    means = {"exact_match": sum(float(one["correct"]) for one in answers) / len(answers)}
    if "score" in answers[0]:
        means["score"] = sum(math.nan if one["score"] is None else one["score"] for one in answers) / len(answers)
    return means


def score_fault(answers: Sequence[Mapping[str, Any]]) -> str | None:
    if faults := [one["fault"] for one in answers if one.get("fault")]:
        return f"there is no score: {SCORE_KEY} failed on {len(faults)} of {len(answers)} answers, and {faults[0]}"
    return None
