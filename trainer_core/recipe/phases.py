"""The recipe's `phases`: changes that take effect during a run."""

from typing import Annotated, Any

from pydantic import Field

from trainer_core.errors import Problem
from trainer_core.recipe.data import Data
from trainer_core.recipe.explain import validated
from trainer_core.recipe.options import FreeKeys, Options
from trainer_core.recipe.values import Count, Span


class PhaseTrain(Options):
    global_batch: Annotated[Count, Field(le=10**7)] | None = None
    """The value of `train.global_batch` from this phase on."""
    micro_batch: Count | None = None
    """The value of `train.micro_batch` from this phase on. Longer sequences may need a smaller one."""


class Phase(Options):
    after: Span
    """When the phase begins: after a number of steps (`100`), a percentage of the run (`90%`) or a number of epochs
    (`1 epoch`). The changes apply from the next step."""
    train: PhaseTrain = Field(default_factory=PhaseTrain)
    data: FreeKeys = {}
    """New values for any keys of `data`. The validation rows stay the same and stay held out, unless the phase sets
    `valid`."""

    def blamed(self, problem: Problem, place: int) -> Problem:
        """Return the problem under this phase's key if the phase set the key at fault, and otherwise unchanged."""
        section, _, inner = (problem.key or "").partition(".")
        if section == "data" and inner.partition(".")[0] in self.data:
            return Problem(problem.message, f"phases.{place}.{problem.key}")
        return problem


def in_phase(recipe: Any, number: int) -> Any:
    """Return the recipe with its first `number` phases applied, and with `phases` emptied."""
    data, train = recipe.data, recipe.train
    for place, phase in enumerate(recipe.phases[:number]):
        data = validated(Data, data.model_dump() | phase.data, f"phases.{place}.data")
        train = train.model_copy(update=phase.train.model_dump(exclude_none=True))
    return recipe.model_copy(update={"data": data, "train": train, "phases": []})


def heaviest(recipe: Any) -> Any:
    """Return the recipe as it is in the phase that needs the most memory."""
    every = [in_phase(recipe, number) for number in range(len(recipe.phases) + 1)]
    return max(every, key=lambda one: one.data.seq_len * min(one.train.rows_at_once, one.train.global_batch))
