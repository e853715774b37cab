"""Whether a written answer is the expected one, and the score that a user's function gives it."""

import math
import re
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer_core.errors import Problem, UserError, choose_from
from trainer_core.recipe.values import expand_path

SCORE_KEY = "eval.generate.score"
_FINAL_NUMBER = re.compile(r"####\s*(-?[\d.,]*\d)")
# What opens reasoning, and what the answer then follows: Qwen's and DeepSeek's, gpt-oss's, and Gemma 4's.
_REASONING = {
    "<think>": "</think>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
    "<|channel>thought": "<channel|>",
}


def past_reasoning(text: str, prompt: str = "") -> str | None:
    """None if the reasoning never ends. Some prompts open it themselves."""
    for opening, closing in _REASONING.items():
        if closing in text:
            return text.rpartition(closing)[2]
        if opening in text or prompt.rstrip().endswith(opening):
            return None
    return text


def is_exact_match(answer: str, expected: str, prompt: str = "") -> bool:
    """GSM8K's rule where the expected answer has `#### NUMBER`: that number, commas aside. Otherwise the whole text."""
    if (final := past_reasoning(expected, prompt)) is None:  # it only mentions a tag
        return answer.strip() == expected.strip()
    if (given := past_reasoning(answer, prompt)) is None:
        return False
    if (wanted := _FINAL_NUMBER.search(final)) is None:
        return given.strip() == final.strip()
    found = _FINAL_NUMBER.search(given)
    return found is not None and found[1].replace(",", "") == wanted[1].replace(",", "")


def score_function(named: str) -> Callable[..., Any]:
    file, _, name = named.rpartition(":")
    if not (path := Path(expand_path(file))).is_file():
        raise UserError(Problem(f"there is no file {path}; check the path", SCORE_KEY))
    try:
        functions = {key: value for key, value in runpy.run_path(str(path)).items() if callable(value)}
    except Exception as error:
        raise UserError(Problem(f"cannot load {path}: {error!r}; fix it", SCORE_KEY)) from None
    if name not in functions:
        raise UserError(Problem(f"{path} has no function {name}; {choose_from(name, functions)}", SCORE_KEY))
    function: Callable[..., Any] = functions[name]
    return function


def scored(function: Callable[..., Any], prompt: str, answer: str, expected: str) -> dict[str, Any]:
    """A model in training writes anything, and a function that trips over it is no reason to lose the run."""
    try:
        result = function(prompt=prompt, answer=answer, expected=expected)
    except Exception as error:
        return {"score": None, "fault": f"raised {error!r:.200}"}
    if hasattr(result, "__float__") and math.prod(getattr(result, "shape", ())) == 1 and math.isfinite(result):
        return {"score": float(result)}
    return {"score": None, "fault": f"returned {result!r:.200}"}
