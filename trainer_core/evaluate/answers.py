"""`eval.generate`: the model answers a split's questions, and each answer is graded."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import torch

from trainer_core.errors import Problem, RunError, UserError
from trainer_core.evaluate.grading import is_exact_match
from trainer_core.evaluate.scorer import Scorer
from trainer_core.generate.decoding import Decoding, positions_of
from trainer_core.generate.generator import Generator
from trainer_core.launch.function_process import CallFailed, CallTimedOut
from trainer_core.model.images import prompt_text, shown_images
from trainer_core.model.modes import evaluating
from trainer_core.model.vocabulary import vocabulary_of
from trainer_core.plugins.datasets import Datasets
from trainer_core.plugins.rollout import Sample
from trainer_core.plugins.task import Task
from trainer_core.recipe.schema import Generate, Recipe
from trainer_core.recipe.values import seconds_in

SCORE_KEY = "eval.generate.score"
_TEXTS = ("prompt", "answer", "expected")


class QuestionSet:
    def __init__(self, task: Task, model: Any, split: str, options: Generate) -> None:
        """Refuses questions that could not be answered or scored. The model's weights need not be loaded."""
        self._split, self._score = split, options.score
        self.questions = questions = task.questions(split, options.max_samples)
        if task.tokenizer is None or not questions:
            raise UserError(f"the {split} split has no prompts to answer; set data.valid to rows that have prompts")
        self._text, self._is_correct = task.tokenizer.decode, task.is_correct or is_exact_match
        self._scorer = Scorer(seconds_in(task.recipe.train.hang_timeout) / 2)
        self.decoding = Decoding(
            max_new_tokens=options.max_new_tokens,
            stops=task.served_stops(),
            vocabulary=vocabulary_of(task.tokenizer, task.model_processor),
            processor=task.model_processor,
        )
        # Batch similar lengths together. The batches, and so the answers, do not depend on the number of ranks.
        order = sorted(range(len(questions)), key=lambda number: -len(questions[number].prompt))
        self.batches = [order[start : start + options.batch_size] for start in range(0, len(order), options.batch_size)]
        longest, positions = questions[order[0]], positions_of(model)
        before = 1 if model.config.is_encoder_decoder else len(longest.prompt)
        if positions and before + options.max_new_tokens > positions:
            raise UserError(
                f"a prompt of {len(longest.prompt)} tokens and {options.max_new_tokens} new ones exceed the model's "
                f"{positions} positions; lower eval.generate.max_new_tokens or --max-new-tokens, "
                "or leave out the longest rows"
            )
        if self._score:
            self._try_score(self._score, prompt_text(longest.prompt, self._text), self._text(longest.expected))

    def graded(self, samples: Mapping[int, Sample]) -> dict[int, dict[str, Any]]:
        """Returns a record of each answer with its grade, keyed by the number of its question."""
        answers = {number: self._record(number, sample) for number, sample in samples.items()}
        if self._score:
            self._add_scores(self._score, list(answers.values()))
        return answers

    def _record(self, number: int, sample: Sample) -> dict[str, Any]:
        record = {
            "prompt": prompt_text(self.questions[number].prompt, self._text),
            "expected": self._text(self.questions[number].expected),
            "answer": self._text(sample.ids[:-1] if sample.stopped else sample.ids),
        }
        is_correct = self._is_correct(**record, stopped=sample.stopped)
        verdict = {"stopped": sample.stopped, "correct": is_correct}
        return {"split": self._split, **record, **verdict, **shown_images(self.questions[number].prompt, True)}

    def _add_scores(self, function: str, answers: Sequence[dict[str, Any]]) -> None:
        """Scores the answers. A model in training may generate anything, so a failure is recorded and not raised."""
        with closing(self._scorer):
            for answer in answers:
                answer["score"] = None
            for answer in answers:
                try:
                    answer["score"] = self._scorer.score(function, **{name: answer[name] for name in _TEXTS})
                except CallFailed as failure:
                    answer["fault"] = str(failure)
                    if isinstance(failure, CallTimedOut):  # the other ranks cannot wait that long again
                        return

    def _try_score(self, function: str, prompt: str, expected: str) -> None:
        with closing(self._scorer):
            try:
                self._scorer.check(function, _TEXTS)
            except CallFailed as failure:
                raise UserError(Problem(f"{function} {failure}", SCORE_KEY)) from None
            try:
                self._scorer.score(function, prompt=prompt, answer=expected, expected=expected)
            except CallFailed as failure:
                message = f"given an expected answer, it {failure}; it must return a number"
                raise UserError(Problem(message, SCORE_KEY)) from None


def answer(asked: QuestionSet, generator: Generator) -> list[dict[str, Any]]:
    """Generates the answers across the ranks, and returns all of them on every rank, in the questions' order."""
    world = generator.world
    batches = asked.batches[world.data_rank :: world.data_size]
    requests = [[(asked.questions[number].prompt, [None]) for number in batch] for batch in batches]
    try:
        with evaluating(generator.model):
            generated = generator.generate(requests, asked.decoding, label="answering")
    except torch.OutOfMemoryError:
        raise RunError("out of memory while writing answers; lower eval.generate.batch_size") from None
    samples: dict[int, Sample] = {}
    if not world.rank % world.ranks_per_replica:
        for batch, groups in zip(batches, generated, strict=True):
            samples |= {number: sample for number, [sample] in zip(batch, groups, strict=True)}
    found = dict(pair for pairs in world.gather(list(asked.graded(samples).items())) for pair in pairs)
    return [found[number] for number in range(len(asked.questions))]


def asked_outside_a_run(recipe: Recipe, max_new_tokens: int | None) -> Generate:
    """Returns the generation options for `trainer eval`, which answers all the rows whose loss it reports."""
    own = recipe.eval.generate or Generate()
    changes = {"max_samples": recipe.eval.max_samples, "max_new_tokens": max_new_tokens or own.max_new_tokens}
    return own.model_copy(update=changes)


def question_sets(task: Task, model: Any, datasets: Datasets, options: Generate | None) -> dict[str, QuestionSet]:
    if options is None:
        return {}
    splits = {"valid": datasets.valid, "test": datasets.test}
    return {name: QuestionSet(task, model, name, options) for name, rows in splits.items() if rows and len(rows)}


def mean_scores(answers: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Returns the mean scores. One failed score makes its mean NaN, since the rest alone would flatter the model."""
    means = {"exact_match": sum(float(one["correct"]) for one in answers) / len(answers)}
    if "score" in answers[0]:
        means["score"] = sum(math.nan if one["score"] is None else one["score"] for one in answers) / len(answers)
    return means


def score_fault(answers: Sequence[Mapping[str, Any]]) -> str | None:
    if faults := [one["fault"] for one in answers if one.get("fault")]:
        return f"there is no score: {SCORE_KEY} failed on {len(faults)} of {len(answers)} answers, and {faults[0]}"
    return None
