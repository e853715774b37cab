"""Which steps are spikes, judged by the updates before them."""

import math
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from trainer_core.plugins.progress import Progress
from trainer_core.recipe.schema import Spikes


class Ceilings(NamedTuple):
    loss: float = math.inf
    grad_norm: float = math.inf


def ceilings(rules: Spikes, done: Progress, until_known: Ceilings) -> Ceilings:
    if len(done.recent) < rules.window // 2:
        return until_known
    found = []
    for values in zip(*done.recent[-rules.window :], strict=True):
        mean = fmean(values)
        spread = math.sqrt(fmean((value - mean) * (value - mean) for value in values))
        spread = max(spread, 1e-3 * abs(mean))  # equal values must not make a spike of any other
        found.append(mean + rules.sigma * spread)
    return Ceilings(*found)


def after_update(rules: Spikes | None, done: Progress, loss: float, grad_norm: float) -> Progress:
    """Adds an applied step to the spike window. Spikes are never added, or a long one would become the norm."""
    recent = [*done.recent, [loss, grad_norm]][-rules.window :] if rules else []
    return replace(done, recent=recent, first_spike=None)


def healthy_until(rules: Spikes, first_spike: int) -> int:
    """Returns the last step that is taken to be healthy. A harmful update comes some steps before the first spike."""
    return max(first_spike - 1 - rules.patience, 0)
