"""The errors that are printed without a traceback."""

import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches

from indexed_data.errors import DataError


@dataclass(frozen=True)
class Problem:
    """One mistake that a user can fix. Return it from a `check` method, or pass it to `UserError`."""

    message: str
    """What is wrong and how to fix it."""
    key: str | None = None
    """The dotted recipe key that is at fault, such as `data.train`."""
    place: str | None = None
    """The file and line that set the key. EnvTrainer fills it in."""

    def __str__(self) -> str:
        return ": ".join(part for part in (self.place, self.key, self.message) if part)


class UserError(Exception):
    """The error for a bad recipe, argument or data file. `trainer` prints it with no traceback and exits with status
    2."""

    def __init__(self, *problems: Problem | str) -> None:
        """Takes one or more problems, each a `Problem` or a plain message, and keeps them in the list `problems`."""
        super().__init__(*problems)
        self.problems = [Problem(item) if isinstance(item, str) else item for item in problems]

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return str(self.problems[0])
        return f"{len(self.problems)} problems\n" + "\n".join(f"  {problem}" for problem in self.problems)


class RunError(Exception):
    """The error for a failure during a run. `trainer` prints it with no traceback and exits with status 1."""


class RankFailure(RunError):
    """A rank died, hung or crashed. Unlike a run that stopped itself, this may go better when tried again."""

    def __init__(self, message: str, time: float = 0.0) -> None:
        """`time` tells which node failed first. It is 0 for a sure cause, and infinite for a sure effect."""
        super().__init__(message)
        self.time = time


class OutOfMemory(RunError):
    """Raised when a rank could not allocate memory. An elastic job may go on with more nodes."""


def refuse(problems: Iterable[Problem]) -> None:
    """Raise a UserError with these problems, if there are any."""
    if found := list(problems):
        raise UserError(*found)


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(get_close_matches(word, list(choices), n=1, cutoff=cutoff)), None)


def choose_from(word: str, choices: Iterable[str]) -> str:
    names = sorted(choices)
    guess = nearest(word, names)
    return f"did you mean {guess}?" if guess else f"choose from {', '.join(names)}"


def how_to_install(package: str, *options: str) -> str:
    """Return the end of an error message, `run: PYTHON -m pip install OPTIONS PACKAGE`, with the path of this
    interpreter."""
    return f"run: {shlex.join([sys.executable, '-m', 'pip', 'install', *options, package])}"


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Report a fault in a data or tokenizer file against the recipe key that names it."""
    try:
        yield
    except DataError as error:
        raise UserError(Problem(str(error), key)) from None


@contextmanager
def locating(places: Mapping[str, str]) -> Iterator[None]:
    """Add to each problem the file and line that set its key."""
    try:
        yield
    except UserError as error:
        raise UserError(*(_located(problem, places) for problem in error.problems)) from None


def _located(problem: Problem, places: Mapping[str, str]) -> Problem:
    key = problem.key or ""
    while key and key not in places:
        key = key.rpartition(".")[0]
    return problem if problem.place or not problem.key else replace(problem, place=places.get(key))
