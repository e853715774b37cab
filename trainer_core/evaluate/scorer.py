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
    values: list[float | None]
    """One for each answer. None where the function does not apply."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """What the function gave to `log_metric`."""
    extras: dict[str, list[str]] = field(default_factory=dict)
    """What it gave to `log_extra`."""


class Scorer:
    """The functions share one process, which is ended if a call takes over `seconds`. A failure is a `CallFailed`."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._process = seconds, FunctionProcess()

    def check(self, function: str, arguments: Sequence[str]) -> None:
        """Loads the function, and sees that it takes these arguments by name."""
        self._call(_check, function, arguments)

    def score(self, function: str, **arguments: Any) -> float:
        """With a function that is given one answer."""
        return float(self._call(_score, function, arguments))

    def score_batch(self, function: str, arguments: Mapping[str, Any], seed: int) -> Scores:
        """With a function that is given a list of `completions`, `log_metric` and `log_extra`, as TRL's rewards are."""
        scores: Scores = self._call(_score_batch, function, arguments, seed)
        return scores

    def close(self) -> None:
        self._process.close()

    def _call(self, work: Callable[..., Any], function: str, *args: Any) -> Any:
        file, name = file_and_name(function)
        return self._process.call(self._seconds, work, str(file), name, *args)


def _check(file: str, name: str, arguments: Sequence[str]) -> None:
    function = function_in(file, name)
    try:
        inspect.signature(function).bind(**dict.fromkeys(arguments))
    except TypeError as error:
        given = f"it is given {', '.join(arguments)}, all by name, so let it take those or **kwargs"
        raise CallFailed(f"cannot be called ({error}); {given}") from None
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
