"""A recipe's benchmarks, opened and ready to be scored. Import it only where lm-eval is installed."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any
from unittest.mock import patch

from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import resolve_max_length

from indexed_data.streams import tell
from trainer_core.data.randomness import generator_states, kept_generators, seed_generators
from trainer_core.errors import Problem, UserError
from trainer_core.evaluate.benchmarks.loading import load_benchmark
from trainer_core.evaluate.benchmarks.requests import Lengths, Requests
from trainer_core.evaluate.benchmarks.standard_errors import BOOTSTRAP_ITERS, bootstrap_in_this_process
from trainer_core.evaluate.benchmarks.work import Answerer, Generation
from trainer_core.model.prompt_format import PromptFormat
from trainer_core.model.vocabulary import vocabulary_of
from trainer_core.plugins.task import Task
from trainer_core.recipe.schema import Benchmark

_TRIED_DOCUMENTS = 8
# Every record reserves these fields, so a metric with such a name keeps its filter, as in `loss,none`.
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
                raise UserError(f"max_length is more than the model's context length of {positions} tokens; lower it")
            if options.apply_chat_template and (fault := prompt_format.fault_with(tokenizer)):
                raise UserError(f"{fault}; remove apply_chat_template")
            self.name, self._loaded = load_benchmark(options.name)
            self._states = generator_states()
            for name, one in self._loaded["tasks"].items():
                if getattr(one, "UNSAFE_CODE", False):
                    fix = "export the model, and run lm-eval on it in a sandbox"
                    raise UserError(f"{name} runs the code that the model writes; {fix}")
                if (own := one.get_config("num_fewshot")) == 0 and options.num_fewshot:
                    raise UserError(f"{name} is always zero-shot; remove num_fewshot from this benchmark")
                one.set_config("num_fewshot", (own or 0) if options.num_fewshot is None else options.num_fewshot)

    def try_out(self) -> None:
        """Scores a few documents with made-up answers, to find errors in templates, settings or metrics early."""
        trained = self._recipe.data.seq_len
        try:
            self._scores(_dummy_answers, trained, min(self._options.limit or _TRIED_DOCUMENTS, _TRIED_DOCUMENTS))
        except Exception:  # some metrics need a document of every kind
            self.scores(_dummy_answers, trained)

    def scores(self, answer: Answerer, trained: int) -> dict[str, float]:
        """Returns scores named like `acc` and `acc_stderr`, or `acc/TASK` and `acc_stderr/TASK` for a group's tasks.

        `trained` is the longest sequence length that the run has trained on.
        """
        with self._blamed():
            return self._scores(answer, trained, self._options.limit)

    def _lengths(self, trained: int) -> Lengths:
        """The config's context length is only an upper bound: scores at positions that were never trained are noise."""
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
        # lm-eval draws a progress bar for every task, and has no option to turn that off.
        without_bars = patch("lm_eval.api.task.tqdm", lambda items, **_: items)
        # Tasks use the global random generators. They get the same numbers each time, and training is unaffected.
        with kept_generators(self._states), without_bars, bootstrap_in_this_process():
            results: Any = evaluate(
                lm=requests,
                task_dict=self._loaded,
                limit=limit,
                bootstrap_iters=BOOTSTRAP_ITERS,
                log_samples=False,
                apply_chat_template=self._options.apply_chat_template,
                fewshot_as_multiturn=True,
            )
        if requests.cut and answer is not _dummy_answers and not self._has_told_of_cuts:
            self._has_told_of_cuts = True
            tell(
                f"note: {requests.cut:,} requests of {self.name} are longer than {lengths.request} tokens, "
                "and are truncated on the left"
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
        except Exception as error:  # a task runs its author's templates and functions, so anything can be raised
            text = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
            cause = error if isinstance(error, UserError) else f"lm-eval failed on this benchmark ({text})"
            raise UserError(Problem(f"{self._options.name}: {cause}", "eval.benchmarks")) from None


def _metrics(found: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Yields each score, and then its standard error if it has one. lm-eval's keys are `METRIC,FILTER`."""
    for key, value in found.items():
        metric, comma, filter_name = key.partition(",")
        if not comma or metric.endswith("_stderr") or not isinstance(value, Real):
            continue
        ending = "" if filter_name == "none" and metric not in _TAKEN else f",{filter_name}"
        yield metric + ending, float(value)
        if isinstance(error := found.get(f"{metric}_stderr,{filter_name}"), Real) and math.isfinite(error):
            yield f"{metric}_stderr{ending}", float(error)


def _dummy_answers(batches: Sequence[Sequence[Any]], generation: Generation | None) -> list[Any]:
    return [[] if generation else [(-1.0, False)] * len(row[1]) for batch in batches for row in batch]
