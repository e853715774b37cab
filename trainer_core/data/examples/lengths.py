"""Refuses a `data.seq_len` that much of a source does not fit, where the recipe has not said what to do about that."""

from collections.abc import Iterable, Iterator

import numpy as np

from trainer_core.data.examples.parts import Part
from trainer_core.errors import Problem
from trainer_core.recipe.data import Data

_MOST_CUT_PERCENT = 5


def length_problems(data: Data, parts: Iterable[Part], new_tokens: int) -> Iterator[Problem]:
    """`new_tokens` is the room that a prompt leaves for its answer, where the model writes that."""
    if data.too_long is not None:
        return
    for part in {part.store.folder: part for part in parts}.values():  # a file may be named twice
        if not len(part.store.needed):
            continue
        needed = np.sort(part.store.needed)
        if new_tokens:
            needed = needed.clip(max=data.max_prompt_len or needed[-1]) + new_tokens
        cut, allowed = int((needed > data.seq_len).sum()), len(needed) * _MOST_CUT_PERCENT // 100
        if cut <= allowed:
            continue
        fix = f"set it to {needed[-1]}, which fits them all"
        if (enough := needed[-1 - allowed]) < needed[-1]:
            fix = f"set it to {enough}, which fits {100 - _MOST_CUT_PERCENT}% of them, or to {needed[-1]} for all"
        beside = f", beside {new_tokens:,} new tokens" if new_tokens else ""
        yield Problem(
            f"{data.seq_len} is too short for {cut:,} of the {len(needed):,} rows of {part.name} "
            f"({cut / len(needed):.0%}){beside}; {fix}. "
            "To cut such rows or leave them out, set data.too_long to truncate or drop",
            "data.seq_len",
        )
