"""Lets a recipe be planned when its data is missing or has not been made yet."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path

from indexed_data.sources import nearest_existing
from trainer_core.data.shards.finding import check_corpus
from trainer_core.errors import Problem, UserError, refuse
from trainer_core.plugins.datasets import Datasets, RowsBy
from trainer_core.plugins.registry import Registry
from trainer_core.plugins.task import Task
from trainer_core.recipe.hub_datasets import hub_advice, hub_name
from trainer_core.recipe.phases import in_phase
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.values import epochs_in, filled_in
from trainer_core.stores import is_url


class AbsentData:
    def __init__(self, recipe: Recipe, registry: Registry) -> None:
        """Raises `UserError` if the recipe has any problem other than missing data."""
        self._recipe, self._registry = recipe, registry
        self.problems: list[Problem] = []
        """The errors that a launch would report."""
        self.paths: dict[str, list[str]] = defaultdict(list)
        """The missing paths, by recipe key."""
        self.stands_in = False
        """Whether `datasets` returned placeholder rows."""
        try:
            registry.check(recipe)
        except UserError as error:
            self.problems = error.problems
        phases = [in_phase(recipe, number) for number in range(len(recipe.phases) + 1)] if self.problems else []
        self._named = {path for one in phases for key in ("data.train", "data.valid") for path in _paths(one, key)}
        by_fault = {fault: path for path in self._named for fault in _faults_of(path)}
        if any(problem.message not in by_fault for problem in self.problems):
            refuse(self.problems)
        for problem in self.problems:
            self.paths[str(problem.key)].append(by_fault[problem.message])

    def mistyped(self) -> Iterator[Problem]:
        """Yields a problem for each missing path that looks like a typo of existing data that the recipe does not
        use."""
        in_use = {Path(filled_in(path)) for path in self._named}
        for key, paths in self.paths.items():
            for path in paths:
                given = Path(filled_in(path))
                near = nearest_existing(given)
                if near and near not in in_use and _is_slip(str(given), str(near)) and not _fault_of(str(near)):
                    fix = "To plan for data that does not exist yet, give it a name that is less similar to that one."
                    yield Problem(f"{_fault_of(path)} {fix}", key)

    def datasets(self, task: Task) -> Datasets:
        """Returns the task's datasets or, if the training data is missing, any number of full-length placeholder
        rows."""
        recipe, absent = task.recipe, {path for paths in self.paths.values() for path in paths}
        if absent.isdisjoint(_paths(recipe, "data.train")):
            if not absent.isdisjoint(_paths(recipe, "data.valid")):
                data = recipe.data.model_copy(update={"valid": None})
                earlier, task = task.earlier, self._registry.task(recipe.model_copy(update={"data": data}))
                task.earlier = earlier
            return task.datasets()
        if (row := task.full_row()) is None:
            refuse(self.problems)
        if recipe.train.epochs is not None or any(epochs_in(phase.after) for phase in self._recipe.phases):
            advice = "To plan without the data, do not use epochs: give train.steps or train.tokens."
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


def _is_slip(given: str, near: str) -> bool:
    """Whether the paths differ by at most two characters. Numbered names, such as part1 and part2, are not typos."""
    if re.sub(r"\d", "", given) == re.sub(r"\d", "", near):
        return False
    shared = sum(block.size for block in SequenceMatcher(None, given, near, autojunk=False).get_matching_blocks())
    return max(len(given), len(near)) - shared <= 2


def _faults_of(path: str) -> list[str | None]:
    """Returns the messages with which a task may report a missing path."""
    if hub_name(path) is None:
        return [_fault_of(path)]
    return [] if is_url(path) else [hub_advice(path)]


def _fault_of(path: str) -> str | None:
    return next(map(str, check_corpus([path])), None)
