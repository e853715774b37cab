"""The `math` reward's grader. math-verify runs in a process of its own, since a model may write `9^{9^{9^9}}`."""

import logging
import re
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib.metadata import version
from typing import Any

from trainer_core import api
from trainer_core.tasks.grpo.formulas import closing_formula, marked_formula

_VERSION = 1
"""Increase this when the grader may accept or refuse different rows, so that cached data is checked again."""
_CPU_SECONDS = 10
_CPU_SECONDS_TO_LOAD = 300
_INTEGER = re.compile(r"0|-?[1-9]\d*")
_ONE_NUMBER_IN_WORDS = re.compile(r"(?:[a-zA-Z\s,']*\s)?\\?\$?(-?\d+(?:[.,]\d+)*)\$?,?\s[a-zA-Z\s,.'!]*")
_ENDS_IN_AN_ASIDE = re.compile(r"\b(?:where|when|if|for all|check\w*|verify)\b.*$", re.IGNORECASE)
# A word, a date or a time, which math-verify would take for a product, a difference or a ratio.
_TEXT_ANSWER = re.compile(r"(?=.*[aeiouy].*[aeiouy])[a-z]{5,}|\d{4}-\d\d-\d\d|\d\d?:0\d")
_DENIED = re.compile(r"(?:\bnot|n't|\bnever)(?: be| equal(?: to)?)? \W{0,3}\d[\d.,/]{0,30}\W{0,3}$")
_TINY = 1e-3

_process = api.FunctionProcess()


def grader_version() -> str:
    return f"{_VERSION}, math-verify {version('math-verify')}"


def close_grader() -> None:
    _process.close()


def grade(expected: str, answer: str, prompt: str = "", stopped: bool = True) -> bool | None:
    """Returns whether the answer is right, or None if the expected text has no final answer to compare it with."""
    wanted = _expected_formula(expected)
    if wanted is None:
        return None
    part = api.answer_part(answer, prompt, stopped)
    if part is None:
        return False
    is_whole = stopped or "</answer>" in answer
    given = marked_formula(part, is_whole)
    if given is not None:
        if _INTEGER.fullmatch(wanted) and _INTEGER.fullmatch(given):
            return wanted == given
        return _compared(wanted, given, is_prose=False)
    if not is_whole:  # the last number of a truncated text is not an answer
        return False
    if _DENIED.search(part):
        return False
    closing = closing_formula(part)
    if closing is not None and "\\" in closing:
        return _compared(wanted, closing, is_prose=False)
    return _compared(wanted, part.replace("\\$", ""), is_prose=True)


def is_correct(prompt: str, answer: str, expected: str, stopped: bool) -> bool:
    """Grades an answer for `eval.generate`. If there is no formula to compare, the texts must match."""
    try:
        verdict = grade(expected, answer, prompt, stopped)
    except api.CallFailed as failure:
        raise api.RunError(f"math-verify {failure}, on the answer {answer[-200:]!r}; launch again") from None
    return api.is_exact_match(answer, expected, prompt, stopped) if verdict is None else verdict


def why_ungradable(row: Mapping[str, Any]) -> str | None:
    """Returns why `math` cannot grade a row, or None. It is used as `PromptOnlyFormat.row_check`."""
    expected = api.expected_answer(row)
    if expected is None:
        return "the math reward needs the column `answer` or `solution`. Add one to the row, as data.transform can."
    wanted = _expected_formula(expected)
    if wanted is None:
        return "the math reward finds no final answer in the row. Put it in `answer`, with any words in \\text{...}."
    try:
        if grade(expected, f"\\boxed{{{wanted}}}"):
            return None
    except api.CallFailed as failure:
        raise api.UserError(f"math-verify {failure}, on the expected answer {wanted!r:.200}") from None
    return "the expected answer does not score 1 against itself, so no answer could be rewarded. Correct its LaTeX."


def _expected_formula(expected: str) -> str | None:
    part = api.answer_part(expected) or ""
    formula = marked_formula(part)
    if formula is None and not _ENDS_IN_AN_ASIDE.search(part.strip()):
        formula = closing_formula(part)
    if formula is None and (sentence := _ONE_NUMBER_IN_WORDS.fullmatch(part)):
        formula = sentence[1]
    return formula if formula and re.search(r"\w", formula) else None


@lru_cache(maxsize=4096)
def _compared(wanted: str, given: str, is_prose: bool) -> bool:
    """Compares two answers in the child process. The limit is on CPU time, so a busy machine gives the same result."""
    if not given.strip():
        return False
    _process.call(_CPU_SECONDS_TO_LOAD, _load, cpu_time=True)
    try:
        return bool(_process.call(_CPU_SECONDS, _are_equal, wanted, given, is_prose, cpu_time=True))
    except api.CallTimedOut:
        return False


@cache
def _load() -> None:
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    _are_equal("x + 1", "It is $2x$", True)


def _are_equal(wanted: str, given: str, is_prose: bool) -> bool:
    """Compares two answers with math-verify. Its own timeouts use wall-clock time, so they are turned off."""
    from math_verify import parse, verify

    if _TEXT_ANSWER.fullmatch(text := _as_text(wanted)):
        return _as_text(given) == text or (is_prose and _as_text(given).endswith(f" {text}"))
    right = _parsed(wanted)
    found = parse(given, parsing_timeout=None) if is_prose else _parsed(given)
    if not right or not found:
        return False
    if not is_prose and _words(wanted) and _words(wanted) == _words(given):
        return True
    return bool(verify(right, found, timeout_seconds=None)) and not _differ_though_tiny(right[0], found[0])


def _parsed(formula: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse
    from math_verify.parser import NormalizationConfig

    # Its own list of units has `t`, `h` and `ab`, and would make `2t` equal to 2.
    rules = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all")
    latex = LatexExtractionConfig(boxed_match_priority=0, normalization_config=rules)
    return list(parse(f"\\boxed{{{formula}}}", [latex], extraction_mode="first_match", parsing_timeout=None))


def _as_text(formula: str) -> str:
    return " ".join(re.sub(r"\\text\w*|[{}$*]", " ", formula).split()).lower().removesuffix(".").strip()


def _words(formula: str) -> str | None:
    """Returns the words of an answer such as `\\text{No solution}`, or None if it is not only words."""
    words = " ".join(re.sub(r"\\text\w*|[{}]", " ", formula).split())
    return words.lower() if len(words) > 1 and words.replace(" ", "").isalpha() else None


def _differ_though_tiny(right: Any, found: Any) -> bool:
    """math-verify rounds to six decimals, which makes 0.0000001 equal to 0."""
    try:
        first, second = float(right), float(found)
    except (TypeError, ValueError, OverflowError):
        return False
    return max(abs(first), abs(second)) < _TINY and abs(first - second) > _TINY * abs(first)
