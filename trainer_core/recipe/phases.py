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
    """From this phase on."""
    micro_batch: Count | None = None
    """Likewise; longer rows may need a smaller one."""


class Phase(Options):
    after: Span
    """Steps (`100`), a share of the run's length (`90%`) or epochs (`1 epoch`). The next step has the changes."""
    train: PhaseTrain = Field(default_factory=PhaseTrain)
    data: FreeKeys = {}
    """Any keys of `data`. The validation rows stay as they were, and held out, unless `valid` is among them."""

    def blamed(self, problem: Problem, place: int) -> Problem:
        """With this phase's key, if it set the one at fault."""
        section, _, inner = (problem.key or "").partition(".")
        if section == "data" and inner.partition(".")[0] in self.data:
            return Problem(problem.message, f"phases.{place}.{problem.key}")
        return problem


def in_phase(recipe: Any, number: int) -> Any:
    """The recipe with the changes of its first phases, and no others."""
    data, train = recipe.data, recipe.train
    for place, phase in enumerate(recipe.phases[:number]):
        data = validated(Data, data.model_dump() | phase.data, f"phases.{place}.data")
        train = train.model_copy(update=phase.train.model_dump(exclude_none=True))
    return recipe.model_copy(update={"data": data, "train": train, "phases": []})


def heaviest(recipe: Any) -> Any:
    """In the phase that needs the most memory."""
    every = [in_phase(recipe, number) for number in range(len(recipe.phases) + 1)]
    return max(every, key=lambda one: one.data.seq_len * min(one.train.rows_at_once, one.train.global_batch))
