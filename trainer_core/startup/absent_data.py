"""Planning a run whose data has not been made yet."""

from dataclasses import dataclass, replace

from indexed_data.corpus import check_exists
from indexed_data.errors import DataError
from trainer_core.errors import UserError, refuse
from trainer_core.plugins.registry import Registry
from trainer_core.plugins.task import Datasets, RowsBy
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.values import expand_path


@dataclass(frozen=True)
class Plannable:
    recipe: Recipe
    absent: dict[str, list[str]]
    """The paths with nothing at them, by key."""
    stand_in: Datasets | None = None
    """Full rows without end, if some of them are for training."""


def checked_but_for_data(recipe: Recipe, registry: Registry) -> Plannable:
    """Refuses whatever else is wrong."""
    try:
        registry.check(recipe)
        return Plannable(recipe, {})
    except UserError as error:
        problems = error.problems
    corpora = recipe.data.corpora("data.train") | recipe.data.corpora("data.valid")
    absent: dict[str, list[str]] = {}
    excused = []
    for key, corpus in corpora.items():
        for path in corpus.path:
            fault = _fault_of(path)
            if found := [problem for problem in problems if (problem.key, problem.message) == (key, fault)]:
                absent.setdefault(key, []).append(path)
                excused += found
    if len(set(excused)) < len(set(problems)):
        refuse(problems)
    if not any(key.startswith("data.train") for key in absent):
        return Plannable(recipe.model_copy(update={"data": recipe.data.model_copy(update={"valid": None})}), absent)
    if (row := registry.task(recipe).full_row()) is None:
        refuse(problems)
    if recipe.train.epochs is not None:
        advice = "To plan without it, give train.steps or train.tokens in place of train.epochs."
        refuse(replace(problem, message=f"{problem.message} {advice}") for problem in problems)
    endless = Datasets(
        train=lambda count, _seed: RowsBy(count, lambda _: row),
        rows_in=lambda epochs: int(epochs * 2**50),
        fingerprint="",
        typical_rows=lambda: [row],
    )
    return Plannable(recipe, absent, endless)


def _fault_of(path: str) -> str | None:
    try:
        check_exists(expand_path(path))
    except DataError as error:
        return str(error)
    return None
