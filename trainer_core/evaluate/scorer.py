"""Scores answers with a user's `file.py:function`: a reward, or `eval.generate.score`."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer_core.launch.function_process import CallFailed, FunctionProcess, function_in
from trainer_core.recipe.functions import file_and_name


@dataclass
class Scores:
    """The rewards of a batch of answers, as `Scorer.score_batch` returns them."""

    values: list[float | None]
    """The reward of each answer, or None where the function does not apply."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """The values that the function passed to `log_metric`, by name."""
    extras: dict[str, list[str]] = field(default_factory=dict)
    """The columns that the function passed to `log_extra`, by name and converted to text."""


class Scorer:
    """Calls a user's scoring functions, each named as `file.py:function`, in one child process.

    A call that fails raises `CallFailed`. One that takes more than `seconds` ends the process and raises
    `CallTimedOut`. Call `close` when you have finished.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds, self._process = seconds, FunctionProcess()

    def check(self, function: str, arguments: Sequence[str]) -> None:
        """Loads the function, and raises `CallFailed` unless it accepts these keyword arguments."""
        self._call(_check, function, arguments)

    def score(self, function: str, **arguments: Any) -> float:
        """Calls a function that scores one answer, and returns its result, which must be a finite number."""
        return float(self._call(_score, function, arguments))

    def score_batch(self, function: str, arguments: Mapping[str, Any], seed: int) -> Scores:
        """Calls a reward function in TRL's style, which returns a number or None for each answer.

        `arguments` must include the list `completions`. The function also receives `log_metric` and `log_extra`, and
        the random generators of its process are seeded with `seed`.
        """
        scores: Scores = self._call(_score_batch, function, arguments, seed)
        return scores

    def close(self) -> None:
        """Ends the child process. A later call starts a new one."""
        self._process.close()

    def _call(self, work: Callable[..., Any], function: str, *args: Any) -> Any:
        file, name = file_and_name(function)
        return self._process.call(self._seconds, work, str(file), name, *args)


def _check(file: str, name: str, arguments: Sequence[str]) -> None:
    function = function_in(file, name)
    try:
        inspect.signature(function).bind(**dict.fromkeys(arguments))
    except TypeError as error:
        fix = "remove or rename that parameter" if "missing" in str(error) else "add **kwargs"
        given = f"it is given {', '.join(arguments)}, all by name"
        raise CallFailed(f"cannot be called ({error}); {given}, so {fix}") from None
    except ValueError:  # it has no signature
        pass


def _score(file: str, name: str, arguments: Mapping[str, Any]) -> float:
    result = function_in(file, name)(**arguments)
    if hasattr(result, "__float__") and math.prod(getattr(result, "shape", ())) == 1 and math.isfinite(result):
        return float(result)
    raise CallFailed(f"returned {result!r:.200}")


def _score_batch(file: str, name: str, arguments: Mapping[str, Any], seed: int) -> Scores:
    metrics: dict[str, list[float]] = defaultdict(list)
    extras: dict[str, list[str]] = {}
    result = function_in(file, name, seed)(
        **arguments,
        log_metric=lambda key, value: metrics[str(key)].append(float(value)),
        log_extra=lambda key, values: extras.update({str(key): list(map(str, values))}),
    )
    try:
        values = [None if value is None else float(value) for value in result]
    except (TypeError, ValueError):
        raise CallFailed(f"returned {result!r:.200}, and not a list of numbers") from None
    if len(values) != len(arguments["completions"]):
        raise CallFailed(f"returned {len(values)} rewards for {len(arguments['completions'])} answers")
    return Scores(values, dict(metrics), extras)
