"""Splitting a corpus into train, valid and test ranges of documents."""

import math
import re
from collections.abc import Iterable
from itertools import accumulate
from typing import Literal

from indexed_data.errors import DataError

Rounding = Literal["flagai", "megatron"]
SPLIT_NAMES = ("train", "valid", "test")


def added_in_order(values: Iterable[float]) -> float:
    """Add from left to right. Since Python 3.12 `sum` rounds differently, which would change splits and blends."""
    return [0.0, *accumulate(values)][-1]


def parse_split(split: str) -> tuple[float, float, float]:
    """Turn "90,10" or "98/1/1" into three fractions that sum to one."""
    try:
        weights = [float(part) for part in re.split("[,/]", split)]
    except ValueError:
        weights = []
    total = added_in_order(weights)
    if not 1 <= len(weights) <= 3 or min(weights) < 0 or not 0 < total < math.inf:
        raise DataError(
            f"The split {split!r} is not valid. Give the shares of train, valid and test as one to three numbers, "
            'none negative and not all zero, as in "90,10" or "98,1,1".'
        )
    train, valid, test = (weight / total for weight in [*weights, 0.0, 0.0][:3])
    return train, valid, test


def split_ranges(split: str, count: int, rounding: Rounding = "flagai") -> tuple[range, range, range]:
    """The train, valid and test documents among `count`, rounded as FlagAI or as megatron-core rounds them."""
    fractions = parse_split(split)
    if rounding == "flagai":
        ends = list(accumulate(round(fraction * count) for fraction in fractions))
        excess = ends[-1] - count
        ends = [max(0, end - excess) for end in ends]
    elif rounding == "megatron":
        ends = [round(fraction * count) for fraction in accumulate(fractions)]
    else:
        raise DataError(f"The split rounding {rounding!r} is unknown. Use 'flagai' or 'megatron'.")
    return range(ends[0]), range(ends[0], ends[1]), range(ends[1], ends[2])
