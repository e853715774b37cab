"""Computes advantages and their statistics from rewards. A reward of None is ignored."""

import math
from collections.abc import Iterable, Sequence

Rewards = Sequence[float | None]
_LEAST_SPREAD = 1e-4


def mean(values: Iterable[float | None]) -> float:
    known = [value for value in values if value is not None]
    return math.fsum(known) / len(known) if known else math.nan


def spread(values: Rewards) -> float:
    """Returns the sample standard deviation."""
    known, centre = [value for value in values if value is not None], mean(values)
    return 0.0 if is_flat(known) else math.sqrt(math.fsum((value - centre) ** 2 for value in known) / (len(known) - 1))


def is_flat(group: Rewards) -> bool:
    return len(set(group) - {None}) < 2


def advantages_of(groups: Sequence[Rewards], scale: str) -> list[list[float]]:
    overall = spread([reward for group in groups for reward in group])

    def within(group: Rewards) -> list[float]:
        centre, flat = mean(group), is_flat(group)
        unit = 1.0 if scale == "none" else (overall if scale == "batch" else spread(group)) + _LEAST_SPREAD
        return [0.0 if reward is None or flat else (reward - centre) / unit for reward in group]

    return [within(group) for group in groups]
