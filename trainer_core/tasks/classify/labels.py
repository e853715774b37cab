"""Works out from the data what kind of problem it is and which labels it has, and numbers a row's labels."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from trainer_core import api
from trainer_core.tasks.classify.rows import Label, as_name

ProblemType = Literal["single_label", "multi_label", "regression"]
IN_TRANSFORMERS: dict[ProblemType, str] = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
MOST_LABELS = 100_000
_WITH_COMMA = re.compile(r"-?[\d .]+,[\d,.]+")
_WITH_UNIT = re.compile(r"-?[$€£][\d,.]+|-?[\d,.]+ ?[%$€£]")
_MOST_SCATTERED = 20
"""More whole numbers than this, with gaps between them, may well be amounts."""


@dataclass(frozen=True)
class Labels:
    problem: ProblemType
    names: Sequence[str]
    are_vectors: bool = False
    """Whether each row has 0 or 1 for every label, instead of a list of those that apply."""

    @cached_property
    def _numbers(self) -> dict[str, int]:
        by_name = {as_name(name): number for number, name in enumerate(self.names)}
        by_name = {name.casefold(): number for name, number in by_name.items()} | by_name
        has_digits = any(name.isdigit() for name in self.names)
        return by_name if has_digits else by_name | {str(number): number for number in by_name.values()}

    def target(self, label: Label) -> Any:
        """Returns what the loss compares the logits with. Raises ValueError if the label does not fit."""
        if self.problem == "regression":
            if not isinstance(label, int | float):
                raise ValueError(f"the label {_shown(label)} is not a number, and the problem is regression")
            return float(label)
        if self.problem == "single_label":
            if isinstance(label, tuple):
                raise ValueError(f"the row has the list {_shown(label)}, and the problem is single_label")
            return self._number(label)
        listed = label if isinstance(label, tuple) else (label,)
        if self.are_vectors and len(listed) != len(self.names):
            raise ValueError(f"the row has {len(listed)} zeros and ones, and there are {len(self.names)} labels")
        if not self.are_vectors and len(set(listed)) < len(listed):
            raise ValueError("the row lists a label twice, as with a label for each token, which is not supported")
        numbers = set() if self.are_vectors else set(map(self._number, listed))
        return list(map(float, listed if self.are_vectors else (at in numbers for at in range(len(self.names)))))

    def _number(self, label: str | float) -> int:
        if (number := self._numbers.get(str(label), self._numbers.get(str(label).casefold()))) is None:
            more = ", ..." if len(self.names) > 8 else ""
            if str(label).lower() in ("yes", "no", "on", "off") and {"true", "false"} & set(self.names):
                more += " (YAML reads this word as true or false, unless the recipe has it in quotes)"
            raise ValueError(f"the label {_shown(label)} is not one of {', '.join(self.names[:8])}{more}")
        return number

    def fits(self, found: Collection[Label]) -> bool:
        try:
            for label in found:
                self.target(label)
        except ValueError:
            return False
        return True


def are_vectors(found: Collection[Label]) -> bool:
    """As a list of labels, such a row would name one twice, or every row would have both of two labels."""
    lengths = {len(label) if isinstance(label, tuple) else 0 for label in found}
    return len(lengths) == 1 and min(lengths) > 1 and _each(found) <= {0, 1}


def problem_of(found: Mapping[Label, str], listed: Sequence[str] | None, key: str) -> ProblemType:
    """`found` has the place of each label's first row, and `listed` the names that the recipe gives."""
    if any(isinstance(label, tuple) for label in found):
        return "multi_label"
    if listed:
        return "regression" if len(listed) == 1 else "single_label"
    fractions, names = ([label for label in found if isinstance(label, kind)] for kind in (float, str))
    if fractions and names:
        mixed = f"{found[fractions[0]]} has the label {fractions[0]}, and {found[names[0]]} has {_shown(names[0])}"
        raise api.UserError(api.Problem(f"{mixed}; fix the rows, or choose single_label if all are names", key))
    numbers = [label for label in found if isinstance(label, int)]
    if (
        not (fractions or names)
        and len(numbers) > _MOST_SCATTERED
        and max(numbers) - min(numbers) >= 1.25 * len(numbers)
    ):
        cause = f"the labels are {len(numbers):,} whole numbers from {min(numbers)} to {max(numbers)}"
        raise api.UserError(api.Problem(f"{cause}; set it to regression for amounts, or single_label for classes", key))
    return "regression" if fractions else "single_label"


def names_of(found: Mapping[Label, str], problem: ProblemType, key: str) -> list[str]:
    if problem == "regression":
        return ["score"]
    if are_vectors(found):
        return [str(number) for label in list(found)[:1] if isinstance(label, tuple) for number in range(len(label))]
    each = _each(found)
    numbers, names = ({one for one in each if isinstance(one, str) == is_name} for is_name in (False, True))
    if doubt := next(_doubts(found), None):
        raise api.UserError(api.Problem(f"{doubt}; fix the rows, or list all the labels here if they are meant", key))
    if not names and min(numbers, default=1) == 0 and all(isinstance(one, int) for one in numbers):
        numbers = set(range(min(max(numbers), MOST_LABELS) + 1))  # so that a label is its logit's number
    if not 2 <= len(numbers | names) <= MOST_LABELS:
        cause = f"a classifier needs from 2 to {MOST_LABELS:,} labels, and the data has {len(numbers | names):,}"
        raise api.UserError(api.Problem(f"{cause}; check the column that data.fields names", key))
    return [
        *map(str, sorted(numbers)),
        *map(str, sorted(names, key=lambda name: (getattr(name, "number", MOST_LABELS), name))),
    ]


def _doubts(found: Mapping[Label, str]) -> Iterator[str]:
    """Yields the signs that a slip in the data would become a class of its own."""
    places = {one: place for label, place in reversed([*found.items()]) for one in _each([label])}
    names, numbers = ([one for one in places if isinstance(one, str) == is_name] for is_name in (True, False))

    def has(label: Any) -> str:
        return f"{places[label]} has the label {_shown(label)}"

    if {-1, 0, 1} <= set(numbers) and -2 not in numbers:
        yield f"{has(-1)}, which often marks a row without a label"
    for name in filter(_WITH_COMMA.fullmatch, names):
        yield f"{has(name)}, and a number is read only with a decimal point and no separators"
    for name in filter(_WITH_UNIT.fullmatch, names):
        yield f"{has(name)}, and a number is read only without its unit"
    for name in names:
        if part := next((one for one in map(str.strip, re.split("[,;|]", name)) if one != name and one in places), ""):
            yield f'{has(name)}, and {has(part)}. Several labels are read only as a list, such as ["a", "b"]'
    if names and numbers:
        yield f"{has(numbers[-1])}, which is a number, and {has(names[-1])}"
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(name.casefold().rstrip("."), name)) != name:
            yield f"{has(name)}, and {has(other)}"


def _each(found: Collection[Label]) -> set[Any]:
    return {one for label in found for one in (label if isinstance(label, tuple) else (label,))}


def _shown(label: Label) -> str:
    return repr(list(label) if isinstance(label, tuple) else label)[:60]
