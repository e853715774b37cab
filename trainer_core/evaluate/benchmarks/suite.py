"""A recipe's benchmarks, opened and ready to be scored. Import it only where lm-eval is installed."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any

import lm_eval.api.task
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import resolve_max_length

from indexed_data.streams import tell
from trainer_core.data.randomness import generator_states, kept_generators, seed_generators
from trainer_core.errors import Problem, UserError
from trainer_core.evaluate.benchmarks.loading import load_benchmark
from trainer_core.evaluate.benchmarks.requests import Lengths, Requests
from trainer_core.evaluate.benchmarks.work import Answerer, Generation
from trainer_core.model.prompt_format import PromptFormat
from trainer_core.model.vocabulary import vocabulary_of
from trainer_core.plugins.task import Task
from trainer_core.recipe.schema import Benchmark

_TRIED_DOCUMENTS = 8
# A record's own names, which a metric of that name must not take.
_TAKEN = ("kind", "step", "split", "data", "loss")


class OpenBenchmark:
    def __init__(self, options: Benchmark, task: Task, tokenizer: Any, prompt_format: PromptFormat) -> None:
        self._options, self._recipe, self._tokenizer = options, task.recipe, tokenizer
        self._vocabulary, self._format = vocabulary_of(task.tokenizer), prompt_format
        self._has_told_of_cuts = False
        self._is_from_scratch = task.recipe.model.path is None
        self._positions = positions = resolve_max_length(task.config, tokenizer)
        with self._blamed(), kept_generators():
            seed_generators(DEFAULT_OTHER_SEED)  # as lm-eval does
            random.seed(DEFAULT_RANDOM_SEED)
            if (options.max_length or 0) > positions:
                raise UserError(f"max_length is more than the model's {positions} positions; lower it")
            if options.apply_chat_template and (fault := prompt_format.fault_with(tokenizer)):
                raise UserError(f"{fault}; remove apply_chat_template")
            self.name, self._loaded = load_benchmark(options.name)
            self._states = generator_states()
            for name, one in self._loaded["tasks"].items():
                if getattr(one, "UNSAFE_CODE", False):
                    raise UserError(f"{name} runs the code that the model writes; use it on the export, in a sandbox")
                if (own := one.get_config("num_fewshot")) == 0 and options.num_fewshot:
                    raise UserError(f"{name} fixes its num_fewshot at 0; remove yours")
                one.set_config("num_fewshot", (own or 0) if options.num_fewshot is None else options.num_fewshot)

    def try_out(self) -> None:
        """Without a model, for what is wrong with its templates, settings or metrics."""
        trained = self._recipe.data.seq_len
        try:
            self._scores(_dummy_answers, trained, min(self._options.limit or _TRIED_DOCUMENTS, _TRIED_DOCUMENTS))
        except Exception:  # some metrics need a document of every kind
            self.scores(_dummy_answers, trained)

    def scores(self, answer: Answerer, trained: int) -> dict[str, float]:
        """Under names such as `acc`, and for the tasks inside a group, `acc/TASK`. `trained` is the length of the
        longest rows that the run has had."""
        with self._blamed():
            return self._scores(answer, trained, self._options.limit)

    def _lengths(self, trained: int) -> Lengths:
        """A config's positions are only an upper bound. Beyond those that were trained, a model's scores are noise."""
        if self._options.max_length:
            return Lengths(request=self._options.max_length, window=self._options.max_length)
        window = min(trained, self._positions)
        return Lengths(request=window if self._is_from_scratch else self._positions, window=window)

    def _scores(self, answer: Answerer, trained: int, limit: int | None) -> dict[str, float]:
        for one in self._loaded["tasks"].values():
            one.set_fewshot_seed(DEFAULT_OTHER_SEED)
        lengths = self._lengths(trained)
        requests = Requests(
            self._recipe, self._options, self._tokenizer, self._vocabulary, self._format, lengths, answer
        )
        # Tasks draw from the global generators: the same numbers each time, and none of the run's.
        with kept_generators(self._states), _without_bars():
            results: Any = evaluate(
                lm=requests,
                task_dict=self._loaded,
                limit=limit,
                bootstrap_iters=0,  # which would fork the rank
                log_samples=False,
                apply_chat_template=self._options.apply_chat_template,
                fewshot_as_multiturn=True,
            )
        if requests.cut and answer is not _dummy_answers and not self._has_told_of_cuts:
            self._has_told_of_cuts = True
            tell(
                f"note: {requests.cut:,} requests of {self.name} exceed {lengths.request} tokens, and lose their start"
            )
        by_task = sorted(results["results"].items(), key=lambda pair: pair[0] != self.name)
        return {
            metric if name == self.name else f"{metric}/{name}": value
            for name, found in by_task
            for metric, value in _metrics(found)
        }

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a task is its author's templates, functions and data
            text = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
            cause = error if isinstance(error, UserError) else f"lm-eval fails on it ({text})"
            raise UserError(Problem(f"{self._options.name}: {cause}", "eval.benchmarks")) from None


def _metrics(found: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """lm-eval's keys are `METRIC,FILTER`."""
    for key, value in found.items():
        if "," in key and "_stderr," not in key and isinstance(value, Real):
            short = key.removesuffix(",none")
            yield key if short in _TAKEN else short, float(value)


def _dummy_answers(batches: Sequence[Sequence[Any]], generation: Generation | None) -> list[Any]:
    return [[] if generation else [(-1.0, False)] * len(row[1]) for batch in batches for row in batch]


@contextmanager
def _without_bars() -> Iterator[None]:
    """It draws one for every task, with no switch."""
    theirs, lm_eval.api.task.tqdm = lm_eval.api.task.tqdm, lambda items, **_: items
    try:
        yield
    finally:
        lm_eval.api.task.tqdm = theirs
