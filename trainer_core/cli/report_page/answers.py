"""As many of a run's answers as a page can show."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

from trainer_core.run.answers import read_answers

_MOST_VALIDATIONS, _MOST_ANSWERS, _MOST_CHARACTERS = 12, 32, 2000


def sampled_answers(folder: Path) -> list[dict[str, Any]]:
    """The first answers of validations that are spread from the run's first to its last."""
    counts = Counter((answer["step"], answer["split"]) for answer in read_answers(folder))
    keys = list(counts)
    places = (round(place * (len(keys) - 1) / (_MOST_VALIDATIONS - 1)) for place in range(_MOST_VALIDATIONS))
    kept: dict[tuple[int, str], list[Any]] = {keys[place]: [] for place in places if keys}
    for answer in read_answers(folder):
        if (rows := kept.get((answer["step"], answer["split"]))) is not None and len(rows) < _MOST_ANSWERS:
            rows.append([*(_clipped(answer[name]) for name in ("prompt", "expected", "answer")), _verdict(answer)])
    return [{"step": key[0], "split": key[1], "count": counts[key], "rows": rows} for key, rows in kept.items()]


def _clipped(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


def _verdict(answer: dict[str, Any]) -> str:
    parts = ["match" if answer["correct"] else "no match"]
    if isinstance(reward := answer.get("reward"), float):
        parts = [f"reward {reward:.4g}"]
    if isinstance(score := answer.get("score"), float) and math.isfinite(score):
        parts.append(f"score {score:.4g}")
    return "\n".join([*parts, "did not stop"] if answer.get("stopped") is False else parts)
