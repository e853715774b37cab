"""Extracts the formula from a final answer, and strips its units and decoration.

Left to search a text itself, math-verify falls back on any number in it, and so reads `2\\sqrt{3}` as 2.
"""

import re
import unicodedata

from trainer_core import api

_TEXT = r"\\(?:text\w*|mbox|mathrm)\s*\{"
_NOT_PROSE = re.compile(rf"(?:{_TEXT}|\\(?:begin|end|operatorname)\s*\{{)[^{{}}]*\}}|\\[a-zA-Z]+")
_NAMES = r"(?:and|or|pi|sqrt|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|mod|inf|infinity|percent)\b"
_SHORT_WORDS = r"(?:is|of|to|be|[Ss]o|[Ww]e|[Ii]t|in|at|as|by|on)"
# Letters beside a digit or an operator are a product, as in `2abc + xyz`.
_WORD = re.compile(rf"(?<![\w^/+=({{-])(?<![+-] )(?!{_NAMES})(?:[^\W\d_]{{3,}}|{_SHORT_WORDS})\b(?!\s*[+^]| - [a-z])")
_STATED = re.compile(r"\banswer\**(?:\s+is\b:?|\s*:)(.+?)(\.(?=\s|$)|\n|$)", re.IGNORECASE)
_AFTER_HASHES = re.compile(r"(?<!#)####(?!#)\s*(.+)(\n?)")
_IN_DOLLARS = re.compile(r"\s*\$+[^$]+\$+\.?\s*")
_DECORATION = re.compile(r"\\?\$|[€£¥₹]|(?<!\\)\\[()\[\]]|^\*\*|\*\*(?=\.?$)")
_SPACE = r"(?:\s|\\[,;:! ]|~)"
_POWER = r"(?:\^\{?-?\d\}?|[²³])?"
_SHORT_UNIT = r"(?:[cmk]m|[km]g|m[lL]|ft|lbs?|oz|mph|hrs?)"
_UNIT = re.compile(
    rf"(?<=[\d}})\]%π]|(?<=\\p)i|(?<=\\cir)c)(?:{_SPACE}*{_TEXT}(?P<text>[\s~/]*[a-zA-Z][a-zA-Z\s./~^\d]*)\}}"
    rf"|\s*{_SHORT_UNIT}|\s+(?P<words>(?:[a-zA-Z]{{3,}}|[mgL]|in|sq\.?)(?:[ /][a-zA-Z]+){{0,3}})){_POWER}$"
)
_NO_UNIT = re.compile(r"\s*(?:[ap]\.?m\b|[ie]\s*$|(?:or|and|not|percent|pi|sqrt)\b)|.*\b(?:not|or)\b", re.IGNORECASE)
_VULGAR = re.compile(" ?([\u00bc-\u00be\u2150-\u215e])")
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_REWRITTEN = [
    (re.compile("\N{MINUS SIGN}"), "-"),
    (re.compile("\N{MULTIPLICATION SIGN}"), r"\\times "),
    (re.compile(r"^(\d+) (\d+)/(\d+)$"), r"\1\\frac{\2}{\3}"),
    (re.compile("π"), r"\\pi "),
    (re.compile(r"°[CF]?"), r"^{\\circ}"),
    (re.compile(r"√\s*(\d+|\w|\([^()]*\))"), r"\\sqrt{\1}"),
    (re.compile(r"(?<=\d)(?:\\,| )(?=\d{3}\b)"), ""),
    (re.compile(r"(?<=\d)e([-+]?\d+)$"), r"\\times 10^{\1}"),
]


def marked_formula(text: str, is_whole: bool = True) -> str | None:
    """Returns the formula in a box, after `####` or after "the answer is", or the whole text if that is a formula."""
    box = api.boxed(text)
    if box is not None:
        return _bare(box)
    for pattern in (_AFTER_HASHES, _STATED):
        for candidate, ending in pattern.findall(text)[-1:]:
            if (is_whole or ending) and _is_formula(_bare(candidate)):
                return _bare(candidate)
    return _bare(text) if _IN_DOLLARS.fullmatch(text) or _is_formula(_bare(text)) else None


def closing_formula(text: str) -> str | None:
    """Returns the formula that a text ends with, as in "so she has $\\frac{1}{2}$ left"."""
    line = _bare(text.strip().rpartition("\n")[2])
    start = max((word.end() for word in _WORD.finditer(_blanked(line))), default=0)
    formula = line[start:].lstrip(" ,:;").rpartition("=")[2].strip()
    return formula if re.search(r"[\d\\]", formula) else None


def _is_formula(text: str) -> bool:
    """A single word counts, since it may be a name or `yes`."""
    if "\n" in text and "\\begin" not in text:
        return False
    return bool(text) and (text.isalpha() or not _WORD.search(_blanked(text)))


def _blanked(text: str) -> str:
    return _NOT_PROSE.sub(lambda found: " " * len(found[0]), text)


def _as_fraction(found: re.Match[str]) -> str:
    above, below = unicodedata.normalize("NFKC", found[1]).split("\N{FRACTION SLASH}")
    return f"\\frac{{{above}}}{{{below}}}"


def _bare(formula: str) -> str:
    formula = _DECORATION.sub("", formula.strip()).strip().removesuffix(".").strip()
    unit = _UNIT.search(formula)
    if unit and not _NO_UNIT.match(name := unit["text"] or unit["words"] or ""):
        formula = formula[: unit.start()]
        if zeros := _SCALES.get(name.strip().partition(" ")[0]):
            formula += f"\\times 10^{{{zeros}}}"
    formula = _VULGAR.sub(_as_fraction, formula)
    for pattern, replacement in _REWRITTEN:
        formula = pattern.sub(replacement, formula)
    return formula.strip()
