"""Recipe values that are written with a unit."""

import math
import os
import re
import sysconfig
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from trainer_core.stores import is_url

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _count(value: Any) -> Any:
    if isinstance(value, str) and (match := re.fullmatch(rf"{_NUMBER} ?([kmbt])", value.lower())):
        return math.ceil(Fraction(match[1]) * _MULTIPLES[match[2]])
    return _not_boolean(value)


def span_steps(span: int | str, total_steps: int, steps_per_epoch: float) -> Fraction:
    """The steps in a span such as `10`, `3%` or `1 epoch`; not always a whole number."""
    match = re.fullmatch(rf"{_NUMBER} ?(%|epochs?|steps?|)", str(span).strip())
    if match and match[2] == "%" and Fraction(match[1]) <= 100:
        return Fraction(match[1]) / 100 * total_steps
    if match and match[2].startswith("epoch"):
        return Fraction(match[1]) * Fraction(steps_per_epoch).limit_denominator()
    if match and match[2] != "%" and Fraction(match[1]).denominator == 1:
        return Fraction(match[1])
    raise ValueError(f"{span} is not a valid length; write steps (10), a share of the run (3%) or epochs (1 epoch)")


def _span(value: Any) -> Any:
    span_steps(_not_boolean(value), 1, 1)
    return value


def epochs_in(period: int | str) -> float | None:
    """The number of epochs in an interval such as `2 epochs`, or None if the interval is in steps."""
    found = re.fullmatch(rf"{_NUMBER} ?epochs?", str(period).strip())
    return float(found[1]) if found else None


def period(value: Any) -> Any:
    if epochs_in(value):
        return value
    try:
        return TypeAdapter(CountOrZero).validate_python(value)
    except ValidationError:
        raise ValueError(f"{value} is not a valid interval; write steps (500), or epochs (1 epoch)") from None


def steps_in(steps: int | str) -> range:
    """The steps that a single step or a range such as `100-120` covers."""
    if isinstance(steps, int):
        return range(steps, steps + 1)
    ends = re.fullmatch(r" *(\d+) *- *(\d+) *", steps)
    if not ends or not 1 <= int(ends[1]) <= int(ends[2]):
        raise ValueError(f"{steps} is not a range of steps; write the first and the last, as in 100-120")
    return range(int(ends[1]), int(ends[2]) + 1)


def _steps(value: Any) -> Any:
    if isinstance(value, str) and "-" in value and steps_in(value):
        return value
    try:
        return TypeAdapter(Count).validate_python(value)
    except ValidationError:
        raise ValueError(f"{value} is not a step; write a number of 1 or more, or a range such as 100-120") from None


def rate_of(value: float | str, lr: float) -> float:
    """The learning rate that a number, or a percentage of `lr` such as `10%`, stands for."""
    if isinstance(value, str) and (match := re.fullmatch(rf"{_NUMBER} ?%", value.strip())):
        return float(match[1]) / 100 * lr
    if isinstance(value, int | float) and 0 <= value < math.inf:
        return float(value)
    raise ValueError(f"{value} is not a learning rate; write a share of optimizer.lr (10%) or a number (1e-5)")


def _rate(value: Any) -> Any:
    rate_of(_not_boolean(value), 1.0)
    return value


def seconds_in(duration: float | str) -> float:
    """Return the seconds in a duration such as `3h50m` or `90s`. It raises `ValueError` for any other text."""
    text = str(duration).replace(" ", "").lower()
    if not re.fullmatch(rf"({_NUMBER}[dhms])+", text):
        raise ValueError(f"{duration} is not a duration; write it with units, as in 90s, 30m or 3h50m")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(rf"{_NUMBER}([dhms])", text))


def _duration(value: Any) -> Any:
    if seconds_in(value) <= 0:
        raise ValueError("must be longer than 0s")
    return value


def _power_of_two(value: float) -> float:
    # Any other scale would round the gradients each time that it is applied and removed.
    if value != (closest := 2.0 ** round(math.log2(value))):
        raise ValueError(f"must be a power of two; the nearest is {closest:.0f}")
    return value


def expand_path(path: str) -> str:
    """Return the local path for a path in a recipe, with `~` and variables expanded.

    For a bucket's URL, such as `s3://bucket/data`, it first downloads the files to this node.
    """
    if is_url(path := filled_in(path)):
        from trainer_core.stores.copies import fetched

        return str(fetched(path))
    return path


def filled_in(path: str) -> str:
    """Expand `~`, variables, `${PYTHON_STDLIB}` and `${SHIPPED_RECIPES}`. Recipes store them unexpanded, to be
    portable."""
    package = Path(__file__).parents[1]
    shipped = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"
    path = path.replace("${SHIPPED_RECIPES}", str(shipped))
    path = os.path.expandvars(path.replace("${PYTHON_STDLIB}", sysconfig.get_path("stdlib")))
    return str(Path(path).expanduser()) if path.startswith("~") else path


Count = Annotated[int, Field(ge=1), BeforeValidator(_count)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_count)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
"""The type of an `Options` field that takes a finite number above 0."""
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Period = Annotated[int | str, BeforeValidator(period)]
Steps = Annotated[int | str, BeforeValidator(_steps)]
Span = Annotated[int | str, BeforeValidator(_span)]
Rate = Annotated[float | str, BeforeValidator(_rate)]
Duration = Annotated[str, BeforeValidator(_duration)]
"""The type of an `Options` field that takes a duration with units, such as `90s` or `3h50m`. The value stays a string,
which `seconds_in` converts."""
PowerOfTwo = Annotated[float, Field(ge=1, allow_inf_nan=False), AfterValidator(_power_of_two)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(lambda v: os.fspath(v) if isinstance(v, Path) else v)]
Texts = Annotated[list[Text], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
