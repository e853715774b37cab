"""Working with a recipe whose data is not here, or not yet."""

from collections import defaultdict
from dataclasses import replace

from indexed_data.corpus import check_exists
from indexed_data.errors import DataError
from trainer_core.errors import Problem, UserError, refuse
from trainer_core.plugins.registry import Registry
from trainer_core.plugins.task import Datasets, RowsBy, Task
from trainer_core.recipe.phases import in_phase
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.values import epochs_in, expand_path


class AbsentData:
    def __init__(self, recipe: Recipe, registry: Registry) -> None:
        """Refuses whatever else is wrong with the recipe."""
        self._recipe, self._registry = recipe, registry
        self.problems: list[Problem] = []
        """What a launch would say."""
        self.paths: dict[str, list[str]] = defaultdict(list)
        """Those with nothing at them, by key."""
        self.stands_in = False
        """Whether `datasets` has made rows up."""
        try:
            registry.check(recipe)
        except UserError as error:
            self.problems = error.problems
        phases = [in_phase(recipe, number) for number in range(len(recipe.phases) + 1)] if self.problems else []
        named = {path for one in phases for key in ("data.train", "data.valid") for path in _paths(one, key)}
        by_fault = {_fault_of(path): path for path in named}
        if any(problem.message not in by_fault for problem in self.problems):
            refuse(self.problems)
        for problem in self.problems:
            self.paths[str(problem.key)].append(by_fault[problem.message])

    def datasets(self, task: Task) -> Datasets:
        """The task's own, or full rows without end."""
        recipe, absent = task.recipe, {path for paths in self.paths.values() for path in paths}
        if absent.isdisjoint(_paths(recipe, "data.train")):
            if not absent.isdisjoint(_paths(recipe, "data.valid")):
                data = recipe.data.model_copy(update={"valid": None})
                task = self._registry.task(recipe.model_copy(update={"data": data}))
            return task.datasets()
        if (row := task.full_row()) is None:
            refuse(self.problems)
        if recipe.train.epochs is not None or any(epochs_in(phase.after) for phase in self._recipe.phases):
            advice = "To plan without it, count no epochs: give train.steps or train.tokens."
            refuse(replace(problem, message=f"{problem.message} {advice}") for problem in self.problems)
        self.stands_in = True
        return Datasets(
            train=lambda count, _seed: RowsBy(count, lambda _: row),
            rows_in=lambda epochs: int(epochs * 2**50),
            fingerprint="",
            typical_rows=lambda: [row],
        )


def _paths(recipe: Recipe, key: str) -> list[str]:
    return [path for corpus in recipe.data.corpora(key).values() for path in corpus.path]


def _fault_of(path: str) -> str | None:
    try:
        check_exists(expand_path(path))
    except DataError as error:
        return str(error)
    return None
