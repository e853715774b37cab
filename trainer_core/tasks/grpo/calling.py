"""What runs in the reward functions' own process."""

import inspect
from collections import defaultdict
from typing import Any

from trainer_core import api


def why_not_callable(file: str, name: str, arguments: list[str]) -> str | None:
    function = api.function_in(file, name)
    try:
        inspect.signature(function).bind(**dict.fromkeys(arguments))
    except TypeError as error:
        return str(error)
    except ValueError:  # it has no signature
        pass
    return None


def call(file: str, name: str, seed: int, arguments: dict[str, Any]) -> dict[str, Any]:
    """The `rewards`, and the `metrics` and `extras` that it logged."""
    metrics: dict[str, list[float]] = defaultdict(list)
    extras: dict[str, list[str]] = {}
    result = api.function_in(file, name, seed)(
        **arguments,
        log_metric=lambda key, value: metrics[str(key)].append(float(value)),
        log_extra=lambda key, values: extras.update({str(key): list(map(str, values))}),
    )
    try:
        rewards = [None if value is None else float(value) for value in result]
    except (TypeError, ValueError):
        raise api.CallFailed(f"returned {result!r:.200}, and not a list of numbers") from None
    if len(rewards) != (count := len(arguments["completions"])):
        raise api.CallFailed(f"returned {len(rewards)} rewards for {count} answers")
    return {"rewards": rewards, "metrics": dict(metrics), "extras": extras}
