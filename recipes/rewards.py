"""Reward functions for `task: grpo`. Each is given the rows' columns by name, and returns a number for each answer."""

import re
from typing import Any


def first_number(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """1 where the text begins with the row's `answer`, and no further digit follows."""
    return [float(re.match(r"\d*", text)[0] == right) for text, right in zip(completions, answer, strict=True)]
