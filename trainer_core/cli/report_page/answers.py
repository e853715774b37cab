"""Picks as many of a run's generated answers as a page can show."""

import math
from collections import Counter, defaultdict
from itertools import zip_longest
from typing import Any

from trainer_core.cli.report_page.held_out import split_name
from trainer_core.run.answers import read_answers
from trainer_core.stores import StorePath

_MOST_STEPS, _FEWEST_STEPS_OF_A_SPLIT, _MOST_ANSWERS, _MOST_CHARACTERS = 12, 4, 32, 2000
_MOST_OF_AN_EPISODE, _MOST_IMAGES = 50_000, 8


def sampled_answers(folder: StorePath) -> list[dict[str, Any]]:
    """Returns the first answers at a few steps of each split, which are spread from its first step to its last."""
    counts = Counter((answer["split"], answer["step"]) for answer in read_answers(folder))
    steps = defaultdict(list)
    for split, step in counts:
        steps[split].append(step)
    most = max(_MOST_STEPS // max(len(steps), 1), _FEWEST_STEPS_OF_A_SPLIT)
    kept: dict[tuple[str, int], list[Any]] = {
        (split, own[round(place * (len(own) - 1) / (most - 1))]): []
        for split, own in sorted(steps.items(), key=lambda pair: pair[0] != "train")
        for place in range(most)
    }
    for answer in read_answers(folder):
        if (rows := kept.get((answer["split"], answer["step"]))) is not None and len(rows) < _MOST_ANSWERS:
            most = _MOST_OF_AN_EPISODE if "messages" in answer else _MOST_CHARACTERS
            texts = _clipped(answer["prompt"]), _clipped(answer["expected"]), _clipped(answer["answer"], most)
            rows.append([*texts, _verdict(answer), *_images(answer)])
    return [{"label": _label(*key), "count": counts[key], "rows": rows} for key, rows in kept.items()]


def _label(split: str, step: int) -> str:
    split, comma, how = split.partition(",")  # as in `valid, sampled`
    return f"{split_name(split)}{comma}{how}, step {step:,}"


def _clipped(text: str, most: int = _MOST_CHARACTERS) -> str:
    half = most // 2
    return text if len(text) <= most else f"{text[:half]} […] {text[-half:]}"


def _images(answer: dict[str, Any]) -> list[list[str]]:
    """Returns the name and the thumbnail of each image. A training step's answers have no thumbnails."""
    names, thumbnails = (one if isinstance(one := answer.get(key), list) else [] for key in ("images", "thumbnails"))
    pairs = zip_longest(names[:_MOST_IMAGES], thumbnails[:_MOST_IMAGES], fillvalue="")
    return [[_clipped(str(name)), url if str(url).startswith("data:image/webp;base64,") else ""] for name, url in pairs]


def _verdict(answer: dict[str, Any]) -> str:
    parts = [] if answer["correct"] is None else ["match" if answer["correct"] else "no match"]
    if isinstance(reward := answer.get("reward"), float):
        parts = [f"reward {reward:.4g}"]
    if isinstance(score := answer.get("score"), float) and math.isfinite(score):
        parts.append(f"score {score:.4g}")
    return "\n".join([*parts, "hit the token limit"] if answer.get("stopped") is False else parts)
