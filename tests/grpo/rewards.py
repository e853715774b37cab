"""The tests' reward functions, which TRL is given too."""

import asyncio
import os
import random
import time
from pathlib import Path


def vowels(completions, **_):
    texts = [one if isinstance(one, str) else one[0]["content"] for one in completions]
    return [sum(map(text.count, "aeiou")) / 3 for text in texts]


def low_ids(prompts, completion_ids, limit, **_):
    """It does not apply to a row without a `limit`."""
    return [most and sum(one < most for one in ids) / len(ids) for ids, most in zip(completion_ids, limit, strict=True)]


def mean_id(completion_ids, **_):
    return [sum(ids) / len(ids) / 256 for ids in completion_ids]


async def noisy(completions, trainer_state, log_metric, log_extra, **_):
    await asyncio.sleep(0)
    log_metric("steps_done", trainer_state.global_step)
    log_extra("characters", [len(text) for text in completions])
    return [random.random() for _ in completions]


def faulty(completions, number, fault_file, trainer_state, **_):
    """Fails on one row from the third step on, in the way that a file names."""
    fault = Path(fault_file[0]).read_text() if trainer_state.global_step >= 2 and 3 in number else None
    if fault == "raises":
        raise KeyError("no such thing")
    if fault == "hangs":
        time.sleep(1000)
    if fault == "dies":
        os._exit(7)
    scores = [float("nan") if fault == "nan" and own == 3 else len(set(text)) for text, own in zip(completions, number)]  # noqa: B905
    return scores[1:] if fault == "short" else scores


def needs_more(completions, difficulty, **_):
    return difficulty
