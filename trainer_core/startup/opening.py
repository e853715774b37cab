"""Opens a run's data in each of its phases, with the rows that the run holds out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from operator import methodcaller
from typing import Any

from indexed_data.errors import DataError
from indexed_data.prefix import names_dataset
from trainer_core.data.shards.finding import find_shards
from trainer_core.errors import UserError
from trainer_core.plugins.datasets import Datasets, Earlier
from trainer_core.plugins.registry import Registry
from trainer_core.plugins.task import Task
from trainer_core.recipe.data import Data
from trainer_core.recipe.hub_datasets import local_corpus_paths
from trainer_core.recipe.phases import in_phase
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.secrets import without_secrets
from trainer_core.run.history import HeldOut, Period
from trainer_core.run.migrations import with_present_rows
from trainer_core.run.phases import naming_validation
from trainer_core.run.plan import Plan, data_identity
from trainer_core.startup.validation import Validation


class Opener:
    def __init__(
        self,
        task: Task,
        registry: Registry,
        arrays: dict[str, Any],
        open_data: Callable[[Task], Datasets] = methodcaller("datasets"),
        is_migrated: bool = False,
        sources: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """`task` is the one that built the model, and it is the first phase's. `sources` is for `Earlier.sources`."""
        self._sources = [(source["path"], source["fingerprint"]) for source in sources or ()]
        self._first, self._registry, self._open_data = task, registry, open_data
        self.arrays, self.is_migrated = arrays, is_migrated

    def training(self, phase: int, held_out: HeldOut | None) -> tuple[Task, Datasets]:
        """Opens a phase's training data. `held_out` is None for a period that an earlier release wrote.

        The data is then split as if that run had begun with it.
        """
        task = self._task_in(phase)
        with self._blaming(phase):
            return task, self._open(task, held_out.rows or {} if held_out else None, validates=held_out is None)

    def validation(
        self, phase: int, before: HeldOut | None, is_named_anew: bool, is_branch: bool = False
    ) -> Validation:
        """Opens the validation set that a phase defines.

        Rows that were held out from the training data are looked for there, and then in the data that they were last
        found in. If they are gone, other rows are held out.
        """
        task, rows = self._task_in(phase), dict(before.rows or {}) if before else {}
        if before and (is_named_anew or without_secrets(_named(task.recipe.data)) != before.data["valid"]):
            rows.pop("valid", None)
        with self._blaming(phase):
            here = Validation(task, self._open(task, rows), phase)
            found = here.datasets.held_out_found
            if before is None or found in (None, 1):
                return here
            # A branch that reads none of its origin's data has no use for its validation set.
            there = self._where_it_was(before, rows) if found or not is_branch else None
            if there is not None and (there.datasets.held_out_found or 0) > (found or 0):
                return there
            if found:
                return here
            # They must not train if they turn up again.
            cut = [one for one in rows.values() if one["is_cut"]]
            former = {f"former {number}": one for number, one in enumerate(cut)}
            return Validation(task, self._open(task, former), phase)

    def migrated(self, period: Period, plan: Plan) -> tuple[Period, Plan]:
        """Fills in what an earlier release did not store, provided that the period's data is unchanged.

        `older_encoding` stays set only if the period's raw files now give other rows.
        """
        if period.held_out is not None and not period.older_encoding:
            return period, plan
        may_differ, period = period.older_encoding, replace(period, older_encoding=False)
        rows = period.held_out.rows or {} if period.held_out else None
        with suppress(UserError, DataError):
            recipe = Recipe.model_validate(period.recipe)
            if recipe.model.model_dump() == self._first.recipe.model.model_dump():
                recipe = recipe.model_copy(update={"model": self._first.recipe.model})  # which has its commits
            for phase in dict.fromkeys([period.phase, naming := naming_validation(recipe, period.phase)]):
                task = self._task(in_phase(recipe, phase))
                datasets = self._open(task, rows)
                plan, identity = plan.knowing(datasets), data_identity(task.recipe, datasets)
                if phase == period.phase and identity == period.data:
                    period = replace(period, sources=sources_of(datasets))
                elif phase == period.phase and may_differ and _has_raw_files(task.recipe.data):
                    period = replace(period, older_encoding=True)
                    plan = with_present_rows(plan, period.data, datasets.sampler.description)
                if rows is None and phase == naming and (phase != period.phase or identity == period.data):
                    period = replace(period, held_out=Validation(task, datasets).described())
        return period, plan

    def _where_it_was(self, before: HeldOut, rows: Mapping[str, Any]) -> Validation | None:
        recipe = in_phase(self._first.recipe, 0)
        named = {"valid": _named(recipe.data)} if "valid" not in rows else {}
        with suppress(UserError, DataError, ValueError):
            task = self._task(recipe.model_copy(update={"data": Data.model_validate(before.data | named)}))
            return Validation(task, self._open(task, rows))
        return None

    def _task_in(self, phase: int) -> Task:
        return self._task(in_phase(self._first.recipe, phase)) if phase else self._first

    def _task(self, recipe: Recipe) -> Task:
        task = self._registry.task(recipe)
        task.device_type = self._first.device_type
        return task

    def _open(self, task: Task, rows: Mapping[str, Any] | None, validates: bool = True) -> Datasets:
        is_migrated = self.is_migrated or rows is None
        task.earlier = Earlier(
            held_out=rows or {}, validates=validates, arrays=self.arrays, sources=self._sources, is_migrated=is_migrated
        )
        return self._open_data(task)

    @contextmanager
    def _blaming(self, phase: int) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if not phase:
                raise
            blamed = (self._first.recipe.phases[phase - 1].blamed(problem, phase - 1) for problem in error.problems)
            raise UserError(*blamed) from None


def sources_of(datasets: Datasets) -> list[dict[str, Any]]:
    """Returns the data's sources in the form that a period stores."""
    return [without_secrets(asdict(source)) for source in datasets.sources]


def _has_raw_files(data: Data) -> bool:
    paths = (corpus.path for corpus in data.corpora("data.train").values())
    return not all(find_shards(own) or names_dataset(local_corpus_paths(own)[0]) for own in paths)


def _named(data: Data) -> Any:
    return data.model_dump(mode="json", include={"valid"})["valid"]
